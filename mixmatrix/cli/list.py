"""`mixmatrix list`: show the mixers, the tasks and which pairs of them work, or one mixer or task in full."""

import tempfile
from collections import defaultdict
from pathlib import Path

from mixmatrix.cli.descriptions import describe_mixer, describe_pairs, describe_task, require_ready
from mixmatrix.cli.output import console, new_table
from mixmatrix.console import say
from mixmatrix.errors import UsageError, unknown_name
from mixmatrix.registry.catalog import MIXERS, TASKS
from mixmatrix.registry.plugins.loader import load_plugins


def list_command(name: str | None, plugins: list[str]) -> None:
    for problem in load_plugins(plugins).problems:
        say(f"warning: {problem}")
    if name is None:
        mixers = _list_mixers()
        with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
            tasks = _list_tasks(Path(scratch))
            _list_pairs(mixers, tasks, Path(scratch))
    elif name in MIXERS:
        _show_mixer(name)
    elif name in TASKS.names():
        _show_task(name)
    else:
        raise UsageError(unknown_name("mixer or task", name, MIXERS.names() + TASKS.names()))


def _list_mixers() -> list[str]:
    """Print the table of mixers, and return the names of those that load."""
    table = new_table("mixer", "what it is", "options (--set MIXER.OPTION=VALUE)")
    working = []
    for name in MIXERS.names():
        try:
            mixer = describe_mixer(name)
            table.add_row(name, _first_line(mixer.docstring), mixer.options)
            working.append(name)
        except UsageError as error:
            table.add_row(name, f"broken: {error}")
    console().print(table)
    return working


def _list_tasks(scratch: Path) -> list[str]:
    """Print the table of tasks, and return the names of those that are ready."""
    table = new_table("task", "what it is", "score", "presets (settings: mixmatrix list TASK)")
    ready = []
    for name in TASKS.names():
        try:
            require_ready(name, scratch)
            task = describe_task(name)
            table.add_row(name, _first_line(task.docstring), task.score, " ".join(task.presets))
            ready.append(name)
        except UsageError as error:
            table.add_row(name, f"not ready: {error}")
    console().print(table)
    return ready


def _list_pairs(mixers: list[str], tasks: list[str], scratch: Path) -> None:
    """Print whether each mixer works on each task, and then the reason for every answer but "yes"."""
    pairings = describe_pairs(tasks, mixers, scratch)
    table = new_table("pairs", *tasks)
    notes = []
    for mixer in mixers:
        table.add_row(mixer, *(pairings[task, mixer].word for task in tasks))
        tasks_with = defaultdict(list)
        for task in tasks:
            tasks_with[pairings[task, mixer].reason].append(task)
        notes += [f"{','.join(names)}/{mixer}: {reason}" for reason, names in tasks_with.items() if reason]
    console().print(table)
    for note in notes:
        console().print(note, soft_wrap=True)


def _show_mixer(name: str) -> None:
    mixer = describe_mixer(name)
    console().print(f"{name}: {mixer.docstring}\n\nDefaults: {mixer.options or 'no options'}")


def _show_task(name: str) -> None:
    """Print every setting's value under every preset, and what each published size sets."""
    task = describe_task(name)
    table = new_table("setting", *task.presets)
    for key, values in task.settings.items():
        table.add_row(key, *values)
    console().print(f"{name}: {task.docstring}", table)
    for size, values_text in task.sizes.items():
        console().print(f"model.size={size} sets {values_text}")


def _first_line(docstring: str) -> str:
    return docstring.partition("\n")[0]
