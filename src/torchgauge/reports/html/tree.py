"""A tree of dotted paths as an icicle."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from string import digits

from torchgauge import units
from torchgauge.reports.cells import cell_text
from torchgauge.reports.document import Icicle
from torchgauge.reports.html.drawing import COLOURS, NEUTRAL, Figure, Palette, hover, hovering, inert

_LEVELS, _LEVEL_HEIGHT, _MOST_NODES = 8, 38, 3000
# The share of the width that a name with its value needs: on a phone, and on a desktop.
_ROOMY_NARROW, _ROOMY = 0.17, 0.05


@dataclass(eq=False)
class _Node:
    label: str
    value: float
    children: list["_Node"] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return self.label.rstrip(digits)


@dataclass
class _Box:
    """A node in its place. `kind` is what it has in common with like layers."""

    node: _Node
    path: str
    kind: str
    parent: int | None
    depth: int


def icicle(chart: Icicle, palette: Palette) -> Figure | None:
    if not (root := _tree(chart.values)):
        return None
    merged = _merge_repeats(root, root.value)
    boxes = _boxes(root)
    nodes, colours = [box.node for box in boxes], _colours(boxes)
    texts = [cell_text(node.value, chart.unit) for node in nodes]
    own = [node.value for node in nodes]
    for box in boxes:
        if box.parent is not None:
            own[box.parent] -= box.node.value

    def values_above(share: float) -> list[str]:
        """plotly hides a label that does not fit, so a thin box has only its name."""
        return [inert(text) * (n.value >= share * root.value) for n, text in zip(nodes, texts, strict=True)]

    trace = {
        "type": "icicle",
        "ids": [f"n{at}" for at in range(len(nodes))],
        "parents": ["" if box.parent is None else f"n{box.parent}" for box in boxes],
        "labels": [inert(node.label, 40) for node in nodes],
        # Given totals, plotly draws nothing if children exceed their parent by a rounding error.
        "values": [max(value, 0) / root.value for value in own],
        "branchvalues": "remainder",
        "text": values_above(_ROOMY),
        "textinfo": "label+text",
        "textposition": "middle center",
        "textfont": {"color": "#1b2230", "size": 11},
        "marker": {
            "colors": [
                _pale(NEUTRAL) if box.node.children else colours.get(box.kind, _pale(NEUTRAL))
                for box in boxes
            ]
        },
        "leaf": {"opacity": 1},
        "tiling": {"orientation": "v"},
        "pathbar": {"visible": False},
        "maxdepth": _LEVELS,
        "sort": False,
        **hovering(
            hover(box.path, f"{text}, {units.share(box.node.value / root.value)} of the whole")
            for box, text in zip(boxes, texts, strict=True)
        ),
    }
    layout = {"margin": {"l": 0, "r": 0, "t": 0, "b": 0}, "uniformtext": {"minsize": 9, "mode": "hide"}}
    height = _LEVEL_HEIGHT * min(1 + max(box.depth for box in boxes), _LEVELS)
    hint = "Repeated layers are added up. " * merged + "Click a part to zoom in, and the top one to go back."
    narrow = {"trace": {"text": values_above(_ROOMY_NARROW)}}
    return Figure(chart.title, [trace], layout, height, list(colours.items()), narrow, hint=hint, wide=True)


def _tree(values: list[tuple[str, float]]) -> _Node | None:
    """The paths under one root. A path hangs from the nearest ancestor that is listed."""
    root = _Node("all", 0.0)
    places = {"": root}
    for path, value in sorted(values, key=lambda pair: pair[0].count(".")):
        if value > 0:
            above = path.rpartition(".")[0]
            while above not in places:
                above = above.rpartition(".")[0]
            node = _Node(path[len(above) + 1 :] if above else path, value)
            places[above].children.append(node)
            places.setdefault(path, node)
    root.value = sum(node.value for node in root.children)
    return root if root.children[1:] else next(iter(root.children), None)


def _merge_repeats(node: _Node, whole: float) -> bool:
    """Add up numbered blocks with the same parts where each is too thin for a label. True if any were."""
    alike: dict[tuple[str, ...], list[_Node]] = defaultdict(list)
    for child in node.children:
        if child.children and child.stem != child.label:
            alike[child.stem, *sorted(each.stem for each in child.children)].append(child)
    before = len(node.children)
    for group in alike.values():
        if group[1:] and sum(each.value for each in group) < _ROOMY_NARROW * whole * len(group):
            node.children[node.children.index(group[0])] = _sum(group, _span(group))
            members = set(group)
            node.children = [child for child in node.children if child not in members]
    below = [_merge_repeats(child, whole) for child in node.children]
    return len(node.children) < before or any(below)


def _sum(nodes: list[_Node], label: str) -> _Node:
    parts: dict[str, list[_Node]] = defaultdict(list)
    for child in (child for node in nodes for child in node.children):
        parts[child.label].append(child)
    return _Node(label, sum(node.value for node in nodes), [_sum(each, name) for name, each in parts.items()])


def _span(group: list[_Node]) -> str:
    """`layer0–11`, or `layer0,2,4` where there are gaps."""
    numbers = sorted(int(node.label[len(node.stem) :]) for node in group)
    unbroken = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    return group[0].stem + (f"{numbers[0]}–{numbers[-1]}" if unbroken else ",".join(map(str, numbers)))


def _boxes(root: _Node) -> list[_Box]:
    """The largest nodes, parents first."""

    def values(node: _Node) -> Iterator[float]:
        yield node.value
        for child in node.children:
            yield from values(child)

    least = sorted(values(root), reverse=True)[:_MOST_NODES][-1]
    boxes = [_Box(root, root.label, root.label, None, 0)]
    for at, box in enumerate(boxes):  # the list grows, a level at a time
        above = "" if at == 0 and root.label == "all" else f"{box.path}."
        for child in box.node.children:
            if child.value >= least and len(boxes) < _MOST_NODES:
                # A bare number says nothing, so such a layer goes by what holds it.
                kind = child.label.rstrip(digits + "–,").rstrip("_") or box.kind
                boxes.append(_Box(child, above + child.label, kind, at, box.depth + 1))
    return boxes


def _colours(boxes: list[_Box]) -> dict[str, str]:
    """A colour for the largest kinds of innermost layer, so that a legend names even the thinnest box."""
    totals: dict[str, float] = defaultdict(float)
    for box in boxes:
        if not box.node.children:
            totals[box.kind] += box.node.value
    return dict(zip(sorted(totals, key=lambda kind: -totals[kind]), map(_pale, COLOURS), strict=False))


def _pale(colour: str) -> str:
    """A tint on which dark text reads, whatever the page's theme."""
    return "#" + bytes(round(part + (255 - part) * 0.52) for part in bytes.fromhex(colour[1:])).hex()
