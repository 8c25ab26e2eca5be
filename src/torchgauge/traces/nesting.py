"""Nest intervals, and give each instant to the running interval that started last."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchgauge.traces.events import NONE, Events, Ints, Mask

BLOCK = 1 << 15
"""Events to work on at once, so that temporary arrays stay small whatever the size of the trace."""
_VECTOR_ROUNDS = 100


@dataclass(eq=False)
class Forest:
    """Events in depth-first order. Every array is indexed by position in that order."""

    rows: Ints
    """The row of the event table at each position."""
    parent: Ints
    """The position of the innermost event that contains this one, or `NONE`."""
    stop: Ints
    """The position after this event's last descendant."""
    start_ns: Ints
    end_ns: Ints
    """Cut short where a later event overlaps this one without nesting."""

    def self_ns(self) -> Ints:
        """The time in which each event was the innermost one running."""
        own = self.end_ns - self.start_ns
        children = np.bincount(self.parent + 1, own, len(own) + 1)[1:]
        return own - children.astype(np.int64)

    def subtree_sums(self, values: Ints) -> Ints:
        """Add to each value those of all its descendants."""
        running = np.concatenate(([0], np.cumsum(values)))
        return running[self.stop] - running[:-1]

    def lane(self, chosen: Mask) -> "Forest":
        """The part of the forest that is on one thread, given a mask of that thread's rows."""
        inside = chosen[self.rows]
        if inside.all():
            return self
        low = int(inside.argmax())
        high = low + int(np.count_nonzero(inside))
        parent = np.maximum(self.parent[low:high] - low, NONE)
        part = slice(low, high)
        return Forest(self.rows[part], parent, self.stop[part] - low, self.start_ns[part], self.end_ns[part])

    def segments(self) -> tuple[Ints, Ints]:
        """For a single lane: all time, cut wherever the innermost event changes.

        Segment `i` runs from `times[i]` to `times[i + 1]` and belongs to the row `owner[i]`, or `NONE`.
        """
        size, limits = len(self.rows), np.iinfo(np.int64)
        times, owner = np.empty(2 * size + 2, np.int64), np.empty(2 * size + 1, np.int32)
        times[0], times[-1], owner[0] = limits.min, limits.max, NONE
        closed = np.bincount(self.stop, minlength=size + 1)
        np.cumsum(closed, out=closed)
        for low in range(0, size, BLOCK):
            part = slice(low, min(low + BLOCK, size))
            position = np.arange(part.start, part.stop)
            opens = 1 + position + closed[part]
            closes = opens + 2 * (self.stop[part] - position) - 1
            times[opens], times[closes] = self.start_ns[part], self.end_ns[part]
            owner[opens], owner[closes] = self.rows[part], follow(self.rows, self.parent[part])
        return times, owner


def nest(events: Events, chosen: Mask, *, by_thread: bool = True) -> Forest:
    """Nest the chosen events on each thread, or all in one lane.

    With equal starts the shorter event is the inner one; with equal ends too, the later in the file.
    """
    rows: Ints = np.flatnonzero(chosen & events.timed).astype(np.int32)
    edges = [0, len(rows)]
    if by_thread and len(rows) and (lane := events.thread[rows]).min() != lane.max():
        small = lane.astype(np.int16) if len(events.threads) < 1 << 15 else lane  # radix sort
        order = np.argsort(small, kind="stable")
        rows = rows.take(order)
        edges = [0, *(np.flatnonzero(np.diff(lane.take(order))) + 1).tolist(), len(rows)]
    start, end = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    forest = Forest(rows, np.empty_like(rows), np.empty_like(rows), start, end)
    for low, high in pairwise(edges):
        _sort(events, rows[low:high], start[low:high], end[low:high])
        for first, stop in pairwise(_block_edges(start[low:high], end[low:high])):
            _link(forest, low + first, low + stop)
    return forest


def follow(column: Ints, rows: Ints) -> Ints:
    """Look up `column[rows]`, where `NONE` leads to `NONE`."""
    if not len(column):
        return np.full(len(rows), NONE, column.dtype)
    found = column.take(rows)
    found[rows < 0] = NONE
    return found


def nearest(parent: Ints, marked: Mask) -> Ints:
    """For each node: itself if it is marked, else its nearest marked ancestor, else `NONE`."""
    if not marked.any():
        return np.full(len(parent), NONE, parent.dtype)
    # One more node stands for "none": index -1 finds it, and it points to itself.
    found = np.append(np.where(marked, np.arange(len(parent)), parent), NONE)
    settled = np.append(marked, True)
    moving = np.flatnonzero(~settled.take(found))
    while len(moving):
        further = found.take(found.take(moving))
        found[moving] = further
        moving = moving[~settled.take(further)]
    return found[:-1].astype(parent.dtype)


def _sort(events: Events, rows: Ints, start: Ints, end: Ints) -> None:
    """Put one lane's rows in depth-first order, and fill in their times."""
    start[:] = events.start_ns[rows]
    if (start[1:] < start[:-1]).any():
        rows[:] = rows.take(np.argsort(start, kind="stable"))
        start[:] = events.start_ns[rows]
    same = start[1:] == start[:-1]
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows[tied] = rows[tied][np.lexsort((-events.duration_ns[rows[tied]], start[tied]))]
    np.add(start, events.duration_ns[rows], out=end)


def _block_edges(start: Ints, end: Ints) -> list[int]:
    """Split a lane about every `BLOCK` events, at places where no event is running."""
    edges = [0]
    if len(start) > BLOCK:
        clear = np.flatnonzero(np.maximum.accumulate(end)[:-1] < start[1:]) + 1
        edges += clear[np.diff(clear // BLOCK, prepend=0) > 0].tolist()
    return [*edges, len(start)]


def _link(forest: Forest, low: int, high: int) -> None:
    start, end = forest.start_ns[low:high], forest.end_ns[low:high]
    parent = _previous_not_smaller(end)
    last = np.arange(len(end) + 1)  # the spare slot takes the writes of the roots
    np.maximum.at(last, parent, last[:-1].copy())
    last = last[:-1]
    while not np.array_equal(deeper := last.take(last), last):
        last = deeper
    np.minimum(end, np.append(start, np.iinfo(np.int64).max).take(last + 1), out=end)
    forest.parent[low:high] = np.where(parent >= 0, parent + low, NONE)
    forest.stop[low:high] = last + 1 + low


def _previous_not_smaller(values: Ints) -> Ints:
    """For each value, the index of the nearest earlier one that is at least as large."""
    padded = np.append(values, np.iinfo(np.int64).max)  # index -1 ends every search
    found = np.arange(-1, len(values) - 1)
    moving = np.flatnonzero(values[:-1] < values[1:]) + 1
    for _ in range(_VECTOR_ROUNDS):
        if not len(moving):
            break
        further = found.take(found.take(moving))
        found[moving] = further
        moving = moving[padded.take(further) < values.take(moving)]
    # Under very deep nesting the rounds gain little each, whereas this walk is linear in all.
    for index in moving.tolist():
        candidate = index - 1
        while padded[candidate] < values[index]:
            candidate = found[candidate]
        found[index] = candidate
    return found
