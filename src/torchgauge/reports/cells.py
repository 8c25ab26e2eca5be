"""A document's values as text, shared by the renderers."""

import re
from collections.abc import Callable

from torchgauge import units
from torchgauge.reports.document import Cell, Marked, Range, Unit

# Control codes, lone surrogates, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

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
    if isinstance(cell, Marked):
        return printable(cell.text)
    if isinstance(cell, str):
        return printable(cell)
    show = _FORMATS[unit]
    if isinstance(cell, Range):
        low, high = (show(end).removesuffix("×") for end in (cell.low, cell.high))
        return f"{show(cell.value)} ({low}–{high})"
    return show(cell)
