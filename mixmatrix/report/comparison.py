"""The one table that every report renders."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixmatrix.matrix.records import Record
from mixmatrix.registry.builtin import BASELINE, CONTROL
from mixmatrix.report.grid import Place, arrange
from mixmatrix.report.standings import Scale, Standing, scales_of, standings_of
from mixmatrix.report.verdicts import judge


@dataclass(frozen=True)
class Comparison:
    title: str
    baseline: str
    control: str
    rows: list[str]  # in the order of their first runs, after the baseline and the control
    columns: dict[str, Record]  # with a run of each, for what all of its runs share
    places: dict[tuple[str, str], Place]
    comparisons: int  # that the verdicts are corrected for
    scales: dict[str, Scale]
    blunt: list[str]  # columns where the baseline does not beat the control
    standings: list[Standing]
    records: list[Record]  # in the order given, without a second copy of any cell

    def down(self, column: str) -> list[Place]:
        return [self.places[row, column] for row in self.rows if (row, column) in self.places]


def compare(title: str, records: Sequence[Record], baseline: str | None = None) -> Comparison:
    places, baseline = arrange(records), baseline or BASELINE
    controls = [place.row for place in places.values() if place.example.description == CONTROL]
    control = controls[0] if controls else CONTROL
    rows = sorted(dict.fromkeys(row for row, _ in places), key=lambda row: (row != baseline, row != control))
    columns = {column: place.example for (_, column), place in places.items()}

    comparisons = judge(places, baseline, control)
    scales, blunt = scales_of(places, list(columns), baseline, control)
    for (_, column), place in places.items():
        if column in scales and place.score:
            place.scaled = scales[column](place.score.mean)
    standings = standings_of(places, rows, scales, baseline)
    used = {id(run) for place in places.values() for run in place.runs}
    kept = [record for record in records if id(record) in used]
    return Comparison(title, baseline, control, rows, columns, places, comparisons, scales, blunt, standings, kept)
