"""Which earlier runs of an experiment still stand once a new matrix runs in it.

Runs that differ in data, settings or a mixer's code must never meet in one table. So the older ones stop being
current. They stay in the store, and become current again when their matrix is run again.
"""

from collections.abc import Sequence

from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.records import Record

ENDED = ("finished", "diverged")  # a divergence is a result: trying again until it went away would keep only the luck


def finished_runs(cells: Sequence[Cell], earlier: Sequence[Record]) -> dict[Cell, Record]:
    finished = {(record.column, record.label, record.identity): record for record in earlier if record.status in ENDED}
    return {cell: finished[key] for cell in cells if (key := (*cell.pair, cell.identity)) in finished}


def standing_runs(cells: Sequence[Cell], earlier: Sequence[Record]) -> set[str]:
    """The ids of the earlier runs that can be compared with these cells, one for each column, label, seed and fold."""
    setups = {record.column: record.setup for record in earlier if record.current}
    setups |= {cell.setup.column: cell.setup.identity for cell in cells}
    contenders = {record.label: record.contender for record in earlier if record.current}
    contenders |= {cell.contender.label: cell.contender.identity for cell in cells}

    standing = {}
    for record in sorted(earlier, key=lambda record: record.status in ENDED):  # the latest that ended wins
        place = (record.column, record.label, record.seed, record.fold)
        comparable = (setups.get(record.column), contenders.get(record.label)) == (record.setup, record.contender)
        if comparable:
            standing[place] = record.run_id
    for cell in cells:
        standing.pop((cell.setup.column, cell.contender.label, cell.seed, cell.setup.fold), None)
    return {*standing.values(), *(record.run_id for record in finished_runs(cells, earlier).values())}


def why_superseded(cells: Sequence[Cell], superseded: Sequence[Record]) -> list[str]:
    """A line for each task or mixer whose finished runs no longer stand."""
    setups = {cell.setup.column: cell.setup.identity for cell in cells}
    reasons = (
        f"the data, settings or budget of {record.column} changed"
        if setups.get(record.column, record.setup) != record.setup
        else f"the code or options of {record.label} changed"
        for record in superseded
        if record.status == "finished"
    )
    return list(dict.fromkeys(reasons))
