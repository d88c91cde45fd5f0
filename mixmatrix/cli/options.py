"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer


def option(metavar: str, help: str, *flags: str) -> typer.models.OptionInfo:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def count(help: str, most: int) -> typer.models.OptionInfo:
    return typer.Option(min=1, max=most, metavar="N", help=help, show_default=False)


MatrixFile = Annotated[Path | None, typer.Argument(metavar="[MATRIX.yaml]", help="Flags override the file.")]
Mixers = Annotated[list[str] | None, option("A,B|all", "By default the six main mixers, and those of --plugin.")]
Tasks = Annotated[list[str] | None, option("A,B|all", "By default the core tasks, and those of --plugin.")]
Preset = Annotated[str | None, option("NAME", "smoke, quick (the default), small or paper.")]
Plugins = Annotated[list[str] | None, option("FILE_OR_MODULE", "Load mixers or tasks. Repeatable.", "--plugin")]
Data = Annotated[list[str] | None, option("TASK=PATH_OR_HUB_ID", "A task's data. Repeatable.")]
Settings = Annotated[
    list[str] | None,
    option("KEY=VALUE", "As in train.steps=200, text.model.dim=128 or padre.degree=3. Repeatable.", "--set"),
]
Sweep = Annotated[list[str] | None, option("KEY=A,B", "Try each value of a setting or option. Repeatable.")]
StorePlace = Annotated[
    str | None, option("FOLDER_OR_URI", "By default MLFLOW_TRACKING_URI, or else ./mixmatrix-runs.", "--store")
]
Baseline = Annotated[str | None, option("LABEL", "What the others are judged against. By default attention.")]
Latest = Annotated[str | None, option("NAME", "The matrix. By default the one that ran last.")]
