"""Charts with a quantity on each axis."""

import math
from collections import defaultdict

from torchgauge import units
from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import Areas, Curves, Range, Roofline, RooflinePoint
from torchgauge.reports.html.drawing import (
    NEUTRAL,
    Axis,
    Figure,
    Json,
    Palette,
    dot,
    drawable,
    faded,
    hollow_hint,
    hover,
    hovering,
    inert,
)
from torchgauge.reports.html.labels import shortened, wrapped

_MOST_TICKS, _MOST_GROUPS = 10, 7


def curves(chart: Curves, palette: Palette) -> Figure | None:
    ends = [end for _, line in chart.lines for each in line if each for end in drawable(each)]
    if not ends:
        return None
    named = isinstance(chart.x[0], str)
    labels = [each if isinstance(each, str) else f"{each:,.12g}" for each in chart.x]
    places = [each if isinstance(each, int | float) else float(at) for at, each in enumerate(chart.x)]
    reference = [] if chart.reference is None else [chart.reference]
    across, up = Axis("number", places, log_above=7), Axis(chart.unit, ends + reference, log_above=8)
    names = [name for name, _ in chart.lines]
    legend = list(zip(names, palette.of(names), strict=True))
    level = {"mode": "lines", "line": {"color": NEUTRAL, "width": 1.5, "dash": "dot"}, "hoverinfo": "skip"}
    data: list[Json] = [{"x": [places[0], places[-1]], "y": [y, y], **level} for y in up.at(reference)]
    for (name, line), (_, colour) in zip(chart.lines, legend, strict=True):
        texts = [
            hover(name, f"{chart.x_title}={label}", cell_text(each, chart.unit))
            for label, each in zip(labels, line, strict=True)
        ]
        # Nothing lies between two names, so their line only guides the eye.
        stroke = {"color": colour, "width": 1 if named else 2, "dash": "dot" if named else "solid"}
        data.append({"x": places, **_heights(line, up, colour), "line": stroke, **hovering(texts)})
    bottom = across.layout(chart.x_title)
    if len(places) <= _MOST_TICKS or named:
        bottom |= {"tickvals": places, "ticktext": list(map(inert, shortened(labels, 24)))}
    side = up.layout(rangemode="normal" if reference else "tozero")
    layout: Json = {"xaxis": bottom, "yaxis": side, "shapes": [], "annotations": []}
    for number, (first, last, text) in enumerate(chart.marks):
        left, right = places[first], places[last]
        layout["shapes"].append({
            "type": "rect", "x0": left, "x1": right, "yref": "paper", "y0": 0, "y1": 1, "layer": "below",
            "fillcolor": faded(NEUTRAL, 0.14), "line": {"width": 0},
        })  # fmt: skip
        layout["annotations"].append({
            "text": "<br>".join(map(inert, wrapped(shortened([text], 40)[0], 42))),
            "x": (across.place(left) + across.place(right)) / 2,
            "yref": "paper", "y": 1, "yanchor": "top", "yshift": -4 - 16 * (number % 4),
        })  # fmt: skip
    hint = hollow_hint(each for _, line in chart.lines for each in line)
    return Figure(chart.title, data, layout, legend=legend, hint=hint)


def _heights(line: list[Range | None], axis: Axis, colour: str) -> Json:
    """A missing point stays as a gap: a line across it would show a value that nobody measured."""
    points = [None if each is None else Range(*axis.at(drawable(each))) for each in line]
    whiskers = {
        "array": [each and each.high - each.value for each in points],
        "arrayminus": [each and each.value - each.low for each in points],
        "color": colour, "thickness": 1.2, "width": 3,
    }  # fmt: skip
    values = [each and each.value for each in points]
    marker = {"size": 7, "symbol": [dot(each) if each else "circle" for each in line]}
    return {"y": values, "error_y": whiskers, "mode": "lines+markers", "marker": marker}


def roofline(chart: Roofline, palette: Palette) -> Figure | None:
    points = [each for each in chart.points if min(each.flops, each.bytes, each.seconds) > 0]
    if not points:
        return None
    peak, bandwidth = (max(limit or 0, 0) for limit in (chart.peak_flops_per_s, chart.peak_bytes_per_s))
    ridge = [peak / bandwidth] if peak and bandwidth else []
    intensities = [each.flops / each.bytes for each in points] + ridge
    left, right = min(intensities) / 2.5, max(intensities) * 2.5
    corners = [left, *ridge, right] if peak or bandwidth else []
    roof = [min(peak or math.inf, x * bandwidth or math.inf) for x in corners]
    rates = [each.flops / each.seconds for each in points] + roof
    across = Axis("number", [left, right], log_above=1)
    up = Axis("flops_per_s", [min(rates) / 2, max(rates) * 2.5], log_above=1)

    groups = _groups(points)
    legend = list(zip(groups, palette.of(groups), strict=True))
    longest = max(each.seconds for each in points)
    line = {"color": NEUTRAL, "width": 2}
    data: list[Json] = [{"x": corners, "y": roof, "mode": "lines", "line": line, "hoverinfo": "skip"}]
    for name, colour in legend:
        group = groups[name]
        sizes = [round(6 + 20 * math.sqrt(each.seconds / longest), 1) for each in group]
        data.append({
            "x": across.at(each.flops / each.bytes for each in group),
            "y": up.at(each.flops / each.seconds for each in group),
            "mode": "markers", **hovering(map(_describe, group)),
            "marker": {"color": faded(colour, 0.6), "size": sizes, "opacity": 1, "line": {"color": colour}},
        })  # fmt: skip
    limits = [up.text(peak)] * bool(peak) + [cell_text(bandwidth, "bytes_per_s")] * bool(bandwidth)
    layout = {
        "xaxis": across.layout("FLOPs per byte", range=[across.place(left), across.place(right)]),
        "yaxis": up.layout(range=[up.place(up.low), up.place(up.high)]),
    }
    hint = "Larger dots take more time." + (f" Limits: {' and '.join(limits)}." if limits else "")
    if bandwidth and any(each.bytes / each.seconds > 1.1 * bandwidth for each in points):
        hint += " Operands in a cache can beat the sloping limit."
    return Figure(chart.title, data, layout, legend=legend, hint=hint)


def _groups(points: list[RooflinePoint]) -> dict[str, list[RooflinePoint]]:
    """The points by the first word of their names, for the words with the most time."""
    times: dict[str, float] = defaultdict(float)
    for each in points:
        times[each.name.partition(" ")[0]] += each.seconds
    longest = sorted(times, key=lambda word: -times[word])[:_MOST_GROUPS]
    groups: dict[str, list[RooflinePoint]] = {word: [] for word in longest}
    for each in points:
        word = each.name.partition(" ")[0]
        groups.setdefault(word if word in groups else "all others", []).append(each)
    return groups


def _describe(point: RooflinePoint) -> str:
    rate = cell_text(point.flops / point.seconds, "flops_per_s")
    traffic = cell_text(point.bytes / point.seconds, "bytes_per_s")
    intensity = f"{units.number(point.flops / point.bytes)} FLOPs per byte"
    return hover(point.name, f"{units.seconds(point.seconds)} at {rate} and {traffic}", intensity)


def areas(chart: Areas, palette: Palette) -> Figure | None:
    if not (layers := [(name, values) for name, values in chart.layers if any(values)]):
        return None
    columns = list(zip(*(values for _, values in layers), strict=True))
    totals, names = list(map(sum, columns)), [name for name, _ in layers]
    across, up = Axis(chart.x_unit, chart.x), Axis(chart.unit, totals)
    legend = list(zip(names, palette.of(names), strict=True))
    x = across.at(chart.x)
    # The layers are stacked here, since plotly's own stacking merges moments that are equal.
    data: list[Json] = [
        {
            "x": x, "y": up.at(sum(column[: count + 1]) for column in columns), "mode": "lines",
            "line": {"color": colour, "width": 1, "shape": "hv"}, "hoverinfo": "skip",
            "fill": "tonexty" if count else "tozeroy", "fillcolor": faded(colour, 0.55),
        }
        for count, (_, colour) in enumerate(legend)
    ]  # fmt: skip
    data[-1] |= hovering(
        hover(
            f"{up.text(sum(column))} at {across.text(moment)}",
            *(f"{name}: {up.text(value)}" for name, value in zip(names, column, strict=True) if value),
        )
        for moment, column in zip(chart.x, columns, strict=True)
    )
    layout = {
        "xaxis": across.layout(chart.x_title, tickangle=0),
        "yaxis": up.layout(rangemode="tozero"),
        "hovermode": "x",
    }
    hint = f"Highest: {up.text(up.high)} at {across.text(chart.x[totals.index(max(totals))])}."
    return Figure(chart.title, data, layout, legend=legend if len(legend) > 1 else [], hint=hint)
