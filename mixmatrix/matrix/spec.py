"""What the user asked for: a matrix file, overridden by flags."""

import contextlib
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from mixmatrix.errors import unknown
from mixmatrix.matrix.looks import AUTO, FIRST_LOOK, LAST_LOOK
from mixmatrix.matrix.parsing import file_values
from mixmatrix.matrix.validation import dotted, validated

MOST_CELLS = 10_000


def _listed(value: Any) -> Any:
    """`a, b` means the list [a, b]."""
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _printable(text: str) -> str:
    if not (text.strip() and len(text) <= 100) or any(unicodedata.category(mark) in ("Cc", "Cs") for mark in text):
        raise ValueError("should be one line of 1 to 100 characters")
    return text.strip()


Title = Annotated[str, AfterValidator(_printable)]
Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Grid = Annotated[list[Rate], BeforeValidator(_listed), Field(min_length=1, max_length=50)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if isinstance(values, str) and "options" in cls.model_fields:
            return {"name": values}
        if not isinstance(values, Mapping):
            simplest, key = ("a name", "name") if "options" in cls.model_fields else ("true", "rates")
            raise ValueError(f"should be {simplest}, or have keys such as {key!r}, and is {values!r:.60}")
        if strangers := [unknown("key", key, cls.model_fields) for key in values if key not in cls.model_fields]:
            raise ValueError(" ".join(strangers))
        return {key: value for key, value in values.items() if value is not None}


class Layer(_Strict):
    name: str
    options: dict[str, Any] = {}


class Entry(_Strict):
    """One mixer with its options, or a pattern of them that repeats over the layers."""

    name: str | None = None
    label: Title | None = None
    options: dict[str, Any] = {}
    pattern: Annotated[list[Layer], BeforeValidator(_listed)] = []

    @model_validator(mode="after")
    def _name_or_pattern(self) -> Self:
        if bool(self.name) == bool(self.pattern):
            raise ValueError("should have either a name or a pattern")
        if self.pattern and self.options:
            raise ValueError("should give options inside its pattern, as in [{name: pom, options: {degree: 3}}]")
        return self

    @property
    def layers(self) -> list[Layer]:
        return self.pattern or [Layer(name=str(self.name), options=self.options)]


class Tune(_Strict):
    """The learning rates to try, as such or as multiples of each task's own, and the share of the steps for each."""

    rates: Grid | None = None
    factors: Grid = [0.1, 0.3, 1, 3, 10]
    share: Annotated[float, Field(gt=0, le=1)] = 1

    @model_validator(mode="after")
    def _one_grid(self) -> Self:
        if {"rates", "factors"} <= self.model_fields_set:
            raise ValueError("should have rates or factors, and not both")
        if len(set(self.rates or self.factors)) < 2:
            raise ValueError("should have at least two different rates")
        return self


def _switch(value: Any) -> Any:
    """`yes` and `off` are words to YAML 1.2."""
    with contextlib.suppress(ValueError):
        return {} if TypeAdapter(bool).validate_python(value) else None
    return value


def _flat(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    flat: dict[str, Any] = {}
    for key, value in dotted(values):
        if flat.setdefault(key, value) is not value and flat[key] != value:
            raise ValueError(f"should give {key} once, and has both {flat[key]!r:.40} and {value!r:.40}")
    return flat


def _by_task(margin: Any) -> Any:
    return margin if isinstance(margin, Mapping) else {"all": margin}


def _margin(text: str) -> str:
    with contextlib.suppress(ValueError):
        if 0 < float(text.strip().removesuffix("%")) < math.inf:
            return text.replace(" ", "")
    raise ValueError(f"should be above zero, in the score's units or as a share like 2%, and is {text!r:.40}")


def _seconds(value: Any) -> float:
    found = re.fullmatch(r"(\d{1,9}\.?\d*) *(s|sec|m|min|h|d)", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f"should be a time with its unit, such as 90s, 30min, 12h or 2d, and is {value!r:.40}")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[found[2][0]]


def _seeds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.strip().lower() == AUTO:
        return AUTO
    with contextlib.suppress(ValueError):
        return TypeAdapter(int).validate_python(value)
    raise ValueError(f"should be a whole number or auto, and is {value!r:.40}")


def _executor(name: Any) -> Any:
    if name not in (known := ("local", "slurm")):
        raise ValueError(unknown("executor", name, known))
    return name


def _sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    """They become lines of a shell script."""
    for name, value in options.items():
        is_word = isinstance(value, str | int | float) and value is not False and str(value).isprintable()
        if not (is_word and re.fullmatch(r"(--)?[a-z][a-z_-]*", name)):
            raise ValueError(f"should have sbatch's options, as in partition: gpu, and has {name!r:.40}: {value!r:.40}")
    return {name.removeprefix("--").replace("_", "-"): value for name, value in options.items()}


def _distinct(values: list[Any]) -> list[Any]:
    if any(value in values[:index] for index, value in enumerate(values)):
        raise ValueError("should not have a value twice")
    return values


class Matrix(_Strict):
    name: Title | None = None
    preset: str = "quick"
    tasks: Annotated[list[str] | None, BeforeValidator(_listed), Field(min_length=1)] = None
    mixers: Annotated[list[Entry] | None, BeforeValidator(_listed), Field(min_length=1)] = None
    seeds: Annotated[Count | Literal["auto"], BeforeValidator(_seeds)] = 1
    claim: bool = False
    plugins: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = []
    data: dict[str, str] = {}
    set: Annotated[dict[str, Any], AfterValidator(_flat)] = {}
    sweep: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1, max_length=100), AfterValidator(_distinct)]],
        BeforeValidator(_flat),
    ] = {}
    baseline: Title | None = None
    match: Literal["params", "macs"] | None = None
    tune: Annotated[Tune | None, BeforeValidator(_switch)] = None
    margin: Annotated[dict[str, Annotated[str, AfterValidator(_margin)]], BeforeValidator(_by_task)] = {}
    jobs: Count | None = None
    store: str | None = None
    reuse: bool = True
    timeout: Annotated[float | None, BeforeValidator(_seconds)] = None
    executor: Annotated[Literal["local", "slurm"], BeforeValidator(_executor)] = "local"
    slurm: Annotated[dict[str, Any], AfterValidator(_sbatch_options)] = {}

    @property
    def experiment(self) -> str:
        return self.name or self.preset

    @property
    def first_seeds(self) -> int:
        """Those that every cell gets."""
        return self.seeds if isinstance(self.seeds, int) else FIRST_LOOK

    @property
    def most_seeds(self) -> int:
        return self.seeds if isinstance(self.seeds, int) else LAST_LOOK

    @property
    def names(self) -> frozenset[str]:
        """Whatever a key of `set` can be addressed to."""
        entries = self.mixers or []
        mixers = (layer.name for entry in entries for layer in entry.layers)
        return frozenset([*(self.tasks or ()), *mixers, *(entry.label for entry in entries if entry.label)])


def read_matrix(file: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Matrix:
    """A flag replaces the file's value, but `plugins`, `data`, `set`, `sweep`, `margin` and `slurm` add to it."""
    given = validated(Matrix, flags, "arguments")
    if file is None:
        return _with_claim(given)
    path = Path(file).expanduser()
    return _with_claim(merged(validated(Matrix, file_values(path), str(path)), path, given))


def _with_claim(matrix: Matrix) -> Matrix:
    """A claim has matched parameters, tuned rates and automatic seeds, unless the matrix itself sets those keys."""
    terms = {"match": "params", "tune": Tune(), "seeds": AUTO} if matrix.claim else {}
    return matrix.model_copy(update={key: term for key, term in terms.items() if key not in matrix.model_fields_set})


def merged(written: Matrix, path: Path, given: Matrix) -> Matrix:
    written = _located(written, path)
    matrix = written.model_copy(update={key: getattr(given, key) for key in given.model_fields_set})

    # What the file says about tasks and mixers that the flags left out no longer applies.
    dropped = written.names - matrix.names if "all" not in matrix.names else frozenset()
    fixed = given.set | given.sweep
    settings, sweep = (
        {key: value for key, value in values.items() if not _is_overridden(key, dropped, fixed)}
        for values in (written.set, written.sweep)
    )
    margin = {task: value for task, value in written.margin.items() if task not in dropped}
    data = {task: path for task, path in written.data.items() if not given.tasks or task in given.tasks}
    added: dict[str, Any] = {
        "plugins": written.plugins + given.plugins,
        "data": data | given.data,
        "set": settings | given.set,
    }
    added |= {"sweep": sweep | given.sweep, "margin": margin | given.margin, "slurm": written.slurm | given.slurm}
    if written.tune and given.tune:
        grid = given.tune if {"rates", "factors"} & given.tune.model_fields_set else written.tune
        share = (given.tune if "share" in given.tune.model_fields_set else written.tune).share
        added["tune"] = grid.model_copy(update={"share": share})
    return matrix.model_copy(update=added)


def _is_overridden(key: str, dropped: frozenset[str], flags: Mapping[str, Any]) -> bool:
    scope, _, rest = key.partition(".")
    return scope in dropped or key in flags or rest in flags


def _located(matrix: Matrix, path: Path) -> Matrix:
    def beside_the_file(name: str) -> str:
        return str(path.parent / name) if os.path.exists(path.parent / name) else name  # else a module or a hub id

    store = matrix.store
    located = {
        "plugins": [beside_the_file(plugin) for plugin in matrix.plugins],
        "data": {task: beside_the_file(place) for task, place in matrix.data.items()},
        "store": str(path.parent / os.path.expanduser(store)) if store and "://" not in store else store,
    }
    return matrix.model_copy(update=located)
