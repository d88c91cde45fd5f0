"""A cell's measurements, a line each, which its process writes and the command reads."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

from mixmatrix.matrix.events import Measured
from mixmatrix.matrix.patience import is_disk_full


class JournalWriter:
    """Lines that find the disk full wait in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.waiting = path, ""

    def add(self, event: Measured) -> None:
        self.waiting += json.dumps([event.step, event.steps, event.metrics, int(1000 * time.time())]) + "\n"
        try:
            self.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise

    def flush(self) -> None:
        with self.path.open("a") as file:
            file.write("\n" + self.waiting)  # which ends any line that was cut
        self.waiting = ""


class JournalReader:
    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self.seen: set[int] = set()

    def news(self) -> Iterator[tuple[Measured, int]]:
        """With their times in milliseconds. A step that was taken again and gave the same values is no news."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.position)
            whole = file.read().rpartition(b"\n")[0]
            self.position += len(whole)
            for line in whole.split(b"\n"):
                with contextlib.suppress(ValueError):
                    step, steps, metrics, moment = json.loads(line)
                    if (mark := hash(repr((step, metrics)))) not in self.seen:
                        self.seen.add(mark)
                        yield Measured(step, steps, metrics), moment
