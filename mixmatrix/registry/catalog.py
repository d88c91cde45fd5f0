"""Look up a mixer or a task by its name.

Listing the names imports nothing, so a broken plugin troubles only those who ask for it.
"""

import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from mixmatrix.errors import UsageError, one_line, unknown_name
from mixmatrix.registry import builtin

Class = TypeVar("Class", bound=type)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Plugin:
    """A registered class, built in or not, with what `register_mixer` was told about it."""

    name: str
    cls: type
    built_in: bool
    reads_ahead: bool = True
    exceptions: Mapping[str, str] = field(default_factory=dict, hash=False)


class Catalog:
    """The plugins of one kind: built in, installed as entry points, or registered by a decorator.

    Args:
        kind: "mixer" or "task".
        built_in: the entry point of each built-in.
        reserved: the names that no plugin may take. A plugin replaces any other built-in of its name, so that adding a
            built-in breaks no plugin.
        second_names: for some built-ins, the name that they go by once a plugin has taken their first.
    """

    def __init__(
        self, kind: str, built_in: dict[str, str], reserved: Collection[str], second_names: Mapping[str, str]
    ) -> None:
        self.kind = kind
        self.built_in = built_in
        self.reserved = reserved
        self.second_names = second_names
        self.loaded: dict[str, Plugin] = {}

    def names(self) -> list[str]:
        displaced = [self.name_of_built_in(name) for name in self.second_names]
        return list(dict.fromkeys([*self._entry_points, *self.loaded, *displaced]))

    def name_of_built_in(self, name: str) -> str:
        """Return the built-in's second name if it has one and a plugin has taken `name`, and otherwise `name`."""
        return name if self.is_built_in(name) else self.second_names.get(name, name)

    def is_built_in(self, name: str) -> bool:
        """Return whether this is the first name of a built-in, and no plugin has taken it. Nothing is imported."""
        if name not in self.built_in:
            return False
        is_installed = self._entry_points[name].value != self.built_in[name]
        is_registered = name in self.loaded and not self.loaded[name].built_in
        return not (is_installed or is_registered)

    def __contains__(self, name: str) -> bool:
        # A second name always works, so that a run which used it opens without the plugin.
        return name in self.names() or name in self.second_names.values()

    def require(self, name: str) -> None:
        """Raise `UsageError` if the name is unknown."""
        if name not in self:
            raise UsageError(f"{unknown_name(self.kind, name, self.names())} (load your own with --plugin FILE)")

    def get(self, name: str) -> Plugin:
        """Return the plugin of this name, importing it on first use."""
        if name not in self.loaded:
            self.require(name)
            for first_name, second_name in self.second_names.items():
                if name == second_name and name not in self._entry_points:
                    return Plugin(name, EntryPoint(name, self.built_in[first_name], "").load(), built_in=True)
            self._load(self._entry_points[name])
        return self.loaded[name]

    def add(self, name: str, cls: type, **claims: Any) -> None:
        """Register a class. `claims` are further fields of its `Plugin`."""
        if not isinstance(cls, type):
            raise UsageError(f"a {self.kind} must be a class, and {cls!r} is not")
        is_built_in = self.built_in.get(name, "").partition(":")[0] == cls.__module__
        if name in self.reserved and not is_built_in:
            raise UsageError(f"the {self.kind} name {name!r} belongs to a built-in; choose another")
        holder = self.loaded.get(name)
        if holder and not holder.built_in:
            if is_built_in:  # the plugin keeps the name
                return
            owner = _describe_owner(holder.cls, cls)
            if owner:
                raise UsageError(f"the {self.kind} name {name!r} is taken by {owner}; choose another")
        self.loaded[name] = Plugin(name, cls, is_built_in, **claims)

    @functools.cached_property
    def _entry_points(self) -> dict[str, EntryPoint]:
        group = f"mixmatrix.{self.kind}s"
        built_in = {name: EntryPoint(name, target, group) for name, target in self.built_in.items()}
        installed = {point.name: point for point in entry_points(group=group) if point.name not in self.reserved}
        return built_in | installed

    def _load(self, point: EntryPoint) -> None:
        """Import an entry point, which names either a class or a module whose decorator registers one."""
        try:
            target = point.load()
        except (Exception, SystemExit) as error:
            cause = f"the {self.kind} {point.name!r} failed to load from {point.value}: {one_line(error)}"
            raise UsageError(f"{cause}; repair or uninstall its package") from error
        if point.name not in self.loaded:
            if not isinstance(target, type):
                raise UsageError(f"the entry point {point.value} registers no {self.kind} named {point.name!r}")
            self.add(point.name, target)


MIXERS = Catalog("mixer", builtin.MIXERS, builtin.RESERVED_MIXERS, builtin.SECOND_NAMES)
TASKS = Catalog("task", builtin.TASKS, builtin.CORE_TASKS, {})


def catalog_of(kind: str) -> Catalog:
    return MIXERS if kind == "mixer" else TASKS


def register_mixer(
    name: str, *, reads_ahead: bool = True, exceptions: Mapping[str, str] | None = None
) -> Callable[[Class], Class]:
    """Return a class decorator that registers a mixer under `name`.

    The class is a `Mixer`, or a plain `torch.nn.Module` with `__init__(dim, ...)` and `forward(x)`.

    Args:
        name: up to 64 letters, digits, "_" and "-", starting with a letter.
        reads_ahead: pass False for a module that is always causal.
        exceptions: the rules of `check_mixer` that the mixer is known to break, each with the reason. The mixer then
            runs, and is marked in every report.

    Returns:
        A decorator that returns its class unchanged.

    Raises:
        UsageError: if the name is not valid, is reserved for a built-in, or is taken by another plugin.
    """
    return _decorator(MIXERS, name, reads_ahead=reads_ahead, exceptions=exceptions or {})


def register_task(name: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers a `Task` under `name`.

    Args:
        name: up to 64 letters, digits, "_" and "-", starting with a letter.

    Returns:
        A decorator that returns its class unchanged.

    Raises:
        UsageError: if the name is not valid, is that of a core task, or is taken by another plugin.
    """
    return _decorator(TASKS, name)


def list_mixers() -> list[str]:
    """List the mixers, without importing any of them.

    Returns:
        The names that `create_mixer` accepts: those of the built-in, the installed and the registered mixers.
    """
    return MIXERS.names()


def check_name(name: object) -> None:
    """Raise `UsageError` if this cannot be the name of a mixer or a task."""
    if not isinstance(name, str):
        raise UsageError('the decorator needs a name, as in @register_mixer("mine")')
    if not _NAME.fullmatch(name) or name == "all":
        raise UsageError(
            f"{name!r} cannot be a name: use up to 64 letters, digits, '_' and '-', starting with a letter, "
            "and not 'all'"
        )


def _decorator(catalog: Catalog, name: str, **claims: Any) -> Callable[[Class], Class]:
    check_name(name)

    def register(cls: Class) -> Class:
        catalog.add(name, cls, **claims)
        return cls

    return register


def _describe_owner(old: type, new: type) -> str | None:
    """Name the owner of a name that `new` asks for, or return None if `new` is just `old` defined again.

    A class is defined again when a notebook cell is run twice, or a file is loaded twice.
    """
    if old.__module__ != new.__module__:
        return f"the module {old.__module__}"
    if old.__module__ == "__main__" or old.__name__ == new.__name__:
        return None
    old_still_exists = getattr(sys.modules.get(old.__module__), old.__name__, None) is old
    return f"the class {old.__name__}" if old_still_exists else None
