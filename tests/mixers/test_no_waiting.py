"""No mixer makes the host wait for the GPU. The tensors here are fake ones on CUDA, so the tests need no GPU."""

import pytest
import torch
from helpers.mixers import DIM, HEADS, READ_AHEAD
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mixmatrix import Layout, Unsupported, create_mixer
from mixmatrix.registry import builtin

aten = torch.ops.aten
# On CUDA these read a status or a norm back, and no tag says so.
CHECKED = {aten._linalg_check_errors, aten.linalg_matrix_exp, aten._linalg_svd, aten._linalg_eigh, aten.linalg_eig}


class Waits(AssertionError):
    pass


class RefuseToWait(TorchDispatchMode):
    """Refuses what reads a value on the host, has a shape that depends on values, or copies between host and GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operation is torch.ops.prim.device.default:
            return operation(*args)
        if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            has_tag = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
            reads_values = has_tag and kwargs.get("output_size") is None
        if any(tensor.is_cuda for tensor in inputs) and (reads_values or operation.overloadpacket in CHECKED):
            raise Waits(f"{operation} reads from the GPU")

        result = operation(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        is_copy = operation.overloadpacket in (aten._to_copy, aten.copy_)  # elsewhere, a scalar is a kernel's argument
        if len({tensor.device.type for tensor in (*inputs, *outputs) if tensor.ndim or is_copy}) > 1:
            raise Waits(f"{operation} copies between the host and the GPU")
        return result


@pytest.fixture
def on_cuda():
    """Return a function that builds a mixer with its default options, and fake weights on CUDA."""
    fake = FakeTensorMode()

    def build(name, **site):
        mixer = create_mixer(name, DIM, heads=HEADS, max_len=1000, adapt=True, **site)
        with fake:
            for module in mixer.modules():
                for tensors in (module._parameters, module._buffers):
                    for key, tensor in tensors.items():
                        if tensor is not None:
                            tensors[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
        return mixer

    return fake, build


def tokens_and_keep(length):
    return torch.empty(2, length, DIM, device="cuda"), torch.empty(2, length, dtype=torch.bool, device="cuda")


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x, keep: x.sum().item(),
        lambda x, keep: bool(keep.all()),
        lambda x, keep: x[keep],
        lambda x, keep: keep.nonzero(),
        lambda x, keep: x.repeat_interleave(keep.sum(1), dim=0),
        lambda x, keep: x[torch.arange(2)],
        lambda x, keep: x[[1, 0]],
        lambda x, keep: x.new_tensor(2.0),
        lambda x, keep: x.cpu(),
        lambda x, keep: torch.linalg.inv(x),
    ],
)
def test_each_kind_of_wait_is_noticed(waiting):
    with FakeTensorMode(), RefuseToWait(), pytest.raises(Waits):
        waiting(*tokens_and_keep(DIM))


SITES = {
    "sequence": ({}, {}),
    "grid": ({"grid_dims": 2, "rotary_positions": True, "normalised_qk": True}, {"grid": (20, 30), "prefix": 1}),
    "causal": ({"causal": True, "rotary_positions": True, "normalised_qk": True}, {}),
    "frames": ({"causal": "block", "grid_dims": 3}, {"grid": (6, 10, 10), "block": 100}),
    "cross": ({"cross": True}, {}),
}


@pytest.mark.parametrize(
    "site", ["grid", *(pytest.param(site, marks=pytest.mark.long) for site in SITES if site != "grid")]
)
@pytest.mark.parametrize("name", builtin.MIXERS)
def test_a_forward_pass_never_waits(on_cuda, name, site):
    fake, build = on_cuda
    arguments, fields = SITES[site]
    try:
        mixer = build(name, **arguments)
    except Unsupported:
        assert site in ("frames", "cross") or (site == "causal" and name in READ_AHEAD)
        return
    with fake, RefuseToWait():
        x, keep = tokens_and_keep(600 + fields.get("prefix", 0))
        for padding in (None, keep):
            context = {"context": x, "context_keep": padding} if site == "cross" else {}
            mixer(x, Layout(keep=padding, **fields, **context))


@pytest.mark.parametrize("name", [name for name in builtin.MIXERS if name not in READ_AHEAD])
@torch.no_grad()
def test_a_stream_never_waits(on_cuda, name):
    fake, build = on_cuda
    mixer = build(name, causal=True).eval()
    with fake, RefuseToWait():
        for is_padded in (False, True):
            state = None
            for length in (600, 1, 1, 3):
                x, keep = tokens_and_keep(length)
                _, state = mixer.step(x, state, Layout(keep=keep if is_padded else None))


@torch.no_grad()
def test_attention_decodes_without_a_mask_until_it_is_given_padding(on_cuda, monkeypatch):
    fake, build = on_cuda
    mixer, is_masked = build("attention", causal=True), []
    monkeypatch.setattr(
        type(mixer), "read", lambda _, q, k, v, allowed, **__: is_masked.append(allowed is not None) or q
    )
    with fake:
        (x, keep), state = tokens_and_keep(1), None
        for padding in (None, None, None, keep, None):
            _, state = mixer.step(x, state, Layout(keep=padding))
    assert is_masked == [False, False, False, True, True]
