"""The comparison in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from mixmatrix.report.comparison import Comparison
from mixmatrix.report.findings import findings
from mixmatrix.report.notes import notes
from mixmatrix.report.wording import Sheet, further_sheets, scores_sheet


def print_table(comparison: Comparison, console: Console) -> None:
    for sentence in findings(comparison).values():
        console.print(sentence, soft_wrap=True)
    console.print()
    scores = _table(scores_sheet(comparison))
    for column in scores.columns[1:]:
        column.justify = "right"
    for column in scores.columns[2::2]:
        column.style = column.header_style = "dim"
    console.print(scores, *map(_table, further_sheets(comparison, with_costs=False)))
    for line in notes(comparison):
        console.print(line, soft_wrap=True)


def _table(sheet: Sheet) -> Table:
    table = Table(title=sheet.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in sheet.headings:
        table.add_column(heading, overflow="fold")
    for row in sheet.rows:
        table.add_row(*row)
    return table
