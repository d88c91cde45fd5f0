"""Names to mixers and tasks. Listing imports nothing, so a broken plugin troubles only those who ask for it."""

import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from mixmatrix.errors import UsageError, one_line, unknown
from mixmatrix.registry import builtin

Class = TypeVar("Class", bound=type)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Plugin:
    name: str
    cls: type
    built_in: bool
    reads_ahead: bool = True
    exceptions: Mapping[str, str] = field(default_factory=dict, hash=False)


class Catalog:
    """The plugins of one kind: built in, installed as entry points, or registered by decorator.

    Only the `reserved` names are closed to plugins. The other built-ins yield, so that adding one breaks no plugin.
    """

    def __init__(
        self, kind: str, built_in: dict[str, str], reserved: Collection[str], second_names: Mapping[str, str]
    ) -> None:
        self.kind = kind
        self.built_in, self.reserved = built_in, reserved
        self.second_names = second_names
        self.loaded: dict[str, Plugin] = {}

    def names(self) -> list[str]:
        displaced = [self.name_of_built_in(name) for name in self.second_names]
        return list(dict.fromkeys([*self._entry_points, *self.loaded, *displaced]))

    def name_of_built_in(self, name: str) -> str:
        """Its second name, if it has one and a plugin has taken its first."""
        if name not in self.second_names:
            return name
        is_installed = self._entry_points[name].value != self.built_in[name]
        is_registered = name in self.loaded and not self.loaded[name].built_in
        return self.second_names[name] if is_installed or is_registered else name

    def __contains__(self, name: str) -> bool:
        """A second name always works, so that a run which used it opens without the plugin."""
        return name in self.names() or name in self.second_names.values()

    def require(self, name: str) -> None:
        if name not in self:
            raise UsageError(f"{unknown(self.kind, name, self.names())} (load your own with --plugin FILE)")

    def get(self, name: str) -> Plugin:
        if name not in self.loaded:
            self.require(name)
            for first, second in self.second_names.items():
                if name == second and name not in self._entry_points:
                    return Plugin(name, EntryPoint(name, self.built_in[first], "").load(), built_in=True)
            self._load(self._entry_points[name])
        return self.loaded[name]

    def add(self, name: str, cls: type, **claims: Any) -> None:
        if not isinstance(cls, type):
            raise UsageError(f"a {self.kind} must be a class, and {cls!r} is not")
        own = self.built_in.get(name, "").partition(":")[0] == cls.__module__
        if name in self.reserved and not own:
            raise UsageError(f"the {self.kind} name {name!r} belongs to a built-in; choose another")
        holder = self.loaded.get(name)
        if own and holder and not holder.built_in:
            return
        if holder and not holder.built_in and (owner := _rival(holder.cls, cls)):
            raise UsageError(f"the {self.kind} name {name!r} is taken by {owner}; choose another")
        self.loaded[name] = Plugin(name, cls, own, **claims)

    @functools.cached_property
    def _entry_points(self) -> dict[str, EntryPoint]:
        group = f"mixmatrix.{self.kind}s"
        own = {name: EntryPoint(name, target, group) for name, target in self.built_in.items()}
        return own | {point.name: point for point in entry_points(group=group) if point.name not in self.reserved}

    def _load(self, point: EntryPoint) -> None:
        """An entry point names a class, or a module whose decorator registers one."""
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


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise UsageError('the decorator needs a name, as in @register_mixer("mine")')
    if not _NAME.fullmatch(name) or name == "all":
        raise UsageError(
            f"{name!r} cannot be a name: use up to 64 letters, digits, '_' and '-', starting with a letter, "
            "and not 'all'"
        )


def register_mixer(
    name: str, *, reads_ahead: bool = True, exceptions: Mapping[str, str] | None = None
) -> Callable[[Class], Class]:
    """Register a `Mixer`, or a plain module with `__init__(dim, ...)` and `forward(x)`, under `name`.

    Pass `reads_ahead=False` for a module that is always causal. `exceptions` names the rules of `check_mixer` that
    it is known to break, each with the reason: it then runs, and is marked in every report.
    """
    return _decorator(MIXERS, name, reads_ahead=reads_ahead, exceptions=exceptions or {})


def register_task(name: str) -> Callable[[Class], Class]:
    """Register a `Task` under `name`."""
    return _decorator(TASKS, name)


def list_mixers() -> list[str]:
    """The names that `create_mixer` accepts."""
    return MIXERS.names()


def _rival(old: type, new: type) -> str | None:
    """Who holds a name, unless `new` is `old` defined again: a notebook cell run twice, or a file loaded twice."""
    if old.__module__ != new.__module__:
        return f"the module {old.__module__}"
    side_by_side = old.__name__ != new.__name__ and getattr(sys.modules.get(old.__module__), old.__name__, None) is old
    return f"the class {old.__name__}" if side_by_side and old.__module__ != "__main__" else None


def _decorator(catalog: Catalog, name: str, **claims: Any) -> Callable[[Class], Class]:
    check_name(name)

    def register(cls: Class) -> Class:
        catalog.add(name, cls, **claims)
        return cls

    return register
