"""`mixmatrix report`."""

import io
import json
import sys
from pathlib import Path
from typing import IO

from mixmatrix.cli.output import console
from mixmatrix.errors import UsageError
from mixmatrix.matrix.records import Record
from mixmatrix.matrix.store import Store
from mixmatrix.report.table import print_table
from mixmatrix.report.views import current_records


def report_command(location: str | None, name: str | None, format: str, output: Path | None) -> None:
    store = Store(location)
    experiment = store.experiment(name)
    records = current_records(store, experiment)
    if not records:
        raise UsageError(f"the matrix {experiment.name!r} has no current runs; run it again")
    if output is None:
        _write(experiment.name, records, format, sys.stdout)
        return
    _write(experiment.name, records, format, text := io.StringIO())
    try:
        output.write_text(text.getvalue(), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}") from error


def _write(name: str, records: list[Record], format: str, file: IO[str]) -> None:
    if format == "json":
        print(json.dumps({"name": name, "cells": [record.as_dict() for record in records]}, indent=2), file=file)
    else:
        print_table(name, records, console(file))
