"""Every problem of a matrix file at once. Planning stops at the first, so after it each key is tried on its own."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mixmatrix.errors import UsageError, unknown
from mixmatrix.matrix.parsing import file_values
from mixmatrix.matrix.spec import Entry, Matrix, merged
from mixmatrix.matrix.validation import Invalid, validated
from mixmatrix.registry import builtin
from mixmatrix.registry.catalog import MIXERS, TASKS
from mixmatrix.registry.loading import load_plugins

MOST_SHOWN = 30


@contextlib.contextmanager
def with_every_problem(file: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except UsageError as first:
        if file is None:
            raise
        path, given = Path(file).expanduser(), validated(Matrix, flags, "arguments")
        with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
            found = _Search(path, Path(scratch)).run(file_values(path), given)
        if not found:
            raise
        lines = [*found[:MOST_SHOWN], *[f"and {len(found) - MOST_SHOWN} more"] * (len(found) > MOST_SHOWN)]
        if len(found) > 1:
            raise UsageError("\n  ".join([f"{path} has {len(found)} problems:", *lines])) from first
        raise UsageError(f"{path}: {found[0]}") from first


class _Search:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.scratch = path, scratch
        self.found: list[str] = []

    def run(self, values: Mapping[str, Any], given: Matrix) -> list[str]:
        sound = {key: value for key, value in values.items() if self._is_valid(key, value)}
        entries = dict(enumerate(values["mixers"])) if isinstance(values.get("mixers"), list) else {}
        if "mixers" not in sound and entries:  # their problems are noted, and the sound ones have more to check
            entries = {index: entry for index, entry in entries.items() if _is_entry(entry)}
            sound["mixers"] = list(entries.values()) or None
        matrix = merged(Matrix.model_validate(sound), self.path, given)
        if any(plugin.startswith("run:") for plugin in matrix.plugins):
            return self.found
        usual_tasks = list(builtin.CORE_TASKS)
        for plugin in matrix.plugins:
            with self._at("plugins"):
                loaded = load_plugins([plugin])
                self.found += [f"plugins: {problem}" for problem in loaded.problems]
                usual_tasks += loaded.tasks

        numbers = list(entries) if entries and not given.mixers else range(len(matrix.mixers or ()))
        known = [entry for n, entry in zip(numbers, matrix.mixers or (), strict=True) if self._has_mixers(n, entry)]
        tasks = [task for task in matrix.tasks or usual_tasks if self._has_task(task)]
        unchecked = {"all"} & {*(matrix.tasks or ()), *(entry.name for entry in matrix.mixers or ())}
        self._labels(matrix)
        self._data(matrix)
        if not unchecked:
            self._settings(matrix, tasks, known if matrix.mixers else [Entry(name=name) for name in MIXERS.names()])
        return list(dict.fromkeys(self.found))

    def _is_valid(self, key: str, value: Any) -> bool:
        try:
            validated(Matrix, {key: value}, "")
        except Invalid as error:
            self.found += error.problems
            return False
        return True

    def _has_mixers(self, number: int, entry: Entry) -> bool:
        from mixmatrix.registry.options import check_option

        known = []
        for layer in entry.layers:
            with self._at(f"mixers.{number}"):
                plugin = MIXERS.get(builtin.BASELINE if layer.name == "all" else layer.name)
                known.append(layer)
                for name, value in layer.options.items():
                    with self._at(f"mixers.{number}.options.{name}"):
                        check_option(plugin, name, value)
        return len(known) == len(entry.layers)

    def _has_task(self, task: str) -> bool:
        with self._at("tasks"):
            return task != "all" and bool(TASKS.get(task))
        return False

    def _labels(self, matrix: Matrix) -> None:
        labels = [entry.label for entry in matrix.mixers or () if entry.label]
        self.found += [f"mixers: the label {label!r} is given twice" for label in labels if labels.count(label) > 1]
        known = {*labels, *MIXERS.names()}
        if matrix.baseline and not set("[+") & set(matrix.baseline) and matrix.baseline not in known:
            self.found.append(
                f"baseline: {unknown('label', matrix.baseline, known & {*matrix.names, builtin.BASELINE})}"
            )

    def _data(self, matrix: Matrix) -> None:
        from mixmatrix.tasks.reading.sources import locate
        from mixmatrix.tasks.settings import DataSettings

        for task, place in matrix.data.items():
            with self._at(f"data.{task}"):
                if task in builtin.TASKS:  # a plugin may mean something else by it
                    locate(DataSettings(path=place), "", Path)

    def _settings(self, matrix: Matrix, tasks: list[str], entries: list[Entry]) -> None:
        from mixmatrix.matrix.settings import FOLD, check_setting, resolve_settings, task_class
        from mixmatrix.registry.options import check_option

        for task in tasks:
            if matrix.preset not in task_class(task).presets:
                with self._at("preset"):
                    resolve_settings([task], matrix.preset, {}, {})
                break
        mixers = {layer.name: layer.name for entry in entries for layer in entry.layers}
        mixers |= {entry.label: entry.name for entry in entries if entry.label and entry.name}
        # What is addressed to a misspelt mixer or task is no further problem.
        misspelt = matrix.names - {*mixers, *tasks}
        assignments = [("set", key, value) for key, value in matrix.set.items()]
        assignments += [("sweep", key, value) for key, values in matrix.sweep.items() for value in values]
        for section, key, value in assignments:
            scope, _, option = key.rpartition(".")
            with self._at(f"{section}.{key}"):
                if scope in mixers:
                    check_option(MIXERS.get(mixers[scope]), option, value)
                elif tasks and key.partition(".")[0] not in misspelt and not key.endswith(FOLD):
                    check_setting(tasks, key, value)
        for section, by_task in (("data", matrix.data), ("margin", matrix.margin)):
            for task in by_task.keys() - {"all", *tasks, *misspelt}:
                with self._at(f"{section}.{task}"):
                    TASKS.require(task)
                    raise UsageError(f"{task} is not in this matrix; add it to the tasks")

    @contextlib.contextmanager
    def _at(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.found.append(f"{key}: {error}")


def _is_entry(entry: Any) -> bool:
    with contextlib.suppress(ValueError):
        return bool(Entry.model_validate(entry))
    return False
