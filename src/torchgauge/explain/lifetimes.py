"""When each block of memory lived, and from that what fills the peak and what every step leaves behind."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchgauge.explain.roles import real_operators
from torchgauge.operators.classes import Class
from torchgauge.records.rows import PeakTensor
from torchgauge.traces.events import HOST, Ints
from torchgauge.traces.lines import Lines, call_times
from torchgauge.traces.model import Trace
from torchgauge.traces.modules import attribute, backward_nodes
from torchgauge.traces.nesting import follow, nest

EVER = 1 << 62
SETTLING_STEPS = 2
"""A tensor that lives no longer than this is on its way out, as a batch that was fetched ahead is."""
KEPT = "kept"
"""The role of a tensor that outlives its step for good."""
_OF_THE_MODEL = ("parameters", "gradients", "optimizer_state")
_MOST_TENSORS = 2000


@dataclass(eq=False, slots=True)
class MemoryBlock:
    """One allocation, with what is known of its tensor."""

    device: str
    address: int
    bytes: int
    born_ns: int = -EVER
    died_ns: int = EVER
    shape: list[int] | None = None
    dtype: str | None = None
    role: str | None = None
    module: str | None = None
    line: str | None = None
    made_by: str | None = None
    shown_bytes: int = 0
    """How much of it the tensor covers that gave the shape."""

    def show(self, shape: list[int], dtype: str, nbytes: int, wins_ties: bool = False) -> None:
        """A slice tells less than the whole, and an expanded tensor has no storage of its size."""
        if self.shown_bytes + (not wins_ties) <= nbytes <= self.bytes:
            self.shape, self.dtype, self.shown_bytes = shape, dtype, nbytes

    def tensor(self) -> PeakTensor:
        return PeakTensor(self.bytes, self.shape, self.dtype, self.role, self.module, self.line, self.made_by)


class AllocatorEvent(NamedTuple):
    """A block that was allocated, or freed if `bytes` is negative. `total` is the allocator's after it."""

    time_ns: int
    device: str
    address: int
    bytes: int
    total: int


class Sighting(NamedTuple):
    """A tensor that an operator was given."""

    time_ns: int
    device: str
    address: int
    shape: list[int]
    dtype: str
    bytes: int
    is_gradient: bool


def follow_blocks(
    before: list[MemoryBlock],
    events: list[AllocatorEvent],
    sightings: list[Sighting],
    after: list[MemoryBlock],
) -> list[MemoryBlock]:
    """All blocks, given those that were found alive `before` the events and `after` them."""
    blocks, living = list(before), {(each.device, each.address): each for each in before}
    both: list[AllocatorEvent | Sighting] = [*events, *sightings]
    for event in sorted(both, key=lambda each: each.time_ns):
        block = living.get(key := (event.device, event.address))
        if isinstance(event, Sighting):
            if block and block.died_ns >= event.time_ns:
                block.show(event.shape, event.dtype, event.bytes)
                block.role = block.role or ("gradients" if event.is_gradient else None)
            continue
        if block:
            living.pop(key).died_ns = min(block.died_ns, event.time_ns)
        if event.bytes > 0:
            blocks.append(living.setdefault(key, MemoryBlock(*key, event.bytes, event.time_ns)))
    for found in after:
        if (block := living.get((found.device, found.address))) and found.shape is not None and found.dtype:
            block.show(found.shape, found.dtype, found.shown_bytes, wins_ties=True)
            block.role, block.module = found.role or block.role, found.module or block.module
    return blocks


def describe(blocks: list[MemoryBlock], trace: Trace, lines: Lines) -> None:
    """Give each block that was born in the trace its line, its module and its role."""
    events, born = trace.events, [each for each in blocks if each.born_ns > -EVER]
    born_ns, died_ns = (np.array([getattr(b, at) for b in born], np.int64) for at in ("born_ns", "died_ns"))
    times, running = nest(events, events.of_kind(*HOST), by_thread=False).segments()
    row = follow(running, np.searchsorted(times, born_ns, "right") - 1)
    nodes = backward_nodes(events)
    backward = follow(trace.enclosing(nodes), row) >= 0
    born_at = born_ns.copy()
    born_at[backward] = call_times(trace, row[backward])
    op_class = follow(trace.op_class, row)

    # An activation is what a backward pass finds waiting; with none, it is what outlives its operator.
    starts = np.sort(events.start_ns[nodes])
    if len(starts):
        kept = np.searchsorted(starts, died_ns) > np.searchsorted(starts, born_ns)
    else:
        kept = died_ns > follow(events.end_ns, row)
    role = np.select(
        [op_class == Class.INPUT, backward | (op_class == Class.OPTIMIZER) | ~kept],
        ["inputs", "temporaries"],
        "activations",
    )
    modules = attribute(trace)
    module = follow(modules.module, row) if modules else np.full(len(row), -1)
    maker = follow(
        events.name, follow(trace.enclosing(real_operators(trace) & (trace.own_class != Class.VIEW)), row)
    )
    columns = role.tolist(), module.tolist(), lines.at(born_at).tolist(), maker.tolist()
    for block, its_role, its_module, line, name in zip(born, *columns, strict=True):
        block.made_by = events.names[name] if name >= 0 else None
        block.role, block.line = block.role or its_role, lines.names[line] if line >= 0 else None
        block.module = block.module or (modules.paths[its_module] if modules and its_module >= 0 else None)


def at_peak(
    blocks: list[MemoryBlock], events: list[AllocatorEvent], since_ns: int, has_totals: bool
) -> tuple[int, list[PeakTensor]]:
    """One device's peak and its largest tensors. One stands for all else that is allocated."""
    moments = np.array([since_ns, *(e.time_ns for e in events if e.bytes > 0 and e.time_ns >= since_ns)])
    levels = levels_at(blocks, moments)
    if has_totals:
        levels[1:] = [e.total for e in events if e.bytes > 0 and e.time_ns >= since_ns]
    peak, time_ns = int(levels.max()), int(moments[levels.argmax()])
    tensors = [each.tensor() for each in blocks if each.born_ns <= time_ns < each.died_ns]
    tensors = sorted(tensors, key=lambda each: -each.bytes)[:_MOST_TENSORS]
    if (rest := peak - sum(each.bytes for each in tensors)) > 0:
        tensors.append(PeakTensor(rest, made_by="workspaces and other tensors"))
    return peak, sorted(tensors, key=lambda each: -each.bytes)


def mark_kept(blocks: list[MemoryBlock], example: PeakTensor) -> None:
    """Give all that steps have left behind like this one its description, also those that are older."""
    for each in blocks:
        alike = each.line == example.line if each.born_ns > -EVER else each.shape == example.shape
        if alike and each.died_ns == EVER and each.bytes == example.bytes and each.role not in _OF_THE_MODEL:
            each.shape, each.dtype, each.role = example.shape, example.dtype, KEPT
            each.line, each.module, each.made_by = example.line, example.module, example.made_by


def levels_at(blocks: list[MemoryBlock], time_ns: Ints) -> Ints:
    """The bytes alive at each of these times."""
    changes = np.array(
        [(b.born_ns, b.bytes) for b in blocks] + [(b.died_ns, -b.bytes) for b in blocks], np.int64
    )
    changes = changes.reshape(-1, 2)
    changes = changes[np.argsort(changes[:, 0], kind="stable")]
    return np.append(0, np.cumsum(changes[:, 1]))[np.searchsorted(changes[:, 0], time_ns, "right")]


def left_behind(
    blocks: list[MemoryBlock], edges_ns: list[int], with_shapes: range
) -> tuple[int, MemoryBlock | None]:
    """The bytes that each step between these edges leaves on one device, and a block of the largest kind.

    Batches differ in size, so the level between steps says little. What counts is the blocks that outlive
    their step, less the old ones that go. Only a tensor that is copied as it grows is judged by the level.
    Recording shapes holds on to what `torch.vmap` wraps, so the steps `with_shapes` prove nothing alone.
    """
    steps = len(edges_ns) - 1 - SETTLING_STEPS
    by_step: dict[int, list[MemoryBlock]] = defaultdict(list)
    for each in blocks:
        if each.died_ns == EVER and edges_ns[0] <= each.born_ns:
            by_step[int(np.searchsorted(edges_ns, each.born_ns, "right")) - 1].append(each)
    kept = [each for step in range(steps) for each in by_step.get(step, ())]
    lost = (
        b.bytes for b in blocks if b.born_ns < edges_ns[0] and edges_ns[SETTLING_STEPS] < b.died_ns < EVER
    )
    # What only one step leaves is a cache that was filled late.
    leaving = {step for step in by_step if step < steps}
    if leaving and leaving <= set(with_shapes):
        return 0, None
    if len(leaving) > 1:
        grown = max(sum(each.bytes for each in kept) - sum(lost), 0)
        by_line = Counter[str | None]()
        for each in kept:
            by_line[each.line] += each.bytes
        return grown // steps, max(
            kept, key=lambda each: (by_line[each.line], each.bytes, bool(each.made_by))
        )
    rises = [b - a for a, b in pairwise(levels_at(blocks, np.array(edges_ns[1:])).tolist())]
    if 2 * min(rises) > max(rises) > 0:
        return sum(rises) // len(rises), max(by_step[len(edges_ns) - 2], key=lambda b: b.bytes, default=None)
    return 0, None
