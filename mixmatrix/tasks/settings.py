"""The settings that every task has. A task adds its own by subclassing."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Fraction = Annotated[float, Field(ge=0, le=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A group of typed settings, each of which the user reaches as `--set SECTION.NAME=VALUE`.

    It is a frozen pydantic model. A subclass declares each setting as a field with a type and a default. An unknown
    name, a number that is not finite, and a boolean in the place of a number are all refused.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_boolean_as_number(cls, value: object, validate: Callable[[object], object]) -> object:
        checked = validate(value)
        if isinstance(value, bool) and type(checked) in (int, float):
            raise ValueError(f"should be a number, not {value}")
        return checked


class DataSettings(Section):
    """The settings under `data`: where the data is, and how it is read."""

    path: str | None = None  # a folder, a file, or OWNER/NAME[:SUBSET] on the Hugging Face Hub
    sample: bool = False  # with no path, use the task's sample data
    encoding: str = "utf-8-sig"  # of text and label files; this one is UTF-8 with or without a byte-order mark
    workers: NonNegativeInt = 0  # loader processes; at most one is started for each core
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.2  # the share that is scored, if the data has no splits

    # Only `eval` sets these. They are private, so that no run can score what it trains on.
    _is_scored_whole: bool = False  # score all of the data, as `eval --whole` does
    _as_released: bool = False  # divide the data as the first release did, for a run that it stored
    _trained_on: Any = None  # the keys of the samples that the model has learned, which are then not scored

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
        except LookupError:
            raise ValueError("should be an encoding such as utf-8, utf-16 or cp1252") from None


class SampleVersion(Section):
    """A mixin for the data settings of a task whose sample data has changed since the first release.

    Version 1 can be learned without long-range mixing. It stays, so that the runs that trained on it are scored on it.
    """

    sample_version: Annotated[int, Field(ge=1, le=2)] = 2


class TrainSettings(Section):
    """The settings under `train`: the length of a run, its optimiser and its hardware."""

    steps: NonNegativeInt | None = None  # optimiser steps; overrides epochs; 0 scores the model as it starts
    epochs: PositiveFloat = 1
    batch_size: PositiveInt = 32  # samples in one optimiser step
    micro_batch: PositiveInt | None = None  # the most samples in one forward pass; gradients are accumulated
    repeats: PositiveInt = 1  # how often each drawn sample appears; an epoch keeps its length
    fit_steps: NonNegativeInt = 0  # steps before training, which distil a pretrained model's attention into its mixers
    fit_lr: PositiveFloat = 1e-3  # the learning rate of those steps

    optimizer: Literal["adamw", "muon"] = "adamw"  # muon trains the blocks' matrices, and leaves the rest to AdamW
    lr: PositiveFloat = 1e-3
    schedule: Literal["trapezoid", "cosine", "stepped_cosine", "one_cycle", "step", "constant"] = "trapezoid"
    warmup: Probability = 0.05  # as a share of the steps
    initial_lr: Fraction = 0  # as a share of lr
    final_lr: Fraction = 0  # as a share of lr
    betas: tuple[Probability, Probability] = (0.9, 0.98)
    weight_decay: NonNegativeFloat = 0.01
    decay_all: bool = False  # whether the biases and gains outside the mixers decay too
    clip: PositiveFloat | None = 1.0  # the largest norm of the gradient

    validations: PositiveInt = 4  # passes over the validation split, evenly spaced, the last at the end
    precision: Literal["32", "mixed", "bf16"] = "32"  # mixed applies on CUDA only, and bf16 on any device
    compile: bool = False  # whether each block that holds a mixer goes through torch.compile
    recompute_mixers: bool | None = None  # in the backward pass, to save memory; by default where a cell needs that
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: PositiveInt = 1  # on each node; they share the batch, through DDP
    nodes: PositiveInt = 1
    threads: PositiveInt | None = None  # for each device; by default a CPU cell has all the cores
    checkpoint_seconds: NonNegativeFloat = 300  # between two checkpoints that a cell can resume from

    @field_validator("precision", mode="before")
    @classmethod
    def _precision_as_text(cls, value: object) -> str:
        return str(value)

    @property
    def passes(self) -> int:
        """The forward passes in a step: the fewest that divide the batch evenly and keep within `micro_batch`."""
        pass_size = min(self.micro_batch or self.batch_size, self.batch_size)
        while self.batch_size % pass_size:
            pass_size -= 1
        return self.batch_size // pass_size

    def total_steps(self, samples: int) -> int:
        """Return the optimiser steps of a run over this many training samples, with those of distillation."""
        if self.steps is not None:
            return self.fit_steps + self.steps
        return self.fit_steps + max(1, round(self.epochs * samples / self.batch_size))


class CyclicSettings(TrainSettings):
    """The training settings of a recipe that cycles Adam's momentum together with the learning rate."""

    low_beta: Probability | None = None  # under one_cycle, the first beta falls to this as the rate peaks


class BlockSettings(Section):
    """What a present-day block adds to the published one. It is the same for every mixer."""

    local_mixing: bool = False  # a gated filter of three taps before each mixer
    rotary: bool = False  # rotary positions, in attention and in the mixers whose authors use them
    qk_norm: bool = False  # RMS norms on the queries and keys of attention

    @property
    def keeps_pretrained_attention(self) -> bool:
        return False

    @property
    def site_fields(self) -> dict[str, Any]:
        """The keyword arguments of `Site` that these settings give."""
        if self.keeps_pretrained_attention:  # such attention must compute what the pretrained layer did
            return {}
        return {"rotary_positions": self.rotary, "normalised_qk": self.qk_norm}


class StackSettings(BlockSettings):
    """The size of a stack of blocks."""

    dim: PositiveInt = 64
    depth: PositiveInt = 2
    heads: PositiveInt = 4
    mlp_ratio: PositiveFloat = 4

    @model_validator(mode="after")
    def _heads_divide_dim(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"heads={self.heads} must divide dim={self.dim}")
        return self


class TransformerSettings(StackSettings):
    init_std: PositiveFloat = 0.02  # 0.02 is 1 / sqrt(3 dim) at a width of 768; a narrow model needs more


class TaskSettings(Section):
    """All the settings of a task. A subclass adds further `Section`s, such as `model`.

    Attributes:
        data: where the data is, and how it is read.
        train: the length of a run, its optimiser and its hardware.
    """

    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
