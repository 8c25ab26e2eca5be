"""Each kind of chart as a plotly figure."""

from collections.abc import Callable
from typing import Any

from torchgauge.reports import document
from torchgauge.reports.html import named, planes, tree
from torchgauge.reports.html.drawing import Figure, Palette

_DRAWERS: dict[type, Callable[[Any, Palette], Figure | None]] = {
    document.Intervals: named.intervals,
    document.Distributions: named.distributions,
    document.Waterfall: named.waterfall,
    document.Bars: named.bars,
    document.Curves: planes.curves,
    document.Roofline: planes.roofline,
    document.Areas: planes.areas,
    document.Icicle: tree.icicle,
}


def figure(chart: document.Chart, palette: Palette) -> Figure | None:
    """None if the chart has nothing to show."""
    if drawn := _DRAWERS[type(chart)](chart, palette):
        drawn.hint = f"{drawn.hint} {chart.note}".strip()
    return drawn
