"""Pydantic's findings in the user's words."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mixmatrix.errors import UsageError

Model = TypeVar("Model", bound=BaseModel)


class Invalid(UsageError):
    def __init__(self, context: str, problems: list[str]) -> None:
        super().__init__(f"{context}: {'; '.join(problems)}")
        self.problems = problems


def validated(model: type[Model], values: Mapping[str, Any], context: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for found in error.errors():
            # A union adds the name of each type that was tried to the location.
            key = ".".join(str(part) for part in _given_keys(values, found["loc"]))
            problems.setdefault(key, _wording(key, found))
        raise Invalid(context, list(problems.values())) from None


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    return dict(dotted(values, prefix))


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """At a dotted key of nested dicts."""
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value


def dotted(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if value and isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _given_keys(values: Any, location: tuple[int | str, ...]) -> Iterator[int | str]:
    for part in location:
        if not (part in values if isinstance(values, Mapping) else isinstance(values, list) and isinstance(part, int)):
            return
        yield part
        values = values[part] if isinstance(part, str) or part < len(values) else None


def _wording(key: str, found: Mapping[str, Any]) -> str:
    if found["type"] == "value_error":
        message = str(found["ctx"]["error"])
        return f"{key} {message}" if message.startswith("should") else f"{key}: {message}".removeprefix(": ")
    if found["type"] == "missing":
        return f"{key} lacks {found['loc'][-1]!r}".strip()
    return f"{key} {found['msg'].removeprefix('Input ')}, not {found['input']!r:.60}"
