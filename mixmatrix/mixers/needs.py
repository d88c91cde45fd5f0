"""What a mixer can ask of the trainer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TrainingNeeds:
    """What a module's method `training_needs()` returns. The needs apply to that module's own weights alone.

    A name is that of a parameter, or of a submodule for all of its parameters, as seen from the module.

    Attributes:
        initialise: is called once, without gradients, before a run's first step. The report quotes the first line of
            its docstring.
        no_weight_decay: names that are spared from weight decay. They are kept from Muon too.
        no_muon: names that AdamW trains, even if the task's optimiser is Muon.
        lr_scale: multiples of the task's learning rate, by name.
        max_lr: the highest learning rates, by name. The schedule keeps its shape, with this as its peak.
        warmup: the share of the steps over which the learning rate of the module rises from zero. It never raises the
            rate above the task's own schedule.
    """

    initialise: Callable[[], object] | None = None
    no_weight_decay: Collection[str] = ()
    no_muon: Collection[str] = ()
    lr_scale: Mapping[str, float] = field(default_factory=dict)
    max_lr: Mapping[str, float] = field(default_factory=dict)
    warmup: float = 0
