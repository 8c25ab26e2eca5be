"""What a report holds, with no knowledge of PyTorch or of any output format.

Every string is plain text, and each renderer escapes it. Numbers stay numbers and carry a unit.
The terminal and Markdown leave charts out, so a chart never holds the only copy of a conclusion.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torchgauge.records.findings import Finding

# `share` is a fraction shown as a percentage, `times` a ratio, and `delta_us` a signed time.
Unit = Literal[
    "text", "count", "number", "s", "us", "delta_us", "share", "times",
    "bytes", "flops", "per_s", "bytes_per_s", "flops_per_s",
]  # fmt: skip
Tone = Literal["good", "bad", "warn", "muted"]


@dataclass(frozen=True)
class View:
    """What the reader asked to see. It shapes a document and never changes a record."""

    limit: int | None = 15
    depth: int | None = 4
    sort: str | None = None

    def whole(self) -> "View":
        """The same order with nothing left out, for a format that can scroll and fold."""
        return View(None, None, self.sort)

    def shows(self, module: str) -> bool:
        return self.depth is None or module.count(".") < self.depth


class Range(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def too_wide(self) -> bool:
        """Whether the ends are too far apart to mean anything, as those from two or three rounds can be."""
        return self.low > 0 and self.high > 100 * self.low


class Marked(NamedTuple):
    """A word with a colour, such as a verdict."""

    text: str
    tone: Tone


class Named(NamedTuple):
    """A short name, and the full one that it stands for. HTML lets a reader open and search the full one."""

    text: str
    full: str


Cell = str | int | float | Range | Marked | Named | None


class Column(NamedTuple):
    title: str
    unit: Unit = "text"


@dataclass
class Heading:
    text: str


@dataclass
class Text:
    text: str


@dataclass
class Listing:
    """Lines of Python to copy. No format wraps or cuts them."""

    title: str
    text: str


@dataclass
class Table:
    """`limit` cuts the rows where there is no scrolling. `indents` makes the first column a tree.

    The last `totals` rows sum the others up, and stay last when a reader sorts the table.
    """

    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    limit: int | None = None
    indents: list[int] | None = None
    note: str = ""
    totals: int = 0


@dataclass
class Findings:
    """Findings, each with what it is about (a variant or a file, say) or an empty subject."""

    items: list[tuple[str, Finding]]


@dataclass
class Chart:
    title: str
    note: str = field(default="", kw_only=True)


@dataclass
class Intervals(Chart):
    """A dot and whiskers per name, against an optional reference line. `tones` has one per name."""

    unit: Unit
    values: list[tuple[str, Range]]
    reference: float | None = None
    tones: list[Tone] | None = None


@dataclass
class Distributions(Chart):
    """The raw samples of each name."""

    unit: Unit
    samples: list[tuple[str, list[float]]]


@dataclass
class Curves(Chart):
    """A line per name over shared x values. A mark spans the x values between two indices."""

    x_title: str
    x: list[str] | list[float]
    unit: Unit
    lines: list[tuple[str, list[Range | None]]]
    marks: list[tuple[int, int, str]] = field(default_factory=list)
    reference: float | None = None


@dataclass
class Waterfall(Chart):
    """Signed steps that add up to a total change."""

    unit: Unit
    steps: list[tuple[str, float]]


@dataclass
class Icicle(Chart):
    """A tree given as dotted paths. A value includes its children's."""

    unit: Unit
    values: list[tuple[str, float]]


class RooflinePoint(NamedTuple):
    """Points whose names begin with the same word share a colour."""

    name: str
    flops: float
    bytes: float
    seconds: float


@dataclass
class Roofline(Chart):
    """Achieved rate against arithmetic intensity, under the device's two limits where they are known."""

    points: list[RooflinePoint]
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None


@dataclass
class Areas(Chart):
    """Stacked quantities over shared x values, such as memory over a step."""

    x_title: str
    x_unit: Unit
    x: list[float]
    unit: Unit
    layers: list[tuple[str, list[float]]]


@dataclass
class Bars(Chart):
    """A bar per name, stacked from the layers."""

    unit: Unit
    names: list[str]
    layers: list[tuple[str, list[float]]]


Block = Heading | Text | Listing | Table | Findings | Chart


@dataclass
class Document:
    """`summary` is the conclusion in plain sentences; `context` says where and how it was measured.

    `failed` marks a conclusion that begins with a failed check.
    """

    title: str
    summary: list[str]
    blocks: list[Block]
    context: str = ""
    failed: bool = False


def shown_blocks(document: Document) -> list[Block]:
    """The blocks without the empty tables and lists of findings, which no format shows."""
    return [
        block
        for block in document.blocks
        if not (isinstance(block, Table) and not block.rows)
        and not (isinstance(block, Findings) and not block.items)
    ]


def abridged(document: Document, most_rows: int, budget: int) -> tuple[list[Block], int]:
    """What fits a small space, and how many tables and findings do not. There are no charts in it.

    A table is limited to `most_rows`, and all together hold about `budget` rows. Findings have a
    quarter of that budget to themselves, so that no number of tables can push a failure out.
    """
    kept: list[Block] = []
    left_out, rows, findings = 0, budget, budget // 4
    for block in shown_blocks(document):
        if isinstance(block, Findings):
            # Errors go first, since they must survive the cut.
            items = sorted(block.items, key=lambda item: item[1].severity != "error")[:findings]
            kept += [Findings(items)] if items else []
            left_out += len(block.items) - len(items)
            findings -= len(items)
        elif isinstance(block, Table) and rows > 0:
            limit = min(len(block.rows), block.limit or most_rows, most_rows)
            kept.append(replace(block, limit=limit))
            rows -= limit + 2
        elif isinstance(block, Table):
            left_out += 1
        elif not isinstance(block, Chart) and rows > 0:
            kept.append(block)
            rows -= 1
    return kept, left_out
