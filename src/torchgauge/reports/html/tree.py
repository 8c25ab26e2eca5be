"""A tree of dotted paths as an icicle."""

from dataclasses import dataclass

from torchgauge import units
from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import Icicle
from torchgauge.reports.html.drawing import COLOURS, NEUTRAL, Figure, Palette, hover, hovering, inert

_LEVELS, _LEVEL_HEIGHT, _MOST_NODES = 6, 42, 3000


@dataclass
class _Node:
    path: str
    label: str
    value: float
    parent: int | None
    depth: int = 0
    in_children: float = 0.0


def icicle(chart: Icicle, palette: Palette) -> Figure | None:
    if not (nodes := _nodes(chart.values)):
        return None
    # Like layers share a colour, and layers that differ only by a number are alike.
    kinds = [node.label.rstrip("0123456789") for node in nodes]
    colours = {kind: COLOURS[at % len(COLOURS)] for at, kind in enumerate(dict.fromkeys(kinds[1:]))}
    texts = [cell_text(node.value, chart.unit) for node in nodes]
    trace = {
        "type": "icicle",
        "ids": [f"n{at}" for at in range(len(nodes))],
        "parents": ["" if node.parent is None else f"n{node.parent}" for node in nodes],
        "labels": [inert(node.label, 40) for node in nodes],
        # Given totals, plotly draws nothing if children exceed their parent by a rounding error.
        "values": [max(node.value - node.in_children, 0) / nodes[0].value for node in nodes],
        "branchvalues": "remainder",
        "text": list(map(inert, texts)),
        "textinfo": "label+text",
        "textposition": "middle center",
        "textfont": {"color": "#1b2230", "size": 11},
        "marker": {"colors": [_pale(NEUTRAL), *(_pale(colours[kind]) for kind in kinds[1:])]},
        "leaf": {"opacity": 1},
        "tiling": {"orientation": "v"},
        "pathbar": {"visible": False},
        "maxdepth": _LEVELS,
        "sort": False,
        **hovering(
            hover(node.path, f"{text}, {units.share(node.value / nodes[0].value)} of the whole")
            for node, text in zip(nodes, texts, strict=True)
        ),
    }
    layout = {"margin": {"l": 0, "r": 0, "t": 0, "b": 0}, "uniformtext": {"minsize": 10, "mode": "hide"}}
    height = _LEVEL_HEIGHT * min(1 + max(node.depth for node in nodes), _LEVELS)
    hint = "Click a part to zoom in, and the top one to go back."
    return Figure(chart.title, [trace], layout, height, hint=hint, wide=True)


def _nodes(values: list[tuple[str, float]]) -> list[_Node]:
    """The tree under one root, parents first. A path hangs from the nearest ancestor that is listed."""
    values = [(path, value) for path, value in values if value > 0]
    kept = sorted(sorted(range(len(values)), key=lambda at: -values[at][1])[:_MOST_NODES])
    nodes, places = [_Node("all", "all", 0.0, None)], {"": 0}
    for path, value in sorted((values[at] for at in kept), key=lambda pair: pair[0].count(".")):
        above = path.rpartition(".")[0]
        while above not in places:
            above = above.rpartition(".")[0]
        parent = nodes[places[above]]
        parent.in_children += value
        label = path[len(above) + 1 :] if above else path
        nodes.append(_Node(path, label, value, places[above], parent.depth + 1))
        places.setdefault(path, len(nodes) - 1)
    nodes[0].value = nodes[0].in_children
    if sum(node.parent == 0 for node in nodes) > 1:
        return nodes
    for node in nodes[1:]:
        node.parent, node.depth = (node.parent - 1 if node.parent else None), node.depth - 1
    return nodes[1:]


def _pale(colour: str) -> str:
    """A tint on which dark text reads, whatever the page's theme."""
    return "#" + bytes(round(part + (255 - part) * 0.52) for part in bytes.fromhex(colour[1:])).hex()
