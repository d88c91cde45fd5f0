"""The columns of a matrix: each task, at each point of a sweep, with the terms on which its mixers are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mixmatrix.errors import UsageError
from mixmatrix.matrix.cells import Budget, Contender, Setup, Tuning, short_hash
from mixmatrix.matrix.looks import AUTO
from mixmatrix.matrix.matching import WIDTH
from mixmatrix.matrix.settings import FOLD, resolve_settings, setting_keys, task_class
from mixmatrix.matrix.setups import make_setup
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.sweeps import Sweep, combinations, worded
from mixmatrix.matrix.tuning import LR, without_the_scored_split
from mixmatrix.registry.catalog import TASKS
from mixmatrix.tasks.settings import TaskSettings


class Variant(NamedTuple):
    task: str
    settings: TaskSettings
    swept: dict[str, Any]
    family: str = ""


def variants_of(tasks: Sequence[str], matrix: Matrix, overrides: Mapping[str, Any], sweep: Sweep) -> list[Variant]:
    """One for each fold and each combination of the swept settings that a task has."""
    for key in sweep:
        if key.endswith(FOLD) or (matrix.tune and key.endswith(LR)):
            raise UsageError(f"{key} cannot be swept: " + ("--tune chooses it" if LR in key else "set it to a list"))
    first = {key: values[0] for key, values in sweep.items()}
    at_first = resolve_settings(tasks, matrix.preset, {**overrides, **first}, matrix.data)  # refuses unknown keys
    if not sweep:
        return [Variant(task, settings, {}) for task, settings in at_first]

    variants = []
    for task in tasks:
        own_sweep, own_overrides = _addressed_to(task, sweep), _addressed_to(task, overrides)
        if both := sorted(own_sweep.keys() & own_overrides.keys()):
            raise UsageError(f"{task}: {both[0]} is both set and swept; drop one")
        data = {name: place for name, place in matrix.data.items() if name == task}
        terms = [matrix.preset, matrix.match, matrix.tune, data]
        family = short_hash([task, own_overrides, list(own_sweep), *terms])
        for point in combinations(own_sweep):
            resolved = resolve_settings([task], matrix.preset, own_overrides | point, data)
            variants += [Variant(task, settings, point, family if point else "") for _, settings in resolved]
    return variants


def make_columns(variants: Sequence[Variant], matrix: Matrix, baseline: Contender, scratch: Path) -> list[Setup]:
    for task in matrix.margin.keys() - {"all", *(variant.task for variant in variants)}:
        TASKS.require(task)
        raise UsageError(f"a margin was given for {task}, which is not in this matrix")
    setups = []
    for task, settings, swept, family in variants:
        setup = make_setup(task, matrix.preset, settings, scratch, worded(swept))
        margin = matrix.margin.get(task, matrix.margin.get("all"))
        setup = replace(
            setup,
            family=family and short_hash([family, setup.task.version]),
            budget=_budget(task, matrix.match, baseline) if matrix.match else None,
            tuning=_tuning(setup, settings, matrix) if matrix.tune else None,
            margin={"baseline": baseline.label, "within": margin} if margin else None,
            auto_seeds=matrix.seeds == AUTO,
        )
        setups.append(setup)
    return setups


def _addressed_to(task: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the task's name. `TASK.KEY` outranks a bare `KEY`."""
    keys = setting_keys(task_class(task))
    own = {key.removeprefix(f"{task}."): value for key, value in values.items() if key.startswith(f"{task}.")}
    return {key: value for key, value in (dict(values) | own).items() if key in keys}


def _budget(task: str, measure: str, baseline: Contender) -> Budget:
    cls = task_class(task)
    if missing := [key for key in (WIDTH, cls.mlp_setting) if key not in setting_keys(cls)]:
        raise UsageError(f"--match sizes a model by its setting {missing[0]}, and the task {task} has none")
    return Budget(measure, baseline, cls.mlp_setting)


def _tuning(setup: Setup, settings: TaskSettings, matrix: Matrix) -> Tuning:
    tune, train = matrix.tune, settings.train
    assert tune is not None
    if not (steps := train.total_steps(setup.samples["train"]) - train.fit_steps):
        raise UsageError(f"{setup.task.name} trains for 0 steps, so there is no learning rate to tune")
    without_the_scored_split(setup.load_data(), task_class(setup.task.name).Data)  # refuses data that is too small
    rates = tune.rates or [float(f"{factor * train.lr:.6g}") for factor in tune.factors]
    return Tuning(tuple(sorted(set(rates))), max(round(tune.share * steps), 1))
