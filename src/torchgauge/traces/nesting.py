"""Nest intervals, and give each instant to the running interval that started last."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchgauge.traces.events import NONE, Events, Ints, Mask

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
        inside = np.flatnonzero(chosen.take(self.rows))
        low, high = (int(inside[0]), int(inside[-1]) + 1) if len(inside) else (0, 0)
        parent = np.maximum(self.parent[low:high] - low, NONE)
        part = slice(low, high)
        return Forest(self.rows[part], parent, self.stop[part] - low, self.start_ns[part], self.end_ns[part])

    def segments(self) -> tuple[Ints, Ints]:
        """For a single lane: the times at which the innermost event changes, and its row then."""
        position = np.arange(len(self.rows))
        opens = position + np.cumsum(np.bincount(self.stop, minlength=len(position) + 1))[:-1]
        closes = opens + 2 * (self.stop - position) - 1
        times, owner = np.empty(2 * len(position), np.int64), np.empty(2 * len(position), np.int32)
        times[opens], times[closes] = self.start_ns, self.end_ns
        owner[opens], owner[closes] = self.rows, follow(self.rows, self.parent)
        return times, owner


def nest(events: Events, chosen: Mask, *, by_thread: bool = True) -> Forest:
    """Nest the chosen events on each thread, or all in one lane.

    With equal starts the shorter event is the inner one; with equal ends too, the later in the file.
    """
    rows = np.flatnonzero(chosen & events.timed)
    lane = events.thread.take(rows) if by_thread else np.zeros(len(rows), np.int32)
    edges = [0, len(rows)]
    if len(rows) and lane.min() != lane.max():
        small = lane.astype(np.int16) if len(events.threads) < 1 << 15 else lane  # radix sort
        order = np.argsort(small, kind="stable")
        rows = rows.take(order)
        edges = [0, *(np.flatnonzero(np.diff(lane.take(order))) + 1).tolist(), len(rows)]
    lanes = [_nest_lane(events, rows[low:high], low) for low, high in pairwise(edges)]
    return Forest(*(np.concatenate(columns) for columns in zip(*lanes, strict=True)))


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


def _nest_lane(events: Events, rows: Ints, offset: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    rows = rows.take(np.argsort(events.start_ns.take(rows), kind="stable"))
    start = events.start_ns.take(rows)
    same = start[1:] == start[:-1]
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows[tied] = rows[tied][np.lexsort((-events.duration_ns[rows[tied]], start[tied]))]
    end = events.end_ns.take(rows)
    parent = _previous_not_smaller(end)

    last = np.arange(len(rows) + 1)  # the spare slot takes the writes of the roots
    np.maximum.at(last, parent, last[:-1].copy())
    last = last[:-1]
    while not np.array_equal(deeper := last.take(last), last):
        last = deeper
    stop = last + 1
    end = np.minimum(end, np.append(start, np.iinfo(np.int64).max).take(stop))
    parent[parent >= 0] += offset
    return rows.astype(np.int32), parent.astype(np.int32), (stop + offset).astype(np.int32), start, end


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
