"""A plugin's version, and a copy of it that a cell can run while its author goes on editing."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import shutil
import site
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle

from mixmatrix.errors import UsageError, one_line
from mixmatrix.registry.catalog import MIXERS, TASKS, Plugin


@dataclass(frozen=True)
class Snapshot:
    """Enough to get a plugin back in another process."""

    kind: str
    name: str
    version: str
    module: str = ""
    folder: Path | None = None  # the copied source files
    pickled: bytes | None = None  # the class by name or, if it cannot be imported, as in a notebook, by value

    def load(self) -> Plugin:
        if self.folder is not None and str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        return self.live() if self.pickled is None else cloudpickle.loads(self.pickled)

    def live(self) -> Plugin:
        """The plugin as this process has it, which is the one that a debugger knows."""
        return (MIXERS if self.kind == "mixer" else TASKS).get(self.name)


def take_snapshot(kind: str, plugin: Plugin, scratch: Path) -> Snapshot:
    """A built-in's version is a number that its tests pin. A plugin's is a hash of its code, formatting aside."""
    if plugin.built_in:
        return Snapshot(kind, plugin.name, str(vars(plugin.cls)["version"]))

    module = plugin.cls.__module__
    files = _source_files(module)
    importable = bool(files) and module != "__main__" and "<locals>" not in plugin.cls.__qualname__
    # Without a file that fixes its behaviour, a class gets a version that no earlier run can match.
    snapshot = Snapshot(kind, plugin.name, f"unversioned-{uuid.uuid4().hex[:12]}", module)
    if files:
        folder = scratch / kind / plugin.name
        for relative, path in files.items():
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / relative)
        snapshot = replace(snapshot, folder=folder)
        if importable:
            snapshot = replace(snapshot, version=_hash(folder, plugin.cls))
    try:
        return replace(snapshot, pickled=cloudpickle.dumps(plugin))
    except Exception as error:
        raise UsageError(
            f"the {kind} {plugin.name!r} cannot be sent to another process ({one_line(error)}); "
            "move it to a file and load that as a plugin, or run with debug=True"
        ) from error


def _source_files(module: str) -> dict[Path, Path]:
    """The module's file or whole package, and the neighbours that it imports, by their place in a snapshot."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or not Path(file).is_file():
        return {}
    path = Path(file).resolve()
    levels = module.count(".") + (path.name == "__init__.py")
    home = path.parents[levels - 1] if levels else path
    installed = _is_installed(home)

    files: dict[Path, Path] = {}
    waiting, seen = [(path.stem if top == "__main__" else top, home)], {home}
    while waiting:
        name, found = waiting.pop()
        if found.is_dir():
            members = {name / member.relative_to(found): member for member in _package_files(found)}
        else:
            members = {Path(f"{name}.py"): found}
        files |= members
        for imported in () if installed else {name for member in members.values() for name in _imports(member)}:
            for neighbour in (home.parent / f"{imported}.py", home.parent / imported):
                is_code = neighbour.is_file() if neighbour.suffix else any(neighbour.glob("*.py"))
                if is_code and neighbour not in seen and _is_imported(imported, neighbour):
                    seen.add(neighbour)
                    waiting.append((imported, neighbour))
    return files


def _package_files(folder: Path) -> list[Path]:
    """Without hidden files, bytecode, and any store of runs that was started inside the package."""
    found = []
    for path in folder.iterdir():
        if not path.name.startswith((".", "__pycache__")) and not (path / "mlflow.db").exists():
            found += _package_files(path) if path.is_dir() else [path]
    return found


def _is_installed(home: Path) -> bool:
    return any(home.parent == Path(folder).resolve() for folder in site.getsitepackages())


def _is_imported(name: str, neighbour: Path) -> bool:
    """False for a neighbour that merely shares the name of a library. One that other code hides is refused."""
    if name in ("mixmatrix", "__main__") or name in sys.stdlib_module_names:
        return False
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    found = (spec.submodule_search_locations or [spec.origin or ""]) if spec else [neighbour]
    places = [Path(place).resolve() for place in found]
    if neighbour in places:
        return True
    if not places or _is_installed(places[0]) or name in importlib.metadata.packages_distributions():
        return False
    if _contents(places[0]) != _contents(neighbour):
        raise UsageError(
            f"a plugin imports {name}, which is {places[0]} and not its own {neighbour}: Python keeps one module of "
            "a name; rename one, or make the plugin a package that imports its parts relatively"
        )
    return True


def _contents(home: Path) -> dict[Path, bytes]:
    return {path.relative_to(home): _essence(path) for path in (_package_files(home) if home.is_dir() else [home])}


def _imports(path: Path) -> set[str]:
    tree = _parse(path)
    names = set()
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def _parse(path: Path) -> ast.Module | None:
    try:
        return ast.parse(path.read_bytes()) if path.suffix == ".py" else None
    except SyntaxError:  # a template, or a file that is being edited and is never imported
        return None


def _essence(path: Path) -> bytes:
    """A Python file without its comments, docstrings and formatting, and any other as it is."""
    tree = _parse(path)
    if tree is None:
        return path.read_bytes()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree).encode()


def _hash(folder: Path, cls: type) -> str:
    own, digests = cls.__module__.partition(".")[0], []
    for path in _package_files(folder):
        top, *inside = path.relative_to(folder).parts
        place = inside if top.removesuffix(".py") == own else [top, *inside]  # renaming the plugin changes nothing
        digests.append((place, hashlib.sha256(_essence(path)).hexdigest()))
    built_in_bases = [vars(base).get("version") for base in cls.__mro__ if base.__module__.startswith("mixmatrix.")]
    versions = [version for version in built_in_bases if version is not None]
    return hashlib.sha256(repr((cls.__qualname__, versions, sorted(digests))).encode()).hexdigest()[:12]
