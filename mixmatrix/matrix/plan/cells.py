"""A cell is one training run: one task, one mixer, one seed and, in a cross-validation, one fold.

A cell's identity is a hash of all that can change its score. The store finds a finished cell again by its identity.
"""

import copy
import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from mixmatrix.registry.plugins.snapshots import Snapshot
from mixmatrix.tasks.settings import TrainSettings

if TYPE_CHECKING:
    from mixmatrix.tasks.data import DataInfo

LR = "train.lr"  # the setting that `--tune` chooses
WIDTH = "model.dim"  # the setting that `--match` lowers when narrower MLPs are not enough
OPTION = "options."  # starts the key of a change to a mixer's option, as in `options.gla.key_share`
DATA_SET = "data"  # the key by which a column names its data, where its task has several data sets
# These say where and how fast a cell runs, which fold it is, or where its data lies. They do not keep runs apart.
OUTSIDE_THE_IDENTITY = {
    "data": {"path", "sample", "sample_version", "workers", "fold", "zero_shot"},
    "train": {"device", "devices", "nodes", "threads", "checkpoint_seconds", "recompute_mixers"},
}

Pair = tuple[str, str]  # a column and a mixer's label, which all seeds and folds of the two share


@dataclass(frozen=True)
class LayerConfig:
    """The mixer of one layer, with its options."""

    snapshot: Snapshot
    options: Mapping[str, Any]  # only those that differ from the defaults
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.snapshot.name

    @property
    def all_options(self) -> dict[str, Any]:
        return {**self.defaults, **self.options}

    @property
    def identity_options(self) -> Mapping[str, Any]:
        """The options that count towards the identity.

        A built-in's version fixes its defaults, so they are left out and a release can add an option. A plugin may
        compute its defaults, so they count.
        """
        return self.options if self.snapshot.is_built_in else self.all_options

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.name}[{options}]" if options else self.name


@dataclass(frozen=True)
class MixerConfig:
    """A row of the comparison: one mixer, or a pattern of mixers that repeats over a model's layers."""

    label: str
    pattern: tuple[LayerConfig, ...]

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.pattern]

    @property
    def name(self) -> str:
        return "+".join(self.names)

    @property
    def snapshots(self) -> list[Snapshot]:
        return [layer.snapshot for layer in self.pattern]

    @property
    def description(self) -> str:
        """The name with the options that were changed, as in `pom[degree=3]+attention`."""
        return "+".join(str(layer) for layer in self.pattern)

    def with_changes(self, changes: Mapping[str, Any]) -> "MixerConfig":
        """Return the row with the options that a cell's `changes` give it."""
        pattern = []
        for layer in self.pattern:
            prefix = f"{OPTION}{layer.name}."
            own = {key.removeprefix(prefix): value for key, value in changes.items() if key.startswith(prefix)}
            pattern.append(replace(layer, options={**layer.options, **own}))
        return replace(self, pattern=tuple(pattern))

    @property
    def identity(self) -> str:
        return short_hash([(layer.name, layer.snapshot.version, layer.identity_options) for layer in self.pattern])


@dataclass(frozen=True)
class Budget:
    """What `--match` asks for: each mixer's blocks, or its state, get the size of the baseline's."""

    measure: str  # "params", "macs" or "state"
    baseline: MixerConfig
    mlp_setting: str  # the task's setting for the width of its MLPs


@dataclass(frozen=True)
class Tuning:
    """What `--tune` asks for."""

    rates: tuple[float, ...]  # in rising order
    steps: int  # of each trial


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """A column of the comparison: a task with its settings, its data and the terms on which mixers are compared."""

    # These fields make the identity.
    snapshot: Snapshot
    identity_settings: Mapping[str, Any]  # see `settings.identity_fields`
    fingerprint: str  # of the data
    budget: Budget | None = None
    tuning: Tuning | None = None

    preset: str
    settings: Mapping[str, Any]
    departures: tuple[str, ...] | None = None  # the settings that differ from the preset and can change the score
    pass_size: int = 0  # samples in one forward pass
    metric: str
    higher_is_better: bool

    dataset: str
    is_sample_data: bool
    split: str  # the one that is scored
    fold: int | None
    samples: Mapping[str, int] = field(default_factory=dict)  # in each split
    notes: tuple[str, ...]
    data_file: Path  # holds the pickled `DataInfo`
    extras: str = ""  # a hash of the data for further measures, such as zero-shot scores, which need no training

    variant: str = ""  # the swept settings with their values
    point: Mapping[str, Any] = field(default_factory=dict)  # the same, before they were put into text
    family: str = ""  # shared by the columns that differ only in their variant
    request: Mapping[str, Any] = field(default_factory=dict)  # what the matrix said of the task; see `repeat.py`
    margin: Mapping[str, Any] | None = None  # within which a mixer matches the baseline
    auto_seeds: bool = False  # the verdicts are looked at while seeds are still being added

    @property
    def name(self) -> str:
        return self.snapshot.name

    @property
    def column(self) -> str:
        return column_name(self.name, self.variant)

    @property
    def train(self) -> TrainSettings:
        """The training settings that every task has. Reading them does not import the task."""
        return TrainSettings.model_construct(**self.settings["train"])

    @property
    def identity(self) -> str:
        """A hash that is the same for every fold, because folds are averaged."""
        protocol: dict[str, Any] = {}
        if self.budget:
            protocol["match"] = [self.budget.measure, self.budget.baseline.identity]
        if self.tuning:
            protocol["tune"] = [self.tuning.rates, self.tuning.steps]
        parts = [self.name, self.snapshot.version, self.identity_settings, self.fingerprint]
        return short_hash([*parts, protocol] if protocol else parts)

    def load_data(self) -> "DataInfo":
        return pickle.loads(self.data_file.read_bytes())


@dataclass(frozen=True, eq=False)
class Cell:
    task: TaskConfig
    mixer: MixerConfig
    seed: int
    changes: Mapping[str, Any] = field(default_factory=dict)  # what matching and tuning changed, by its key
    is_trial: bool = False  # the cell tries a learning rate, and stays out of the comparison

    def with_changes(self, changes: Mapping[str, Any]) -> "Cell":
        return replace(self, changes={**self.changes, **changes})

    @property
    def settings(self) -> dict[str, Any]:
        """The task's settings, with this cell's changes."""
        settings = copy.deepcopy(dict(self.task.settings))
        for key, value in self.changes.items():
            if not key.startswith(OPTION):
                section, name = key.split(".")
                settings[section][name] = value
        return settings

    @property
    def sized_mixer(self) -> MixerConfig:
        """The mixer with the options that it is built with. Those of `mixer` make the identity."""
        return self.mixer.with_changes(self.changes)

    @property
    def train(self) -> TrainSettings:
        """The training settings that every task has, with this cell's changes."""
        return TrainSettings.model_construct(**self.settings["train"])

    @property
    def steps(self) -> int:
        return self.train.total_steps(self.task.samples["train"])

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.task.snapshot, *self.mixer.snapshots]

    @property
    def pair(self) -> Pair:
        return self.task.column, self.mixer.label

    @property
    def name(self) -> str:
        """The name of the cell's MLflow run."""
        last = f"lr={self.changes[LR]:g}" if self.is_trial else str(self.seed)
        return "/".join([*self.pair, last])

    @property
    def title(self) -> str:
        return self.name if self.task.fold is None else f"{self.name}, fold {self.task.fold}"

    @property
    def identity(self) -> str:
        """Of the changes, only a trial's rate counts. All others follow from the task's and the mixer's identities."""
        rate = [self.changes[LR]] if self.is_trial else []
        return cell_identity(self.task.identity, self.mixer.identity, self.seed, self.task.fold, *rate)


def cell_identity(task_identity: str, mixer_identity: str, seed: int, fold: int | None, *rate: float) -> str:
    return short_hash([task_identity, mixer_identity, seed, fold, *rate])


def can_change_the_score(key: str) -> bool:
    section, _, name = key.partition(".")
    return name not in OUTSIDE_THE_IDENTITY.get(section, ())


def column_name(task: str, variant: str) -> str:
    return f"{task}[{variant}]" if variant else task


def short_hash(description: object) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=_as_text).encode()).hexdigest()[:16]


def _as_text(value: object) -> str:
    """Stand for a value that JSON cannot hold. It is pickled, because a repr need not show all that an object holds."""
    if isinstance(value, Path):
        return str(value)
    return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
