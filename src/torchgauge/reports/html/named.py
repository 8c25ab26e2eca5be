"""Charts with a row for each name. Rows are placed by number, so that equal names stay apart."""

import statistics
from itertools import accumulate
from string import digits

from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import Bars, Distributions, Intervals, Waterfall
from torchgauge.reports.html.drawing import (
    BAD,
    COLOURS,
    GOOD,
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

_ROW_HEIGHT, _LINE_HEIGHT, _MOST_DOTS, _MOST_LEVEL_BARS = 28, 16, 1500, 24
_GOLDEN = 0.6180339887


def intervals(chart: Intervals, palette: Palette) -> Figure | None:
    if not chart.values:
        return None
    names, ranges = [name for name, _ in chart.values], [each for _, each in chart.values]
    reference = [] if chart.reference is None else [chart.reference]
    axis = Axis(chart.unit, [*(end for each in ranges for end in drawable(each)), *reference], log_above=4)
    data = []
    for row, (name, each) in enumerate(chart.values):
        colour = {"good": GOOD, "bad": BAD}.get(chart.tones[row], NEUTRAL) if chart.tones else COLOURS[0]
        ends = 0 if each.too_wide else 9
        data.append({
            "x": axis.at(sorted(drawable(each))), "y": [row] * 3, "mode": "lines+markers",
            "line": {"color": colour, "width": 2},
            "marker": {
                "symbol": ["line-ns", dot(each), "line-ns"], "size": [ends, 9, ends],
                "color": colour, "opacity": 1,
                "line": {"color": colour, "width": [2, 0, 2]},
            },
            **hovering([hover(name, cell_text(each, chart.unit))] * 3),
        })  # fmt: skip
    figure = _rows(chart.title, data, axis, names, [axis.text(each.value) for each in ranges])
    figure.hint = hollow_hint(ranges)
    for x in axis.at(reference):
        line = {"color": NEUTRAL, "width": 1.5, "dash": "dot"}
        # As a trace, the line is taken into the axis's range with room around it.
        data.insert(
            0, {"x": [x, x], "y": [-1, len(names)], "mode": "lines", "line": line, "hoverinfo": "skip"}
        )
    return figure


def distributions(chart: Distributions, palette: Palette) -> Figure | None:
    if not (samples := [(name, values) for name, values in chart.samples if values]):
        return None
    names = [name for name, _ in samples]
    axis = Axis(chart.unit, [value for _, values in samples for value in values], log_above=5)
    medians = [statistics.median(values) for _, values in samples]
    data: list[Json] = []
    for row, ((name, values), colour) in enumerate(zip(samples, palette.of(names), strict=True)):
        dots = _thinned(values)
        heights = [round(row + 0.5 * ((0.5 + index * _GOLDEN) % 1 - 0.5), 2) for index in range(len(dots))]
        few = len(dots) < 40
        marker = {"color": faded(colour, 0.75 if few else 0.35), "size": 7 if few else 4}
        facts = (
            f"median {axis.text(medians[row])} of {len(values):,} samples",
            f"from {axis.text(min(values))} to {axis.text(max(values))}",
        )
        data += [
            {"x": axis.at(dots), "y": heights, "mode": "markers", "marker": marker, "hoverinfo": "skip"},
            {
                "x": axis.at([medians[row]]), "y": [row], "mode": "markers",
                **hovering([hover(name, *facts)]),
                "marker": {"symbol": "line-ns", "size": 15, "line": {"color": colour, "width": 2.5}},
            },
        ]  # fmt: skip
    figure = _rows(chart.title, data, axis, names, list(map(axis.text, medians)))
    figure.layout["hovermode"] = "y"
    thinned = any(len(values) > _MOST_DOTS for _, values in samples)
    figure.hint = (
        "Lines mark medians." + f" At most {_MOST_DOTS:,} evenly ranked samples are drawn." * thinned
    )
    return figure


def _thinned(values: list[float]) -> list[float]:
    """Evenly ranked values, which keep the shape of the distribution and both its ends."""
    if len(values) <= _MOST_DOTS:
        return values
    ranked = sorted(values)
    return [ranked[index * (len(ranked) - 1) // (_MOST_DOTS - 1)] for index in range(_MOST_DOTS)]


def waterfall(chart: Waterfall, palette: Palette) -> Figure | None:
    if not chart.steps:
        return None
    changes = [change for _, change in chart.steps]
    *starts, total = accumulate(changes, initial=0.0)
    names, sizes = [*(name for name, _ in chart.steps), "total"], [*changes, total]
    axis = Axis(chart.unit, [*starts, total])
    texts = list(map(axis.text, sizes))
    colours = [*(BAD if change > 0 else GOOD for change in changes), NEUTRAL]
    bars = {
        "type": "bar", "orientation": "h", "y": list(range(len(names))), "x": axis.at(sizes),
        "base": axis.at([*starts, 0.0]), "width": 0.64, "marker": {"color": colours},
        **hovering(map(hover, names, texts)),
    }  # fmt: skip
    figure = _rows(chart.title, [bars], axis, names, texts)
    figure.layout["xaxis"]["zeroline"] = True
    figure.layout["hovermode"] = "y"
    line = {"color": NEUTRAL, "width": 1}
    figure.layout["shapes"] = [
        {"type": "line", "x0": x, "x1": x, "y0": row - 0.32, "y1": row + 1.32, "line": line}
        for row, x in enumerate(axis.at([*starts[1:], total]))
    ]
    return figure


def bars(chart: Bars, palette: Palette) -> Figure | None:
    if not (layers := [(name, values) for name, values in chart.layers if any(values)]):
        return None
    totals = [sum(column) for column in zip(*(values for _, values in layers), strict=True)]
    axis, places = Axis(chart.unit, [0.0, *totals]), list(range(len(chart.names)))
    # Only a numbered series, such as steps, can do without a label on every bar.
    level = len(places) <= _MOST_LEVEL_BARS or len({each.rstrip(digits) for each in chart.names}) > 1
    legend = list(zip((name for name, _ in layers), palette.of(name for name, _ in layers), strict=True))
    data = []
    for (layer, values), (_, colour) in zip(layers, legend, strict=True):
        texts = [
            hover(name, f"{layer}: {axis.text(value)} of {axis.text(total)}")
            for name, value, total in zip(chart.names, values, totals, strict=True)
        ]
        sizes = axis.at(values)
        where: Json = {"orientation": "h", "x": sizes, "y": places} if level else {"x": places, "y": sizes}
        data.append({"type": "bar", **where, "marker": {"color": colour}, **hovering(texts)})
    if level:
        figure = _rows(chart.title, data, axis, chart.names, list(map(axis.text, totals)))
    else:
        ticks = places[:: len(places) // 4]
        labels = shortened([chart.names[at] for at in ticks], 20)
        names = {"tickvals": ticks, "ticktext": list(map(inert, labels)), "tickangle": 0}
        figure = Figure(chart.title, data, {"xaxis": names, "yaxis": axis.layout()})
    figure.layout |= {"barmode": "relative", "bargap": 0.3 if level else 0.1}
    figure.legend = legend
    return figure


def _rows(title: str, data: list[Json], axis: Axis, names: list[str], values: list[str]) -> Figure:
    """The frame of these charts: names down the left, and each row's value down the right."""
    rows = {
        "range": [len(names) - 0.5, -0.5], "tickvals": list(range(len(names))), "type": "linear",
        "fixedrange": True, "showgrid": False, "zeroline": False, "automargin": True,
    }  # fmt: skip
    narrow, usual, broad = _labels(names, 20, 54), _labels(names, 40, 72), _labels(names, 72, 130)
    ticks = axis.layout(fixedrange=True, tickangle=0)
    layout = {
        "xaxis": ticks,
        "yaxis": rows | usual["yaxis"],
        "annotations": [
            {"text": inert(text), "xref": "paper", "x": 1, "xanchor": "left", "xshift": 8, "y": row}
            for row, text in enumerate(values)
        ],
        "hoverdistance": _ROW_HEIGHT // 2,
        "margin": {"r": 20 + 7 * max(map(len, values))},
    }
    return Figure(title, data, layout, usual["frame"]["height"], narrow=narrow, broad=broad)


def _labels(names: list[str], width: int, length: int) -> Json:
    """The names on lines of `width` characters, and the height that leaves each row room for its lines."""
    labels = [wrapped(label, width) for label in shortened(names, length)]
    row_height = max(_ROW_HEIGHT, _LINE_HEIGHT * max(map(len, labels)) + 6)
    return {
        "yaxis": {"ticktext": ["<br>".join(map(inert, lines)) for lines in labels]},
        "frame": {"height": 40 + row_height * len(names)},
    }
