"""What `mixmatrix list` says of each mixer, of each task, and of each pair of them.

Finding that out needs torch and takes many seconds. So the answers for the built-ins are stored in
`configs/built_ins.json`, which `make docs` writes by running this file. Anything else is examined when it is listed.
"""

import functools
import inspect
import json
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from mixmatrix.cores import usable_cores
from mixmatrix.errors import one_line
from mixmatrix.extras import require
from mixmatrix.matrix.events import Event, Outcome, PreflightResult, Result
from mixmatrix.matrix.plan.cells import Cell, Pair, TaskConfig
from mixmatrix.matrix.processes import Work, run_in_processes, start_server
from mixmatrix.registry import builtin
from mixmatrix.registry.catalog import MIXERS, TASKS, Catalog
from mixmatrix.validation import flattened


class MixerDescription(NamedTuple):
    docstring: str
    options: str  # with their defaults, as in `degree=2 kernel=11`


class TaskDescription(NamedTuple):
    docstring: str
    score: str
    presets: list[str]
    settings: dict[str, list[str]]  # each setting's value under each preset
    sizes: dict[str, str]  # what each published size sets


class Pairing(NamedTuple):
    word: str = "yes"  # or "adapted", "marked", "unsupported" or "failed"
    reason: str = ""


def describe_mixer(name: str) -> MixerDescription:
    return MixerDescription(**_stored()["mixers"][name]) if _is_stored(MIXERS, name) else _examine_mixer(name)


def describe_task(name: str) -> TaskDescription:
    return TaskDescription(**_stored()["tasks"][name]) if _is_stored(TASKS, name) else _examine_task(name)


def require_ready(task: str, scratch: Path) -> None:
    """Raise `UsageError` if the task cannot run its smallest preset."""
    if not _is_stored(TASKS, task):
        _smallest_config(task, scratch)
        return
    for library in builtin.LIBRARIES_OF_TASK.get(task, ()):
        require(library, "it")


def describe_pairs(tasks: Sequence[str], mixers: Sequence[str], scratch: Path) -> dict[Pair, Pairing]:
    pairs = [(task, mixer) for task in tasks for mixer in mixers]
    stored = [(task, mixer) for task, mixer in pairs if _is_stored(TASKS, task) and _is_stored(MIXERS, mixer)]
    pairings = {(task, mixer): Pairing(*_stored()["pairs"].get(f"{task}/{mixer}", ())) for task, mixer in stored}
    others = [pair for pair in pairs if pair not in pairings]
    return pairings | _examine_pairs(others, scratch) if others else pairings


def examine_built_ins() -> dict[str, Any]:
    """Return what `built_ins.json` should hold. It leaves out the pairs that simply work."""
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        pairings = _examine_pairs([(task, mixer) for task in builtin.TASKS for mixer in builtin.MIXERS], Path(scratch))
    return {
        "mixers": {name: _examine_mixer(name)._asdict() for name in builtin.MIXERS},
        "tasks": {name: _examine_task(name)._asdict() for name in builtin.TASKS},
        "pairs": {"/".join(pair): list(pairing) for pair, pairing in pairings.items() if pairing != Pairing()},
    }


@functools.cache
def _stored() -> dict[str, Any]:
    return json.loads(files("mixmatrix.configs").joinpath("built_ins.json").read_bytes())


def _is_stored(catalog: Catalog, name: str) -> bool:
    return catalog.is_built_in(name) and name in _stored()[f"{catalog.kind}s"]


# From here on, the functions import torch.


def _examine_mixer(name: str) -> MixerDescription:
    from mixmatrix.registry.options import declared_options

    plugin = MIXERS.get(name)
    options = [
        key if option.default is option.empty else f"{key}={_value_text(option.default)}"
        for key, option in declared_options(plugin).items()
    ]
    return MixerDescription(inspect.cleandoc(plugin.cls.__doc__ or ""), " ".join(options))


def _examine_task(name: str) -> TaskDescription:
    from mixmatrix.matrix.plan.settings import resolve_settings, setting_keys, task_class

    cls = task_class(name)
    presets = [flattened(resolve_settings([name], preset, {}, {})[0][1].model_dump()) for preset in cls.presets]
    keys = [key for key in setting_keys(cls) if key in presets[0]]
    return TaskDescription(
        docstring=inspect.cleandoc(cls.__doc__ or ""),
        score=f"{cls.metric} {'↑' if cls.higher_is_better else '↓'}",
        presets=list(cls.presets),
        settings={key: [_value_text(values[key]) for values in presets] for key in keys},
        sizes={size: " ".join(f"model.{key}={value}" for key, value in own.items()) for size, own in cls.sizes.items()},
    )


@functools.cache
def _smallest_config(task: str, scratch: Path) -> TaskConfig:
    from mixmatrix.matrix.plan.columns import make_task_config
    from mixmatrix.matrix.plan.settings import resolve_settings, task_class

    presets = task_class(task).presets
    preset = "smoke" if "smoke" in presets else next(iter(presets))
    _, settings = resolve_settings([task], preset, {}, {})[0]
    return make_task_config(task, preset, settings, scratch)


def _examine_pairs(pairs: Sequence[Pair], scratch: Path) -> dict[Pair, Pairing]:
    """A built-in mixer is only put into the task's model. A plugin gets a full preflight, in a process of its own."""
    from mixmatrix.matrix.cell.preflight import pair_only, preflight
    from mixmatrix.matrix.plan.rows import row_of

    results: dict[Pair, PreflightResult] = {}
    works: dict[Pair, Work] = {}
    for task, mixer in pairs:
        try:
            cell = Cell(_smallest_config(task, scratch), row_of(mixer, scratch), seed=0)
            if MIXERS.get(mixer).built_in:
                results[task, mixer] = pair_only(cell)
            else:
                check = functools.partial(preflight, cell, False, 1, None)
                works[task, mixer] = Work(check, scratch / f"{len(works)}.txt")
        except Exception as error:
            results[task, mixer] = PreflightResult(failure=Outcome("failed", one_line(error)))

    def handle(index: int, event: Event) -> None:
        if isinstance(event, Result):
            results[list(works)[index]] = PreflightResult.of(event)

    if works:
        start_server([task for task, _ in works])
        run_in_processes(list(works.values()), handle, usable_cores())
    return {pair: _pairing(result) for pair, result in results.items()}


def _pairing(result: PreflightResult) -> Pairing:
    from mixmatrix.registry.bridges import Bridge

    if result.failure:
        return Pairing(result.failure.status, result.failure.reason)
    if not result.marks:
        return Pairing()
    is_adapted = any(bridge.note in result.marks for bridge in Bridge.__subclasses__())
    return Pairing("adapted" if is_adapted else "marked", "; ".join(result.marks))


def _value_text(value: object) -> str:
    """Write a value as it would be typed after --set."""
    return value if isinstance(value, str) else json.dumps(value, default=repr)


if __name__ == "__main__":
    # Each entry gets one line, so that a change to a built-in is a short diff.
    sections = []
    for section, entries in examine_built_ins().items():
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        sections.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    print("{" + ",\n".join(sections) + "}")
