"""`--plugin run:RUN`: the source of a plugin as a stored run had it, so that more seeds can join that run's."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from mixmatrix.errors import UsageError
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.records import find_record
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.store import Store

PREFIX = "run:"


def with_stored_plugins(matrix: Matrix, store: Store, scratch: Path) -> tuple[Matrix, dict[str, str]]:
    """The matrix with files in the place of runs, and the versions that these must have, by name."""
    plugins, versions = fetch_plugins(matrix.plugins, store, matrix.experiment, scratch)
    return matrix.model_copy(update={"plugins": plugins}), versions


def fetch_plugins(
    given: Sequence[str], store: Store, matrix: str | None, scratch: Path
) -> tuple[list[str], dict[str, str]]:
    plugins: list[str] = []
    versions: dict[str, str] = {}
    for index, plugin in enumerate(given):
        if not plugin.startswith(PREFIX):
            plugins.append(plugin)
            continue
        name = matrix if matrix in [found.name for found in store.experiments()] else None
        run_id = find_record(store, plugin.removeprefix(PREFIX), name).run_id
        (fetched := scratch / f"stored-{index}").mkdir()
        config = json.loads(store.artifact(run_id, "config.json", fetched).read_text())
        own = {each["name"]: each["version"] for each in (config["task"], *config["pattern"])}
        if all(map(is_built_in, own.values())):
            raise UsageError(f"the run {run_id} used only built-in mixers and tasks, so it holds no plugin")
        source = shutil.copytree(store.artifact(run_id, "source", fetched), fetched / "copy")
        plugins += plugins_in(source)
        sys.path.insert(0, str(source))  # so that its neighbours are the stored ones too
        versions |= {name: version for name, version in own.items() if not is_built_in(version)}
    return plugins, versions


def plugins_in(source: Path) -> list[str]:
    return [str(path) for path in sorted(source.iterdir()) if path.suffix == ".py" or (path / "__init__.py").exists()]


def is_built_in(version: str) -> bool:
    """A plugin's is a hash."""
    return len(version) < 12


def check_versions(cells: Sequence[Cell], versions: dict[str, str]) -> None:
    for cell in cells:
        for snapshot in (cell.setup.task, *(choice.mixer for choice in cell.contender.pattern)):
            if versions.get(snapshot.name, snapshot.version) != snapshot.version:
                raise UsageError(
                    f"the stored source does not give {snapshot.name} in the version {versions[snapshot.name]}; "
                    "it needs a class at the top level of a file, under a register decorator"
                )
