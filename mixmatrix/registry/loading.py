"""Import what `--plugin` names, so that its decorators run."""

import importlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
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
        try:
            module = importlib.import_module(target) if path is None else _import_file(path)
        except (Exception, SystemExit) as error:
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
        if parts[0] in sys.modules or importlib.util.find_spec(parts[0]):
            return None
    raise UsageError(f"the plugin {target} is neither a file nor an installed module; `mixmatrix new` writes one")


def _import_file(path: Path) -> types.ModuleType:
    is_package = path.name == "__init__.py"
    home = path.parent if is_package else path
    # Appended, so that the plugin can import its neighbours but none of them can shadow a library.
    if str(home.parent) not in sys.path:
        sys.path.append(str(home.parent))
    module = types.ModuleType(_free_module_name(home.stem.replace(".", "_"), path))
    module.__file__ = str(path)
    if is_package:
        module.__path__ = [str(home)]
    sys.modules[module.__name__] = module
    # Compiled from source: cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _free_module_name(name: str, path: Path) -> str:
    """`name`, lengthened while it belongs to another file, as it does for a plugin called random.py."""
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
    inside = f"{cls.__module__}.".startswith(f"{module.__name__}.")
    return inside or any(value is cls for value in vars(module).values())


def _where(error: BaseException, path: Path | None) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f" (line {lines[-1]})" if lines else ""
