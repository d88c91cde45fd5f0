"""Progress, on stderr: live bars in a terminal, and plain lines in a log."""

import contextlib
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from mixmatrix.matrix.events import Measured

if TYPE_CHECKING:
    from mixmatrix.matrix.cells import Cell
    from mixmatrix.matrix.records import Record

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a log on a full disk must not end the matrix
        _console.print(message)


def spinner(message: str, live: bool) -> contextlib.AbstractContextManager[object]:
    return _console.status(message) if live and _console.is_terminal else contextlib.nullcontext()


class Board:
    def __init__(self, cells: int) -> None:
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[latest]}", markup=False),
            console=_console,
            transient=True,
            disable=not _console.is_terminal,
        )
        self.cells, self.ended = cells, 0
        self.overall = self.bars.add_task("cells", total=cells, latest="")
        self.running: dict[Cell, TaskID] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def start(self, cell: "Cell", live_bars: bool) -> None:
        if live_bars:
            self.bars.start()
        self.running[cell] = self.bars.add_task(cell.title, total=None, latest="")

    def advance(self, cell: "Cell", event: Measured) -> None:
        self.bars.update(self.running[cell], completed=event.step, total=event.steps)
        if (loss := event.metrics.get("train/loss")) is not None:
            self.bars.update(self.running[cell], latest=f"loss {loss:.3f}")
        score = event.metrics.get(key := f"val/{cell.setup.metric}")
        if score is not None and event.step < event.steps and not self.bars.live.is_started:
            say(f"  {cell.title}: step {event.step} of {event.steps}, {key} {score:.4f}")

    def end(self, cell: "Cell", record: "Record", remark: str) -> None:
        if cell in self.running:
            self.bars.remove_task(self.running.pop(cell))
        self.bars.advance(self.overall)
        self.ended += 1
        result = f"{record.status}: {record.reason}"
        if record.status == "finished":
            took = remark or f"in {record.metrics['cost/seconds']:.0f} s"
            result = f"{cell.setup.metric} {record.score:.4f} {took}"
        say(f"[{self.ended}/{self.cells}] {cell.title}: {result}")
