"""What a matrix says while it trains, and the order in which its cells start."""

import re

import pytest
from typer.testing import CliRunner

from mixmatrix.cli.main import app
from mixmatrix.matrix.progress import OVERHEAD_SECONDS, TimeLeft
from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.records import read_records

SLOW = """
import time, torch, mixmatrix

@mixmatrix.register_mixer("slow", reads_ahead=False)
class Slow(torch.nn.Linear):
    def __init__(self, dim):
        super().__init__(dim, dim)

    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)
"""


def test_the_time_left_is_corrected_by_the_cells_that_have_finished():
    left = TimeLeft({"a": 10, "b": 10, "c": 10, "d": 10, "e": 10}, slots=2)
    assert left.seconds == 25
    left.end("a", 20 - OVERHEAD_SECONDS)
    left.end("b", None)  # it failed
    left.advance("c", 0.5)
    assert left.seconds == (10 + 20 + 20) / 2
    left.end("c", None), left.end("d", None)
    assert str(left) == "about 20 s left"  # one cell cannot use both slots
    left.end("e", None)
    assert str(left) == ""


@pytest.mark.long
def test_the_quickest_task_is_compared_first_and_reports_keep_the_given_order(write):
    write("slow.py", SLOW)
    steps = "--set text.train.steps=100 --set recall.train.steps=2"
    line = f"run --preset smoke --tasks text,recall --mixers identity,slow --plugin slow.py --jobs 1 {steps}"
    done = CliRunner().invoke(app, line, catch_exceptions=False)
    ended = re.findall(r"\[\d/4\] (\w+/\w+)", done.stderr)
    assert ended == ["recall/slow", "recall/identity", "text/slow", "text/identity"]
    assert re.search(r"about \d+ s left, judging by", done.stderr)

    store = Store(None)
    records = read_records(store, store.experiment(None).experiment_id)
    assert [run.name for run in records] == ["text/identity/0", "text/slow/0", "recall/identity/0", "recall/slow/0"]
    best, other = sorted(records[2:], key=lambda run: -run.score)
    line = f"recall, accuracy ↑ (seed 0, sample data): {best.label} {best.score:.4f}, {other.label} {other.score:.4f}"
    assert done.stderr.index(line) < done.stderr.index("[3/4]")
