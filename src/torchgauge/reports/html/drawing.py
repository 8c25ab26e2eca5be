"""What all figures share: inert text, colours, and axes in the reader's units."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchgauge.reports.cells import cell_text, clip, printable
from torchgauge.reports.document import Range, Unit

Json = dict[str, Any]

# Middle tones, which read on both the light and the dark page.
COLOURS = ("#4a86e8", "#ee8a2f", "#27a9a0", "#a672dd", "#e2629b", "#8fae2f", "#d4b02a", "#a67c5b", "#55bde6")
GOOD, BAD, NEUTRAL = "#2aa876", "#e0605a", "#8792a5"

# plotly reads tags, entities, `%{templates}` and `$formulas$` in text, and decodes entities last of all.
_ACTIVE = re.compile(r"[&<>%$]")
_TIMES = ((1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns"))
_MICROSECONDS = tuple((size * 1e6, name) for size, name in _TIMES)
_METRIC = ((1e15, " P"), (1e12, " T"), (1e9, " G"), (1e6, " M"), (1e3, " k"), (1.0, " "))
_SCALES: dict[Unit, Sequence[tuple[float, str]]] = {
    "s": _TIMES,
    "us": _MICROSECONDS,
    "delta_us": _MICROSECONDS,
    "share": ((0.01, "%"),),
    "times": ((1.0, "×"),),
    "bytes": ((2.0**40, " TiB"), (2.0**30, " GiB"), (2.0**20, " MiB"), (2.0**10, " KiB"), (1.0, " B")),
    "flops": [(size, f"{prefix}FLOP") for size, prefix in _METRIC],
    "per_s": [(size, f"{prefix}/s") for size, prefix in _METRIC],
    "bytes_per_s": [(size, f"{prefix}B/s") for size, prefix in _METRIC],
    "flops_per_s": [(size, f"{prefix}FLOP/s") for size, prefix in _METRIC],
}


@dataclass
class Figure:
    """A plotly figure and its frame. `narrow` and `broad` hold changes for those widths.

    A change is to the `xaxis`, the `yaxis`, the first `trace` or the `frame`, which has the height.
    """

    title: str
    data: list[Json]
    layout: Json
    height: int = 300
    legend: list[tuple[str, str]] = field(default_factory=list)
    narrow: Json = field(default_factory=dict)
    broad: Json = field(default_factory=dict)
    hint: str = ""
    wide: bool = False

    @property
    def plot(self) -> Json:
        return {"data": self.data, "layout": self.layout, "narrow": self.narrow, "broad": self.broad}


class Palette:
    """A name keeps its colour through a page, unless another in the same chart has that colour."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def of(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        chosen: dict[int, str] = {}
        for at, name in enumerate(names):
            if name in self._given and self._given[name] not in chosen.values():
                chosen[at] = self._given[name]
        for at, name in enumerate(names):
            if at not in chosen:
                chosen[at] = min(COLOURS, key=[*chosen.values()].count)
                self._given.setdefault(name, chosen[at])
        return [chosen[at] for at in range(len(names))]


def inert(text: str, length: int = 200) -> str:
    """Text that plotly shows as it is."""
    return _ACTIVE.sub(lambda match: f"&#{ord(match.group())};", clip(printable(text), length))


def hover(name: str, *facts: str) -> str:
    lines = textwrap.wrap(clip(printable(name), 400), 60, break_on_hyphens=False)
    return "<br>".join([*(f"<b>{inert(line)}</b>" for line in lines), *map(inert, facts)])


def hovering(texts: Iterable[str]) -> Json:
    return {"hoverinfo": "text", "hovertext": list(texts)}


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def drawable(interval: Range) -> Range:
    """An interval that says nothing gets no whiskers, which would squeeze the rest of the chart."""
    return Range(*[interval.value] * 3) if interval.too_wide else interval


def dot(interval: Range) -> str:
    return "circle-open" if interval.too_wide else "circle"


def hollow_hint(intervals: Iterable[Range | None]) -> str:
    return "A hollow dot had too few rounds for an interval." * any(e and e.too_wide for e in intervals)


class Axis:
    """An axis for `values`. It is logarithmic if they are positive and span more than `log_above` times."""

    def __init__(self, unit: Unit, values: Iterable[float], log_above: float = math.inf) -> None:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        self.unit, self.low, self.high = unit, min(finite), max(finite)
        self.log = self.low > 0 and self.high / self.low > log_above
        self._size, self._suffix = (1.0, "") if self.log else _scale(unit, max(self.high, -self.low))

    def at(self, values: Iterable[float]) -> list[float]:
        """Values in the axis's own unit, to the digits that a screen can show."""
        return [float(f"{value / self._size:.6g}") for value in values]

    def place(self, value: float) -> float:
        """Where an annotation or the end of a range goes; plotly wants those as logarithms."""
        return math.log10(value) if self.log else value / self._size

    def text(self, value: float) -> str:
        return cell_text(value, self.unit)

    def layout(self, title: str = "", **more: Any) -> Json:
        layout: Json = (
            {"title": {"text": inert(title, 60)}, "zeroline": False} if title else {"zeroline": False}
        )
        if not self.log:
            return (
                layout
                | {"type": "linear", "ticksuffix": self._suffix, "tickformat": ",~r", "nticks": 7}
                | more
            )
        first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        decades = math.log10(self.high) - math.log10(self.low)
        steps = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
        powers = range(first, min(last, 307) + 1, 1 + int(decades) // 8)
        ticks = [step * 10.0**power for power in powers for step in steps]
        return layout | {"type": "log", "tickvals": ticks, "ticktext": list(map(self._tick, ticks))} | more

    def _tick(self, value: float) -> str:
        size, suffix = _scale(self.unit, value)
        return f"{value / size:,.6g}{suffix}"


def _scale(unit: Unit, value: float) -> tuple[float, str]:
    scales = _SCALES.get(unit, ((1.0, ""),))
    return next((scale for scale in scales if value >= 0.9995 * scale[0]), scales[-1])
