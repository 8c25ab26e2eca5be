"""Which values get a buffer. The rest are computed inside the loops that use them, as often as those do."""

import math
from dataclasses import dataclass, field

from torchgauge.estimates.compiled import kinds, walks
from torchgauge.estimates.compiled.values import Edge, GraphPiece, Value, users_of
from torchgauge.estimates.compiled.walks import Walk
from torchgauge.records.device import Device
from torchgauge.records.oplog import TensorSpec

Read = tuple[Value, Walk]

_MOST_SHARED_READS, _MOST_READS = 4, 8
_MOST_INSTRUCTIONS, _MOST_INSTRUCTIONS_EVER = 30, 100
_SLOW_ON_CPU = frozenset(("exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"))
_THREADS_PER_UNIT, _THREADS_PER_BLOCK = 2048, 256
_FEWEST_PER_THREAD, _MOST_PER_THREAD = 32, 512


@dataclass(eq=False)
class LoopBody:
    """All that goes into one buffer. `unsplit` has the rows and their length, for a first partial sum."""

    value: Value
    reads: dict[Read, None] = field(default_factory=dict)
    inlined: dict[Value, None] = field(default_factory=dict)
    unsplit: tuple[int, int] | None = None

    @property
    def instructions(self) -> int:
        return len(self.reads) + sum(each.cost for each in self.inlined)


def lower(piece: GraphPiece, device: Device) -> list[LoopBody]:
    """The piece's loops and library calls, in the order in which their buffers were decided on."""
    return _Lowering(device).run(piece.values)


class _Lowering:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: dict[Value, LoopBody] = {}
        self._done: list[LoopBody] = []
        self._partials: dict[object, Value] = {}

    def run(self, values: list[Value]) -> list[LoopBody]:
        users = users_of(values)
        for value in values:
            if value.kind == "library":
                for edge in value.edges:
                    self._store(edge.value)
                reads = ((edge.value.behind_aliases(), edge.walk) for edge in value.edges)
                self._done.append(LoopBody(value, dict.fromkeys(reads)))
            elif value.kind == "reduction":
                self._done += self._stages(self._body(value))
            elif value.kind == "scatter":
                self._store(value.edges[-1].value)
                self._done.append(self._body(value))
            elif value.kind == "pointwise":
                self._pending[value] = self._body(value)
                self._decide(value, users[value])
        return self._done

    def _decide(self, value: Value, users: list[Value]) -> None:
        body = self._pending[value]
        shared = len(users) + value.leaves > 1
        if value.leaves or value.name in kinds.RANDOM or body.instructions > _MOST_INSTRUCTIONS_EVER:
            self._store(value)
        elif len(body.reads) > _MOST_READS or body.instructions > _MOST_INSTRUCTIONS:
            self._store_if_it_merges(value)
        if shared and any(user.kind == "library" for user in users):
            self._store_if_it_merges(value)
        if shared:
            self._store_if_dear(value)

    def _store(self, value: Value) -> None:
        if body := self._pending.pop(value.behind_aliases(), None):
            self._done.append(body)

    def _store_if_it_merges(self, value: Value) -> None:
        body = self._pending.get(value)
        if body and sum(walk.distinct > 1 for _, walk in body.reads) > 1:
            self._store(value)

    def _store_if_dear(self, value: Value) -> None:
        """For a value that would be computed more than once."""
        if body := self._pending.get(value):
            slow = self._device.backend == "cpu" and any(each.name in _SLOW_ON_CPU for each in body.inlined)
            if slow or len(body.reads) > _MOST_SHARED_READS or body.instructions > _MOST_INSTRUCTIONS:
                self._store(value)

    def _body(self, value: Value) -> LoopBody:
        body = LoopBody(value)
        for edge in value.edges:
            source, walk = _past_aliases(edge)
            if "pool" in value.name:
                self._store_if_it_merges(source)
            if walk.repeats:
                self._store_if_dear(source)
            if inner := self._pending.get(source):
                count = source.spec.numel
                body.reads |= {(each, walks.through(walk, its, count)): None for each, its in inner.reads}
                body.inlined |= inner.inlined
            else:
                body.reads[source, walk] = None
        body.inlined[value] = None
        return body

    def _stages(self, body: LoopBody, again: bool = True) -> list[LoopBody]:
        """A long reduction with few results would leave most of a GPU idle, so it is done in parts."""
        value = body.value
        whole = [walk for _, walk in body.reads if walk.distinct == value.count * value.span]
        across = sum(all(step > 1 for _, step in walks.innermost(walk, value.span)) for walk in whole)
        inner = value.count == 1 or len(whole) > 2 * across or not whole
        parts = self._parts(value, inner)
        if parts == 1:
            return [body]
        # A mean and a variance come from one pass, and share their partial results.
        key, stages = (value.name, value.count, value.span, *body.reads), []
        if key not in self._partials:
            spec, span = TensorSpec((value.count, parts), "float32"), -(-value.span // parts)
            self._partials[key] = Value(
                "reduction", value.name, spec, [], value.at, value.piece, spec.numel, span
            )
            reads = {(each, walk._replace(irregular=walk.irregular or -1)): None for each, walk in body.reads}
            stages.append(LoopBody(self._partials[key], reads, body.inlined, (value.count, value.span)))
        value.span = parts
        levels = [(value.count, parts), (parts, 1)] if inner else [(value.count, 1), (parts, value.count)]
        rest = LoopBody(value, {(self._partials[key], walks.regular(levels)): None}, {value: None})
        return stages + (self._stages(rest, False) if again and value.name.startswith("var") else [rest])

    def _parts(self, value: Value, inner: bool) -> int:
        rows, length, units = value.count, value.span, self._device.units
        if self._device.backend != "gpu" or value.name in kinds.SCANS or value.name.startswith("arg"):
            return 1
        if (
            length <= _FEWEST_PER_THREAD
            or rows >= 64 * units
            or (inner and (rows >= 2 * units or length <= 8192))
        ):
            return 1
        threads, lanes = units * _THREADS_PER_UNIT, _THREADS_PER_BLOCK if inner else 4
        blocks = threads // _THREADS_PER_BLOCK
        blocks = math.ceil(blocks // 2 / rows if inner else blocks / math.ceil(rows / 128))
        if rows * length < _FEWEST_PER_THREAD * threads:
            each = _FEWEST_PER_THREAD
        else:
            wanted = min(math.ceil(length / (lanes * blocks)), _MOST_PER_THREAD)
            near = (size for size in range(max(wanted - 19, 1), wanted + 20) if not length % size)
            even = min(near, key=lambda size: abs(size - wanted), default=None)
            each = max(even, _FEWEST_PER_THREAD) if even else wanted
        return math.ceil(length / (lanes * each))


def _past_aliases(edge: Edge) -> Read:
    value, walk = edge[:2]
    while value.kind == "alias":
        inner = value.edges[0]
        value, walk = inner.value, walks.through(walk, inner.walk, value.spec.numel)
    return value, walk
