"""A record's rows as CSV that a spreadsheet cannot mistake for formulas."""

import csv
import io

from torchgauge.records.base import Label, Row, column_names
from torchgauge.reports.cells import printable


def render(rows: list[Row]) -> str:
    names = column_names(rows)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    if names:
        writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
    return out.getvalue()


def _inert(value: Label) -> Label:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
