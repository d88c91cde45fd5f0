"""The commands that use a trained run. Like the others, each imports what it needs when it is called."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mixmatrix.cli.options import Latest, Plugins, StorePlace, option

app = typer.Typer()

Run = Annotated[str, typer.Argument(metavar="RUN", help="Its id, its name, as in text/pom/0, or a .safetensors file.")]
OtherData = Annotated[str | None, option("PATH_OR_HUB_ID", "By default the run's.")]
Changes = Annotated[list[str] | None, option("KEY=VALUE", "As in model.image_size=384. Repeatable.", "--set")]


@app.command("eval")
def evaluate(
    run: Run,
    data: OtherData = None,
    whole: Annotated[bool, typer.Option("--whole", help="Score all of data that has no splits.")] = False,
    settings: Changes = None,
    format: Annotated[Literal["table", "json"], typer.Option()] = "table",
    name: Latest = None,
    store: StorePlace = None,
    plugins: Plugins = None,
) -> None:
    """Score a trained run again: at another length or resolution, or on other data."""
    from mixmatrix.cli.evaluate import eval_command
    from mixmatrix.trained.loading import opened

    with opened(run, store, name, plugins or []) as saved:
        raise typer.Exit(eval_command(saved, _changes(settings), data, whole, format))


@app.command()
def predict(
    run: Run,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, prompts or classes.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="For maps and samples.")] = Path(
        "predictions"
    ),
    threshold: Annotated[float | None, typer.Option(min=0, max=1, help="The lowest score of a box.")] = None,
    length: Annotated[int | None, typer.Option(min=1, max=100_000, help="Tokens or frames to generate.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=100, help="Of text; 0 takes the likeliest.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="Of text and samples. By default 0.")] = None,
    settings: Changes = None,
    name: Latest = None,
    store: StorePlace = None,
    plugins: Plugins = None,
) -> None:
    """Give labels, boxes, transcripts, maps, text or samples: a line of JSON for each input."""
    from mixmatrix.cli.flags import given
    from mixmatrix.cli.predict import predict_command
    from mixmatrix.trained.loading import opened

    options = given(threshold=threshold, length=length, temperature=temperature, seed=seed)
    with opened(run, store, name, plugins or []) as saved:
        raise typer.Exit(predict_command(saved, _changes(settings), inputs, options, output.expanduser()))


@app.command()
def export(
    run: Run,
    output: Annotated[
        Path | None, option("FILE_OR_FOLDER", "By default named after the run.", "--output", "-o")
    ] = None,
    format: Annotated[
        Literal["safetensors", "mlflow", "onnx"] | None,
        typer.Option(help="By default as -o says, or else safetensors."),
    ] = None,
    settings: Changes = None,
    name: Latest = None,
    store: StorePlace = None,
    plugins: Plugins = None,
) -> None:
    """Write a trained run as safetensors, as an MLflow model, or as ONNX that is verified against PyTorch."""
    from mixmatrix.cli.export import export_command
    from mixmatrix.trained.loading import opened

    with opened(run, store, name, plugins or []) as saved:
        raise typer.Exit(export_command(saved, _changes(settings), format, output))


@app.command()
def audit(
    run: Run,
    name: Latest = None,
    store: StorePlace = None,
    prompts: Annotated[int, typer.Option(min=1, max=10_000, help="Of varied length, from held-out text.")] = 50,
    tokens: Annotated[int, typer.Option(min=2, help="Decoded after each; at most half of the context.")] = 48,
    data: OtherData = None,
    plugins: Plugins = None,
) -> None:
    """Find out whether a trained PLGA language model may decode with its prompt's operator."""
    from mixmatrix.cli.audit import audit_command
    from mixmatrix.trained.loading import opened

    with opened(run, store, name, plugins or []) as saved:
        raise typer.Exit(audit_command(saved, prompts, tokens, data))


def _changes(settings: list[str] | None) -> dict[str, Any]:
    from mixmatrix.cli.flags import settings_from

    return settings_from(settings, "model.image_size=384")
