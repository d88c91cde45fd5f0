"""A cell is one task, one contender, one seed and, in a cross-validation, one fold, described completely."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixmatrix.registry.source import Snapshot

if TYPE_CHECKING:
    from mixmatrix.tasks.data import DataInfo


@dataclass(frozen=True)
class Choice:
    """A mixer with its options."""

    mixer: Snapshot
    options: Mapping[str, Any]  # those that differ from the defaults

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.mixer.name}[{options}]" if options else self.mixer.name


@dataclass(frozen=True)
class Contender:
    """A row of the comparison."""

    label: str
    pattern: tuple[Choice, ...]

    @property
    def mixer(self) -> str:
        return "+".join(choice.mixer.name for choice in self.pattern)

    @property
    def description(self) -> str:
        return "+".join(str(choice) for choice in self.pattern)

    @property
    def identity(self) -> str:
        return _hash([(choice.mixer.name, choice.mixer.version, choice.options) for choice in self.pattern])


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A column of the comparison: a task with its settings and its data."""

    task: Snapshot
    preset: str
    metric: str
    higher_is_better: bool
    settings: Mapping[str, Any]
    # Those that bear on the result and are not at their defaults, so that a release can add a setting.
    decisive_settings: Mapping[str, Any]
    dataset: str
    fingerprint: str
    split: str
    sample: bool
    fold: int | None
    notes: tuple[str, ...]
    data_file: Path

    @property
    def identity(self) -> str:
        """The same for every fold, since folds are averaged."""
        return _hash([self.task.name, self.task.version, self.decisive_settings, self.fingerprint])

    def load_data(self) -> "DataInfo":
        return pickle.loads(self.data_file.read_bytes())


@dataclass(frozen=True, eq=False)
class Cell:
    setup: Setup
    contender: Contender
    seed: int

    @property
    def name(self) -> str:
        return f"{self.setup.task.name}/{self.contender.label}/{self.seed}"

    @property
    def title(self) -> str:
        return self.name if self.setup.fold is None else f"{self.name}, fold {self.setup.fold}"

    @property
    def identity(self) -> str:
        return _hash([self.setup.identity, self.contender.identity, self.seed, self.setup.fold])


def _hash(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=repr).encode()).hexdigest()[:16]
