"""The pages that a step on a CPU must fault in, from a replay of its allocations on glibc's heap."""

import bisect
from collections.abc import Sequence

from torchgauge.estimates.workspaces import workspaces
from torchgauge.operators.work import Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import OpLog

# In a long-running program, glibc maps larger requests afresh, and gives back a free top of twice this.
_LARGEST_HEAP_CHUNK, _SMALLEST_MAPPED_CHUNK = 32 * 2**20, 128 * 2**10
# Small long-lived blocks, which the log lacks, pin the heap's top. Real steps fault about this share of the
# pages that a heap without them would.
_UNPINNED = 0.24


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
    allocations = [*log.allocations, *workspaces(log, works, device)]
    spans = [(each.nbytes, each.born, each.died) for each in allocations if 0 <= each.born < count]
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
