"""Find the layer in which a model's values, or its gradients, stopped being finite."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


class _Found(Exception):
    pass


def first_bad_output(model: nn.Module, run: Callable[[], object]) -> str:
    """In words, from running the model again."""
    culprit = _replay(model, run)[1]
    return f"the first layer whose output is not finite is {culprit}" if culprit else "every layer's output is finite"


def first_bad_gradient(model: nn.Module, run: Callable[[], object], weights: Collection[str]) -> str:
    """The backward pass reaches first the layer that started last. `weights` are those whose gradient is not finite."""
    owners = {name.rpartition(".")[0] for name in weights}
    path = next((path for path in reversed(_replay(model, run)[0]) if path in owners), min(owners))
    return f"going backwards, the first layer whose gradient is not finite is {_named(model, path)}"


def _replay(model: nn.Module, run: Callable[[], object]) -> tuple[list[str], str]:
    """The layers in the order in which they start, up to the first whose output is not finite, and that one."""
    order: list[str] = []

    def note(path: str, module: nn.Module, args: Any) -> None:
        order.append(path)

    def watch(path: str, module: nn.Module, args: Any, output: Any) -> None:
        values = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if not all(value.isfinite().all() for value in values):
            raise _Found(_named(model, path))

    culprit = ""
    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, path)))
            hooks.enter_context(module.register_forward_hook(functools.partial(watch, path)))
        try:
            run()
        except _Found as found:
            culprit = str(found)
    return order, culprit


def _named(model: nn.Module, path: str) -> str:
    return f"{path or 'the task'} ({type(model.get_submodule(path)).__name__})"
