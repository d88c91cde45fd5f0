"""YAML as people type it, in a matrix file or after `--set`, within stated limits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError

from mixmatrix.errors import UsageError

MOST_BYTES = 100_000
MOST_VALUES = 10_000  # with aliases expanded
DEEPEST = 20

_TAG = "tag:yaml.org,2002:"


def file_values(path: Path) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"the matrix file {path} cannot be read: {error.strerror}") from error
    if len(text) > MOST_BYTES:
        raise UsageError(f"{path} is larger than a matrix file may be, {MOST_BYTES:,} bytes")
    values = parse_value(text, str(path))
    if not isinstance(values, Mapping):
        raise UsageError(f"{path} is no matrix file: it needs lines such as 'mixers: [attention, pom]'")
    return values


def parse_value(text: str | bytes, context: str) -> Any:
    """YAML 1.2. Bytes are a whole file."""
    yaml = YAML(typ="safe", pure=True)
    try:
        documents = [node for node in yaml.compose_all(text) if node.value != "" or node.tag != f"{_TAG}null"]
        if len(documents) > 1:
            raise ValueError(f"a second document starts at line {documents[1].start_mark.line + 1}; remove its '---'")
        if documents and isinstance(text, bytes):
            _keep_titles_as_typed(documents[0])
        value = yaml.constructor.construct_document(documents[0]) if documents else None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark and isinstance(text, bytes) else ""
        problem = getattr(error, "problem", None) or f"{getattr(error, 'reason', error)}; save it as UTF-8"
        if isinstance(text, bytes) and "\xa0".encode() in text:
            problem += " (it has no-break spaces, as text copied from a web page does)"
        raise UsageError(f"{context}{place}: not valid YAML: {problem}") from None
    except (RecursionError, ValueError, TypeError) as error:
        raise UsageError(f"{context}: not valid YAML: {error}") from None
    _check_size(value, context)
    return value


def _keep_titles_as_typed(matrix: Node) -> None:
    """A matrix called 2026-12-26 is no date, and the label 1.10 is not 1.1."""
    entries = [entry for node in _under(matrix, "mixers") if isinstance(node, SequenceNode) for entry in node.value]
    labels = [label for entry in entries for label in _under(entry, "label")]
    for title in (*_under(matrix, "name"), *_under(matrix, "baseline"), *labels):
        if isinstance(title, ScalarNode) and title.tag != f"{_TAG}null":
            title.tag = f"{_TAG}str"


def _under(node: Node, key: str) -> list[Node]:
    return [value for name, value in node.value if name.value == key] if isinstance(node, MappingNode) else []


def _check_size(value: Any, context: str) -> None:
    """A few lines of aliases can stand for billions of values."""
    waiting = [(value, 0)]
    for _ in range(MOST_VALUES):
        if not waiting:
            return
        value, depth = waiting.pop()
        if depth > DEEPEST:
            raise UsageError(f"{context} is nested more than {DEEPEST} deep")
        inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        waiting += [(member, depth + 1) for member in inside]
    raise UsageError(f"{context} holds more than {MOST_VALUES:,} values")
