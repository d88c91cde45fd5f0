"""The flags that describe a matrix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixmatrix.errors import UsageError
from mixmatrix.matrix.spec import Matrix, parse_value, read_matrix


def matrix_from(
    file: Path | None,
    mixers: list[str] | None,
    tasks: list[str] | None,
    plugins: list[str] | None,
    data: list[str] | None,
    settings: list[str] | None,
    plain: Mapping[str, Any],
) -> Matrix:
    flags = {
        "mixers": mixers and ",".join(mixers),
        "tasks": tasks and ",".join(tasks),
        "plugins": plugins,
        "data": _assignments("--data", data, "text=corpus.txt"),
        "set": settings_from(settings, "train.steps=200"),
    }
    return read_matrix(file, {**flags, **plain})


def settings_from(given: list[str] | None, example: str) -> dict[str, Any]:
    return {key: parse_value(value, f"--set {key}") for key, value in _assignments("--set", given, example).items()}


def _assignments(flag: str, given: list[str] | None, example: str) -> dict[str, str]:
    pairs = {}
    for assignment in given or ():
        key, _, value = (part.strip() for part in assignment.partition("="))
        if not key or not value:
            raise UsageError(f"{flag} takes NAME=VALUE, as in {flag} {example}, not {assignment!r}")
        pairs[key] = value
    return pairs
