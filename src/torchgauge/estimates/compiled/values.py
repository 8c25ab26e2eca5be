"""Compiled code as values that never change, each computed from others."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchgauge.estimates.compiled.marks import TracedGraph
from torchgauge.estimates.compiled.walks import Walk
from torchgauge.records.oplog import Call, TensorSpec, item_bytes

# An `alias` is another value in another layout, which costs nothing. A `library` value is a call that the
# compiler leaves alone, and has a `result` for each tensor that it writes.
ValueKind = Literal["input", "empty", "alias", "pointwise", "reduction", "scatter", "library", "result"]

_serials = itertools.count()


class Edge(NamedTuple):
    """A use of a value. `viewed` says that a view lies between them."""

    value: "Value"
    walk: Walk
    viewed: bool = False


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, in the layout that eager code gave it, or a library call.

    Attributes:
        name: The operator that computes it, without its namespace.
        at: The eager event that it is part of.
        count: The length of its loop. A reduction has `span` rounds inside each of those.
        cost: The instructions of one round.
        into: The value whose buffer it changes.
        home: The eager storage that it is found in, or is left in for code outside its piece.
        source: For an input of a backward piece, the saved value.
        batched: Whether it comes from a `foreach` operator.
    """

    kind: ValueKind
    name: str
    spec: TensorSpec
    edges: list[Edge]
    at: int
    piece: "GraphPiece"
    count: int = 0
    span: int = 1
    cost: int = 1
    into: "Value | None" = None
    home: int | None = None
    source: "Value | None" = None
    saved: bool = False
    batched: bool = False
    call: Call | None = None
    results: "list[Value]" = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)

    @property
    def nbytes(self) -> int:
        return self.spec.numel * item_bytes(self.spec.dtype)

    @property
    def leaves(self) -> bool:
        """Whether code after its piece needs it."""
        return self.saved or self.home is not None

    def behind_aliases(self) -> "Value":
        value = self
        while value.kind == "alias":
            value = value.edges[0].value
        return value


@dataclass(eq=False)
class GraphPiece:
    """Events of one graph that run without a pause, from `start` to `end - 1`.

    A graph is one forward and one backward piece, unless collectives or work on the host cut them up.

    Attributes:
        recomputes: Whether it is a forward piece that eager checkpointing runs again in a backward pass.
        deferred: Eager events among those of a backward piece, which wait for its end.
    """

    graph: TracedGraph
    backward: bool
    recomputes: bool
    start: int
    end: int
    deferred: list[int] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)

    def differentiates(self, other: "GraphPiece") -> bool:
        """Whether this piece can have the other's values saved for it."""
        return self.backward and not other.backward and (self.graph is other.graph or other.recomputes)


def needed(values: Iterable[Value]) -> set[Value]:
    """Those of the values that have an effect, and all that they are computed from."""
    waiting = [each for each in values if each.leaves or _has_side_effect(each)]
    found = set(waiting)
    while waiting:
        value = waiting.pop()
        for other in (*(edge.value for edge in value.edges), *value.results):
            if other not in found:
                found.add(other)
                waiting.append(other)
    return found


def users_of(values: Iterable[Value]) -> dict[Value, list[Value]]:
    users: dict[Value, list[Value]] = {each: [] for each in values}
    for value in list(users):
        for used in dict.fromkeys(edge.value for edge in value.edges):
            users[used].append(value)
    return users


def _has_side_effect(value: Value) -> bool:
    return value.kind == "library" and (not value.results or any(each.into for each in value.results))
