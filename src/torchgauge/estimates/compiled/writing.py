"""The events of compiled code: a region, and then its kernels."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from torchgauge.estimates.compiled import kinds, walks
from torchgauge.estimates.compiled.fusion import FusedKernel
from torchgauge.estimates.compiled.ordering import KernelOrder
from torchgauge.estimates.compiled.products import PRODUCTS
from torchgauge.estimates.compiled.values import GraphPiece, Value
from torchgauge.estimates.compiled.walks import Walk
from torchgauge.records.oplog import Call, Event, OpLog, TensorSpec, item_bytes

Issued = Literal["eager", "compiled", "graph"]
_SECTOR_BYTES = 32  # A GPU reads no less than this at a time.


@dataclass(eq=False)
class PlannedBuffer:
    """Memory that compiled code uses. It has a `storage` if eager code knows it, or else gets one at the end.

    Attributes:
        at: The eager event that it was made for.
        heir: The buffer that it is kept for after its last use.
    """

    spec: TensorSpec
    at: int
    storage: int | None = None
    saved: bool = False
    heir: "PlannedBuffer | None" = None


class Draft(NamedTuple):
    """An event whose buffers have no storages yet."""

    like: Event
    call: Call
    inputs: list[PlannedBuffer]
    outputs: list[PlannedBuffer]
    changed: tuple[PlannedBuffer, ...] = ()


class KernelWriter:
    """Writes the pieces of one log in turn."""

    def __init__(self, log: OpLog, gpu: bool) -> None:
        self._log, self._gpu = log, gpu
        self._buffers: dict[Value, PlannedBuffer] = {}

    def like(self, piece: GraphPiece, at: int, issued: Issued) -> Event:
        """The eager event that one of the piece stands for. A value may have moved to the other pass."""
        event = self._log.events[at]
        phase = event.phase if piece.start <= at < piece.end else self._log.events[piece.start].phase
        return replace(event, phase=phase, issued=issued, entered=0, nodes=0, grad_enabled=False)

    def region(self, piece: GraphPiece, issued: Issued) -> Draft:
        inputs = [value for value in piece.values if value.kind == "input"]
        call = Call("inductor::region", tuple(value.spec for value in inputs), ())
        like = replace(
            self.like(piece, piece.start, issued), entered=int(not piece.backward), nodes=int(piece.backward)
        )
        return Draft(like, call, list(map(self.buffer, inputs)), [])

    def seeds(self, piece: GraphPiece, issued: Issued) -> list[Draft]:
        """One launch draws a seed for each random value in the graph."""
        count = sum(value.name in kinds.RANDOM for value in piece.values)
        seeds = PlannedBuffer(TensorSpec((count,), "int64"), piece.start)
        call = Call("aten::random_", (seeds.spec,), (seeds.spec,))
        return [Draft(self.like(piece, piece.start, issued), call, [seeds], [seeds])] * bool(count)

    def kernels(self, piece: GraphPiece, schedule: KernelOrder, issued: Issued, donated: bool) -> list[Draft]:
        """`donated` says that no later piece needs the saved values, whose buffers can then be reused."""
        drafts, left = [], schedule.readers.copy()
        for kernel in schedule.order:
            left.subtract(kernel.inputs())
            stored = schedule.stored[kernel]
            like = self.like(piece, max(body.value.at for body in kernel.bodies), issued)
            if kernel.library:
                value = kernel.bodies[0].value
                assert value.call
                inputs = [self.buffer(edge.value.behind_aliases()) for edge in value.edges]
                written, count = list(map(self.buffer, stored)), len(value.call.outputs or ())
                drafts.append(Draft(like, value.call, inputs, written[:count], tuple(written[count:])))
            elif stored:
                self._reuse_in_place(
                    kernel, stored, [each for each in kernel.inputs() if not left[each]], donated
                )
                drafts.append(self._generated(kernel, stored, like))
        self._keep_for_reuse(schedule)
        return drafts

    def _keep_for_reuse(self, schedule: KernelOrder) -> None:
        """A dead buffer waits for the next one of its size, unless that raises the peak that was planned."""
        levels = schedule.levels(schedule.order)
        limit, last_uses = max(levels, default=0), dict[PlannedBuffer, int]()
        for place, kernel in enumerate(schedule.order):
            last_uses |= {self.buffer(each): place for each in (*kernel.inputs(), *schedule.stored[kernel])}
        waiting: defaultdict[tuple[int, str], list[PlannedBuffer]] = defaultdict(list)
        seen: set[PlannedBuffer] = set()
        for place, kernel in enumerate(schedule.order):
            # Of the library's calls, only products write to a buffer that they are given.
            given = not kernel.library or f"aten::{kernel.bodies[0].value.name}" in PRODUCTS
            for value in schedule.stored[kernel]:
                spares = waiting[value.spec.numel, value.spec.dtype]
                if given and spares and self.buffer(value) not in seen and not value.into:
                    between = slice(last_uses[spares[-1]] + 1, place)
                    if all(level + value.nbytes <= limit for level in levels[between]):
                        levels[between] = [level + value.nbytes for level in levels[between]]
                        spares.pop().heir = self.buffer(value)
            for buffer in dict.fromkeys(map(self.buffer, (*kernel.inputs(), *schedule.stored[kernel]))):
                seen.add(buffer)
                if last_uses[buffer] == place and buffer.storage is None and not buffer.saved:
                    waiting[buffer.spec.numel, buffer.spec.dtype].append(buffer)

    def buffer(self, value: Value) -> PlannedBuffer:
        chain = [value]
        while chain[-1] not in self._buffers and (earlier := chain[-1].source or chain[-1].into):
            chain.append(earlier)
        buffer = self._buffers.get(chain[-1]) or PlannedBuffer(chain[-1].spec, chain[-1].at)
        for each in chain:
            self._buffers[each], buffer.saved = buffer, buffer.saved or each.saved
            if buffer.storage is None:
                buffer.storage = each.home
        return buffer

    def _reuse_in_place(
        self, kernel: FusedKernel, stored: list[Value], dead: list[Value], donated: bool
    ) -> None:
        """A loop may write over a buffer that it reads in step, and that nothing needs afterwards."""
        spare = [
            value
            for value in dead
            if not value.leaves
            and (donated or not value.source)
            and self.buffer(value).storage is None
            and all(walk == walks.in_order(value.spec.numel) for each, walk in kernel.reads if each is value)
        ]
        # It goes by each loop's own reads, and those of earlier loops that could have been in place too.
        reads: dict[Value, set[Value]] = {}
        for body in sorted(kernel.bodies, key=lambda body: body.value.serial):
            alike = {each for each, _ in body.reads if each.nbytes == body.value.nbytes}
            reads[body.value] = alike.union(*(reads.get(each, ()) for each in alike))
        for value in stored:
            existed = value.home is not None and self._log.storages[value.home].born < value.piece.start
            if value.into or existed:
                continue
            for other in spare:
                if (
                    other in reads[value]
                    and other.spec.dtype == value.spec.dtype
                    and not (other.source and value.leaves)
                ):
                    spare.remove(other)
                    buffer = self._buffers[value] = self.buffer(other)
                    if not other.source:
                        buffer.spec, buffer.at = value.spec, value.at
                    break

    def _generated(self, kernel: FusedKernel, stored: list[Value], like: Event) -> Draft:
        by_value: defaultdict[Value, set[Walk]] = defaultdict(set)
        for value, walk in kernel.reads:
            if walk.distinct and value.kind != "empty":
                by_value[value].add(walk)
        read = [self._traffic(value, found, kernel.span) for value, found in by_value.items()]
        written = tuple(
            _part(value, min(value.count, value.spec.numel) if value.into else value.spec.numel)
            for value in stored
        )
        calls, events = self._log.calls, self._log.events
        origins = {each.at for body in kernel.bodies for each in body.inlined}
        names = sorted({kinds.bare_name(calls[events[at].call].name) for at in origins})
        name, sizes = (
            ("reduction", (kernel.count, kernel.span)) if kernel.span > 1 else ("pointwise", (kernel.count,))
        )
        call = Call(f"inductor::{name}", (*read, *sizes), written, "_".join(names))
        return Draft(like, call, list(map(self.buffer, by_value)), list(map(self.buffer, stored)))

    def _traffic(self, value: Value, found: set[Walk], span: int) -> TensorSpec:
        """What a kernel reads of one buffer."""
        count = min(sum(walk.distinct for walk in found), value.spec.numel)
        if self._gpu and len(found) == 1 and not (walk := next(iter(found))).irregular:
            # A block that reduces one row made of short runs, as a group of channels last is, wastes the rest
            # of each sector.
            levels = [level for level in walks.innermost(walk, span) if level[1]]
            runs = [length * item_bytes(value.spec.dtype) for length, step in levels if step == 1]
            if len(levels) > 1 and runs:
                count *= max(1, _SECTOR_BYTES // runs[0])
        return _part(value, count)


def _part(value: Value, count: int) -> TensorSpec:
    """So many of a value's elements. All of them keep their shape, for reports."""
    return TensorSpec(value.spec.shape if count == value.spec.numel else (count,), value.spec.dtype)
