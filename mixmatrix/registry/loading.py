"""Import what `--plugin` names, so that its decorators run."""

import importlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path

from mixmatrix.errors import UsageError, one_line
from mixmatrix.registry.catalog import MIXERS, TASKS


@dataclass
class Loaded:
    """The names that the plugins registered, and a message for each plugin that is broken."""

    mixers: list[str] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def load_plugins(targets: Iterable[str]) -> Loaded:
    """Import files, package folders or modules. One that is missing is refused; one that is broken is reported."""
    loaded = Loaded()
    for target in targets:
        path = _locate(target)
        module_name = target if path is None else _free_module_name(path)
        try:
            module = importlib.import_module(target) if path is None else _import_file(module_name, path)
        except (Exception, SystemExit) as error:
            if path is None and isinstance(error, ModuleNotFoundError) and _within(target, error.name or ""):
                raise _missing(target) from error
            _forget(module_name)
            loaded.problems.append(f"the plugin {target} failed to load: {one_line(error)}{_where(error, path)}")
            continue
        for names, catalog in ((loaded.mixers, MIXERS), (loaded.tasks, TASKS)):
            names += [
                name
                for name, plugin in catalog.loaded.items()
                if name not in names and not plugin.built_in and _defines_or_imports(module, plugin.cls)
            ]
    return loaded


def _locate(target: str) -> Path | None:
    """The file to run, or None for a module that Python can import by itself."""
    path = Path(target).expanduser()
    for candidate in (path / "__init__.py", path, Path(f"{path}.py")):
        if candidate.is_file():
            return candidate.resolve()
    parts = target.split(".")
    if all(part.isidentifier() for part in parts) and parts[-1] != "py":
        if Path(parts[0]).is_dir() and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return None
    raise _missing(target)


def _missing(target: str) -> UsageError:
    return UsageError(f"the plugin {target} is neither a file nor an installed module; `mixmatrix new` writes one")


def _home(path: Path) -> Path:
    return path.parent if path.name == "__init__.py" else path


def _import_file(name: str, path: Path) -> types.ModuleType:
    # Appended, so that the plugin can import its neighbours but none of them can shadow a library.
    if (folder := str(_home(path).parent)) not in sys.path:
        sys.path.append(folder)
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    _forget(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from source: cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _forget(module: str) -> None:
    """Drop a module, its parts and the names that they registered, so that no stale or half-made class is run."""
    for name in [name for name in sys.modules if _within(name, module)]:
        del sys.modules[name]
    for catalog in (MIXERS, TASKS):
        for name in [name for name, plugin in catalog.loaded.items() if _within(plugin.cls.__module__, module)]:
            del catalog.loaded[name]


def _within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _free_module_name(path: Path) -> str:
    """The file's name, lengthened while it belongs to another file, as it does for a plugin called random.py."""
    name = _home(path).stem.replace(".", "_")
    while True:
        if name in sys.modules:
            owner = getattr(sys.modules[name], "__file__", None) or name
        else:
            spec = importlib.util.find_spec(name)
            owner = (spec and spec.origin) or path
        if Path(owner).resolve() == path:
            return name
        name += "_plugin"


def _defines_or_imports(module: types.ModuleType, cls: type) -> bool:
    return _within(cls.__module__, module.__name__) or any(value is cls for value in vars(module).values())


def _where(error: BaseException, path: Path | None) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f" (line {lines[-1]})" if lines else ""
