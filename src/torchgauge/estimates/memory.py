"""Replaying a step's allocations: the bytes held at each operator, and the pages that a CPU must fault in."""

import bisect
from collections.abc import Sequence

import numpy

from torchgauge.estimates import cpu, gpu
from torchgauge.operators.work import AttentionShape, Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import ROLES, OpLog

# CUDA's caching allocator rounds every request up to this.
_GPU_BLOCK = 512
# In a long-running program, glibc maps larger requests afresh, and gives back a free top of twice this.
_LARGEST_HEAP_CHUNK, _SMALLEST_MAPPED_CHUNK = 32 * 2**20, 128 * 2**10
# Small long-lived blocks, which the log lacks, pin the heap's top. Real steps fault about this share of the
# pages that a heap without them would.
_UNPINNED = 0.24


def capacity_bytes(device: Device) -> int:
    """What tensors can have: 5% goes to ECC and the driver, and up to 512 MiB to contexts and libraries."""
    return int(0.95 * device.memory_bytes - min(2**29, 0.05 * device.memory_bytes))


def _workspaces(work: Work, device: Device) -> list[int]:
    if device.backend == "gpu":
        return [work.staged_bytes, *gpu.workspace_bytes(work, device)]
    return [work.staged_bytes, *cpu.workspace_bytes(work, device.units)]


def _falls_back(work: Work, device: Device) -> bool:
    return device.backend == "gpu" and gpu.attention_kernel(work, device) == "math"


def held_bytes(log: OpLog, works: Sequence[Work], device: Device) -> numpy.ndarray:
    """A row per role and a column per event, with one more for the end of the step."""
    block = _GPU_BLOCK if device.backend == "gpu" else 1
    # Floats, since `--fit` may try sizes whose sum is past any integer type.
    changes = numpy.zeros((len(ROLES), len(log.events) + 2))
    for allocation in log.allocations:
        row, size = changes[ROLES.index(allocation.role)], -(-allocation.nbytes // block) * block
        row[max(allocation.born, 0)] += size
        row[max(allocation.died, allocation.born)] -= size
    scratch = [sum(_workspaces(work, device)) for work in works]
    trains = any(event.phase == "backward" for event in log.events)
    for at, event in enumerate(log.events):
        changes[ROLES.index("temporaries"), at : at + 2] += scratch[event.call], -scratch[event.call]
        work = works[event.call]
        if trains and isinstance(shape := work.geometry, AttentionShape) and _falls_back(work, device):
            # The log has a fused kernel, where this GPU would keep the scores for backward.
            kept = gpu.unfused_attention_bytes(shape)
            changes[ROLES.index("activations"), at + 1] += -kept if shape.backward else kept
    return changes.cumsum(1)[:, :-1]


class _Heap:
    """glibc's heap, as far as page faults go: best fit, and a top that is given back when enough is free."""

    def __init__(self) -> None:
        self._holes: list[tuple[int, int]] = []  # start and end, in order
        self._top = self._resident = 0

    def take(self, size: int) -> tuple[int, int]:
        """The address of a new chunk, and how many of its bytes are not resident."""
        if fitting := [
            (end - start, at) for at, (start, end) in enumerate(self._holes) if end - start > size
        ]:
            at = min(fitting)[1]
            start, end = self._holes[at]
            self._holes[at] = start + size, end
            return start, 0
        self._top += size
        fresh, self._resident = max(0, self._top - self._resident), max(self._top, self._resident)
        return self._top - size, fresh

    def give(self, start: int, size: int) -> None:
        end, at = start + size, bisect.bisect(self._holes, (start, start))
        if at < len(self._holes) and self._holes[at][0] == end:
            end = self._holes.pop(at)[1]
        if at and self._holes[at - 1][1] == start:
            at -= 1
            start = self._holes.pop(at)[0]
        if end < self._top:
            self._holes.insert(at, (start, end))
            return
        self._top = start
        if self._resident - self._top >= 2 * _LARGEST_HEAP_CHUNK:
            self._resident = self._top


def fresh_bytes(log: OpLog, works: Sequence[Work], device: Device) -> list[float]:
    """Per event, the bytes that it writes to pages which the process does not have yet."""
    count = len(log.events)
    spans = [(each.nbytes, each.born, each.died) for each in log.allocations if 0 <= each.born < count]
    spans += [
        (size, at, at + 1)
        for at, event in enumerate(log.events)
        for size in _workspaces(works[event.call], device)
    ]
    fresh = [0.0] * count
    moves = []
    for number, (size, born, died) in enumerate(spans):
        if size >= _LARGEST_HEAP_CHUNK:
            fresh[born] += size
        elif size >= _SMALLEST_MAPPED_CHUNK and born < died:
            moves += [(born, True, number, size), (died, False, number, size)]
    heap, places = _Heap(), {}
    # The step finds the heap as the step before it left it.
    for share in (0.0, _UNPINNED):
        for at, takes, number, size in sorted(moves):
            if takes:
                places[number], new = heap.take(size)
                fresh[at] += new * share
            else:
                heap.give(places.pop(number), size)
    return fresh
