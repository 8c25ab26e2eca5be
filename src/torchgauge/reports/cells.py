"""A document's values as text, shared by the renderers."""

import re
from collections.abc import Callable

from torchgauge import units
from torchgauge.records.findings import Finding
from torchgauge.reports.document import Cell, Marked, Named, Range, Table, Unit

# Control codes, lone surrogates, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_MOST_KEYS = 4

_FORMATS: dict[Unit, Callable[[float], str]] = {
    "text": str,
    "count": lambda value: f"{value:,.0f}" if float(value).is_integer() else units.number(value),
    "number": lambda value: f"{value:,}" if isinstance(value, int) else units.number(value),
    "s": units.seconds,
    "us": units.microseconds,
    "delta_us": lambda value: ("+" if value > 0 else "") + units.microseconds(value),
    "share": units.share,
    "times": lambda value: (f"{value:.3f}" if 0.9 <= value < 1.1 else units.number(value)) + "×",
    "bytes": units.size,
    "flops": lambda value: units.metric(value, "FLOP"),
    "per_s": lambda value: units.metric(value, "/s"),
    "bytes_per_s": lambda value: units.metric(value, "B/s"),
    "flops_per_s": lambda value: units.metric(value, "FLOP/s"),
}


def printable(text: str) -> str:
    """The text on one line, with control codes spelled out so that they cannot act on a terminal."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def cell_text(cell: Cell, unit: Unit) -> str:
    if cell is None:
        return ""
    if isinstance(cell, Marked | Named):
        return printable(cell.text)
    if isinstance(cell, str):
        return printable(cell)
    if isinstance(cell, Range):
        return f"{_FORMATS[unit](cell.value)} {interval_text(cell, unit)}"
    return _FORMATS[unit](cell)


def interval_text(cell: Range, unit: Unit) -> str:
    if cell.too_wide:
        # Of a ratio, the end that is nearer to 1 may still decide a verdict.
        if unit == "times" and (cell.low > 1 or cell.high < 1):
            side, end = ("above", cell.low) if cell.low > 1 else ("below", cell.high)
            return f"({side} {_FORMATS[unit](end)}; too few rounds)"
        return "(too few rounds)"
    low, high = (_FORMATS[unit](end).removesuffix("×") for end in (cell.low, cell.high))
    if (words := low.partition(" ")[2]) and words == high.partition(" ")[2]:
        low = low.partition(" ")[0]
    # A dash before a minus sign would read as part of the number.
    return f"({low} to {high})" if cell.low < 0 else f"({low}–{high})"


def clip(text: str, length: int) -> str:
    """At most `length` characters. The middle goes, since alike names tend to differ at their ends."""
    if len(text) <= length:
        return text
    tail = (length - 1) * 2 // 5
    return f"{text[: length - 1 - tail]}…{text[len(text) - tail :]}"


def key_columns(table: Table, texts: list[list[str]]) -> int:
    """How many of the leading columns of text it takes to tell apart the rows, given as `texts`."""
    count = 1
    for column in table.columns[1:_MOST_KEYS]:
        if column.unit != "text" or len({tuple(row[:count]) for row in texts}) == len(texts):
            break
        count += 1
    return count


def traceback_lines(finding: Finding) -> list[str]:
    return [printable(line) for line in str(finding.evidence.get("traceback") or "").splitlines()]
