"""`mixmatrix list`."""

import contextlib
import inspect
import io
import json
import tempfile
from pathlib import Path

from mixmatrix.cli.output import console, table
from mixmatrix.errors import Unsupported, UsageError, one_line, unknown
from mixmatrix.matrix.cells import Cell, Setup
from mixmatrix.matrix.contenders import resolve_contenders
from mixmatrix.matrix.events import Outcome
from mixmatrix.matrix.progress import say
from mixmatrix.matrix.spec import Entry
from mixmatrix.matrix.validation import flattened
from mixmatrix.registry.catalog import MIXERS, TASKS
from mixmatrix.registry.loading import load_plugins
from mixmatrix.registry.options import declared_options


def list_command(name: str | None, plugins: list[str]) -> None:
    for problem in load_plugins(plugins).problems:
        say(f"warning: {problem}")
    if name is None:
        mixers = _list_mixers()
        with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
            _list_pairs(mixers, _list_tasks(Path(scratch)), Path(scratch))
    elif name in MIXERS.names():
        console().print(f"{name}: {_doc(MIXERS.get(name).cls)}\n\nDefaults: {_options(name) or 'no options'}")
    elif name in TASKS.names():
        _show_task(name)
    else:
        raise UsageError(unknown("mixer or task", name, MIXERS.names() + TASKS.names()))


def _doc(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "")


def _options(mixer: str) -> str:
    options = declared_options(MIXERS.get(mixer)).items()
    return " ".join(
        name if option.default is option.empty else f"{name}={_typed(option.default)}" for name, option in options
    )


def _typed(value: object) -> str:
    """As it would be written after --set."""
    return value if isinstance(value, str) else json.dumps(value, default=repr)


def _list_mixers() -> list[str]:
    rows, working = table("mixer", "what it is", "options (--set MIXER.OPTION=VALUE)"), []
    for name in MIXERS.names():
        try:
            rows.add_row(name, _doc(MIXERS.get(name).cls).partition("\n")[0], _options(name))
            working.append(name)
        except UsageError as error:
            rows.add_row(name, f"broken: {error}")
    console().print(rows)
    return working


def _list_tasks(scratch: Path) -> list[Setup]:
    from mixmatrix.matrix.setups import make_setup, resolve_settings, task_class

    rows, setups = table("task", "what it is", "score", "presets (settings: mixmatrix list TASK)"), []
    for name in TASKS.names():
        try:
            cls = task_class(name)
            smallest = "smoke" if "smoke" in cls.presets else next(iter(cls.presets))
            setups.append(make_setup(name, smallest, resolve_settings([name], smallest, {}, {})[0][1], scratch))
            score = f"{cls.metric} {'↑' if cls.higher_is_better else '↓'}"
            rows.add_row(name, _doc(cls).partition("\n")[0], score, " ".join(cls.presets))
        except UsageError as error:
            rows.add_row(name, f"not ready: {error}")
    console().print(rows)
    return setups


def _list_pairs(mixers: list[str], setups: list[Setup], scratch: Path) -> None:
    rows, notes = table("pairs", *(setup.task.name for setup in setups)), []
    for mixer in mixers:
        verdicts = {setup.task.name: _verdict(mixer, setup, scratch) for setup in setups}
        rows.add_row(mixer, *(verdict for verdict, _ in verdicts.values()))
        for reason in dict.fromkeys(reason for _, reason in verdicts.values() if reason):
            notes.append(f"{','.join(task for task in verdicts if verdicts[task][1] == reason)}/{mixer}: {reason}")
    console().print(rows)
    for note in notes:
        console().print(note, soft_wrap=True)


def _verdict(mixer: str, setup: Setup, scratch: Path) -> tuple[str, str]:
    """Only a plugin is also checked against the rules, which the built-in mixers are tested to keep."""
    from mixmatrix.matrix.preflight import build, marks_of, preflight

    try:
        contenders, _ = resolve_contenders([Entry(name=mixer)], {}, scratch)
        cell = Cell(setup, contenders[0], 0)
        if MIXERS.get(mixer).built_in:
            fit = Outcome("finished", marks=tuple(marks_of(build(cell, True)[0])))
        else:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                fit = preflight(cell, True, 1, lambda event: None)
    except Unsupported as error:
        return "unsupported", str(error)
    except Exception as error:
        return "failed", one_line(error)
    if fit.status != "finished":
        return fit.status, fit.reason
    return "adapted" if fit.marks else "yes", "; ".join(fit.marks)


def _show_task(name: str) -> None:
    from mixmatrix.matrix.setups import resolve_settings, setting_keys, task_class

    cls = task_class(name)
    presets = [flattened(resolve_settings([name], preset, {}, {})[0][1].model_dump()) for preset in cls.presets]
    rows = table("setting", *cls.presets)
    for key in setting_keys(cls):
        if key in presets[0]:
            rows.add_row(key, *(_typed(values[key]) for values in presets))
    console().print(f"{name}: {_doc(cls)}", rows)
    for size, values in cls.sizes.items():
        console().print(f"model.size={size} sets " + " ".join(f"model.{key}={value}" for key, value in values.items()))
