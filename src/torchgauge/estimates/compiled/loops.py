"""The values that one simple operator computes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from torchgauge.estimates.compiled import kinds, walks
from torchgauge.estimates.compiled.values import Edge, GraphPiece, Value, ValueKind
from torchgauge.records.oplog import Call, TensorSpec

_SHORTEST_REDUCTION = 8  # Shorter ones are unrolled into pointwise code.
_WINDOW_COST = 40
_TABLES = ("embedding", "gather", "index", "_unsafe_index", "_unsafe_masked_index")


class ViewedValue(NamedTuple):
    """A value as an operator sees it: through a view, perhaps."""

    value: Value
    spec: TensorSpec
    offset: int = 0

    @classmethod
    def of(cls, value: Value) -> "ViewedValue":
        return cls(value, value.spec)

    def edge(self, walk: walks.Walk) -> Edge:
        return Edge(self.value, walk, self.spec != self.value.spec)

    def anyhow(self, count: int | None = None, *identity: object) -> Edge:
        """A use of `count` of its elements, or all, in no regular order."""
        whole = walks.distinct(self.spec)
        count = whole if count is None else min(count, whole)
        return self.edge(walks.irregular(count, self.spec.shape, self.spec.steps, self.offset, *identity))


@dataclass
class Maker:
    """Adds the values of the eager event `at` to a piece. `known` holds those that need not be made twice."""

    piece: GraphPiece
    at: int
    known: dict[object, Value] | None = None

    def value(self, kind: ValueKind, name: str, spec: TensorSpec, edges: list[Edge]) -> Value:
        value = Value(kind, name, spec, edges, self.at, self.piece, spec.numel)
        self.piece.values.append(value)
        return value

    def pointwise(
        self, name: str, spec: TensorSpec, operands: Sequence[ViewedValue], scalars: tuple[object, ...] = ()
    ) -> Value:
        edges = [each.edge(walks.broadcast(spec, each.spec, each.offset)) for each in operands]
        if name in ("clone", "_to_copy") and edges and _is_whole(edges[0], spec):
            return self.value("alias", name, spec, edges)
        key = name, spec.numel, spec.dtype, scalars, tuple(edge[:2] for edge in edges)
        if self.known is not None and name not in kinds.RANDOM:
            twin = self.known.get(key)
            if twin and (twin.piece is self.piece or self.piece.differentiates(twin.piece)):
                return twin
        value = self.value("pointwise", name, spec, edges)
        value.cost += sum(type(each) in (int, float) and each != 1 for each in scalars)
        if self.known is not None:
            self.known[key] = value
        return value

    def alias(self, spec: TensorSpec, operand: ViewedValue) -> Value:
        """The operand's elements, as if they lay as `spec` says."""
        if operand.spec.shape != spec.shape:
            return self.value("alias", "view", spec, [operand.edge(walks.in_order(spec.numel))])
        return self.value("alias", "view", spec, [operand.edge(walks.broadcast(spec, *operand[1:]))])

    def gather(self, name: str, spec: TensorSpec, operands: Sequence[ViewedValue]) -> Value:
        if name == "cat" and len(set(operands)) == 1:  # which is only a repetition
            return self.value("pointwise", "clone", spec, [operands[0].anyhow()])
        edges = [each.anyhow(spec.numel, place) for place, each in enumerate(operands)]
        if name in _TABLES and len(operands) > 1:
            # Indices pick a table's rows, so no more of it is read than they name, however often they do.
            edges[0] = operands[0].anyhow(spec.numel, *(each.value.serial for each in operands[1:]))
        elif name.endswith("_scatter"):
            edges[0] = operands[0].edge(walks.broadcast(spec, *operands[0][1:]))
        value = self.value("pointwise", name, spec, edges)
        value.cost = 1 + 5 * len(operands) * (name not in _TABLES)
        return value

    def window(self, name: str, specs: Sequence[TensorSpec], operands: Sequence[ViewedValue]) -> list[Value]:
        if "pool" in name and name.endswith("backward"):
            operands = [operands[0], *operands[2:]]  # The pooled image only gives a shape.
        values: list[Value] = []
        for spec in specs:
            # A maximum's place is kept as an offset in its window.
            spec = replace(spec, dtype="int8") if spec.dtype == "int64" and values else spec
            values.append(self.value("pointwise", name, spec, [each.anyhow() for each in operands]))
            values[-1].cost = _WINDOW_COST
        return values

    def reduction(self, name: str, spec: TensorSpec, operand: ViewedValue, dims: object) -> Value:
        shape, steps = operand.spec.shape, operand.spec.steps
        chosen = (dims,) if type(dims) is int else dims if isinstance(dims, tuple) and dims else None
        reduced = {dim % len(shape) for dim in chosen} if chosen and shape else set(range(len(shape)))
        order = walks.memory_order(spec) if len(spec.shape) == len(shape) else range(len(shape))
        outer = [(shape[dim], steps[dim]) for dim in order if dim not in reduced]
        inner = [(shape[dim], steps[dim]) for dim in walks.memory_order(operand.spec) if dim in reduced]
        span = math.prod(length for length, _ in inner)
        if span < _SHORTEST_REDUCTION and name not in kinds.SCANS:
            places = itertools.product(*([at * step for at in range(length)] for length, step in inner))
            edges = [operand.edge(walks.regular(outer, operand.offset + sum(each))) for each in places]
            value = self.value("pointwise", name, spec, edges)
            value.cost = span
            return value
        value = self.value(
            "reduction", name, spec, [operand.edge(walks.regular(outer + inner, operand.offset))]
        )
        value.count, value.span = math.prod(length for length, _ in outer), span
        return value

    def scatter(self, name: str, into: Value, count: int, edges: list[Edge], adds: bool) -> Value:
        """Change `count` elements of a value that nothing else needs as it was."""
        old = Edge(into, walks.irregular(min(count, into.spec.numel) * adds, into.serial))
        value = self.value("scatter", name, into.spec, [*edges, old])
        value.count, value.into = count, into
        return value

    def own_copy(self, value: Value) -> Value:
        """The value in a buffer of its own, to be changed in place."""
        if value.kind in ("input", "empty", "scatter", "result"):
            return value
        return self.copy(value)

    def copy(self, value: Value) -> Value:
        return self.value("pointwise", "copy", value.spec, [Edge(value, walks.in_order(value.spec.numel))])

    def library(self, call: Call, operands: Sequence[ViewedValue]) -> Value:
        value = self.value("library", kinds.bare_name(call.name), TensorSpec((0,), "uint8"), [])
        value.call, value.edges = call, [each.anyhow() for each in operands]
        for spec in call.outputs or ():
            self.result(value, spec)
        return value

    def result(self, library: Value, spec: TensorSpec) -> Value:
        library.results.append(self.value("result", library.name, spec, [Edge(library, walks.Walk(()))]))
        return library.results[-1]


def scattered(call: Call) -> tuple[int, bool]:
    """How many elements an indexed write changes, and whether it adds to them."""
    name, target = kinds.bare_name(call.name), call.args[0]
    if name.startswith("scatter"):
        return call.inputs[1].numel, name != "scatter" or call.overload.endswith("reduce")
    masked = name.endswith("accumulate")
    indices = call.args[1 + masked]
    used = math.prod(size for size, index in zip(target.shape, indices, strict=False) if index is not None)
    picked = max((index.numel for index in indices if index is not None), default=1)
    if any(index is not None and index.dtype == "bool" for index in indices):
        return target.numel, False
    return max(target.numel // max(used, 1) * picked, call.inputs[-1].numel), masked or bool(call.arg(3))


def _is_whole(edge: Edge, spec: TensorSpec) -> bool:
    same = (edge.value.spec.dtype, edge.value.spec.numel) == (spec.dtype, spec.numel)
    return same and edge.walk == walks.in_order(spec.numel)
