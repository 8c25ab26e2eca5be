"""A table's cells as the templates need them: text to show, and the raw number to sort by."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torchgauge.reports.cells import cell_text, interval_text, key_columns
from torchgauge.reports.document import Cell, Marked, Named, Range, Table, Unit


class ShownCell(NamedTuple):
    """`bar` is the length, in percent, of the bar that is drawn behind the number.

    `full` is the name that `text` is short for, if it is short for one.
    """

    text: str
    interval: str = ""
    value: float | None = None
    tone: str = ""
    bar: int = 0
    full: str = ""


class ShownRow(NamedTuple):
    cells: list[ShownCell]
    indent: int


def shown_rows(table: Table, limit: int | None = None) -> Iterator[ShownRow]:
    units = [column.unit for column in table.columns]
    for number, row in enumerate(table.rows[:limit]):
        cells = [_shown(cell, unit) for cell, unit in zip(row, units, strict=True)]
        yield ShownRow(cells, table.indents[number] if table.indents else 0)


def row_name_columns(table: Table, rows: list[ShownRow]) -> int:
    """How many columns name a row, and so must stay in sight. In a tree, its place does the rest."""
    return 1 if table.indents else key_columns(table, [[c.full or c.text for c in row.cells] for row in rows])


def _shown(cell: Cell, unit: Unit) -> ShownCell:
    if isinstance(cell, Range):
        return ShownCell(cell_text(cell.value, unit), interval_text(cell, unit), cell.value)
    if isinstance(cell, Marked):
        return ShownCell(cell.text, tone=cell.tone)
    if isinstance(cell, Named):
        return ShownCell(cell.text, full=cell.full if cell.full != cell.text else "")
    if cell is None or isinstance(cell, str) or not math.isfinite(cell):
        return ShownCell(cell_text(cell, unit))
    bar = round(100 * min(max(cell, 0), 1)) if unit == "share" else 0
    return ShownCell(cell_text(cell, unit), value=cell, bar=bar)
