"""Messages and progress bars. They go to stderr, so that stdout holds only a command's result."""

import contextlib
from collections.abc import Hashable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    """Print a message. A failed write is ignored, because a log on a full disk must not end a matrix."""
    with contextlib.suppress(OSError):
        _console.print(message)


def spinner(message: str, live: bool) -> contextlib.AbstractContextManager[object]:
    """Return a context that shows the message with a spinner, if `live` is set and stderr is a terminal."""
    if live and _console.is_terminal:
        return _console.status(message)
    return contextlib.nullcontext()


class ProgressBoard:
    """A bar for each item under way and one for them all. Outside a terminal, only finished items are printed."""

    def __init__(self, title: str, total: int) -> None:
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
        self.total = total
        self.finished = 0
        self.overall_bar = self.bars.add_task(title, total=total, latest="")
        self.bar_of: dict[Hashable, TaskID] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    @property
    def is_drawn(self) -> bool:
        return self.bars.live.is_started

    def start(self, item: Hashable, title: str, draw: bool) -> None:
        """Add a bar for the item. The bars appear once an item is started with `draw`."""
        if draw:
            self.bars.start()
        self.bar_of[item] = self.bars.add_task(title, total=None, latest="")

    def advance(self, item: Hashable, step: int, steps: int, latest: str | None) -> None:
        """Move the item's bar. The text beside it stays as it is if `latest` is None."""
        self.bars.update(self.bar_of[item], completed=step, total=steps)
        if latest is not None:
            self.bars.update(self.bar_of[item], latest=latest)

    def remark(self, text: str) -> None:
        """Show the text beside the bar of all the items."""
        self.bars.update(self.overall_bar, latest=text)

    def finish(self, item: Hashable, message: str) -> None:
        """Remove the item's bar, if it has one, and print the message with the count so far."""
        if item in self.bar_of:
            self.bars.remove_task(self.bar_of.pop(item))
        self.bars.advance(self.overall_bar)
        self.finished += 1
        say(f"[{self.finished}/{self.total}] {message}")
