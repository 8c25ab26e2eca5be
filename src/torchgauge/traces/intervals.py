"""Sets of time, as sorted intervals that do not overlap."""

from typing import NamedTuple

import numpy as np

from torchgauge.traces.events import Events, Ints


class TimeSet(NamedTuple):
    """Starts and ends in nanoseconds."""

    start: Ints
    end: Ints

    def total(self) -> int:
        return int((self.end - self.start).sum())

    def before(self, time: Ints) -> Ints:
        """How much of the set lies before each time."""
        if not len(self.start):
            return np.zeros(len(time), np.int64)
        index = np.maximum(np.searchsorted(self.start, time, "right") - 1, 0)
        length = self.end - self.start
        return (np.cumsum(length) - length)[index] + np.clip(time - self.start[index], 0, length[index])

    def within(self, start: Ints, end: Ints) -> Ints:
        """How much of the set lies in each of these windows."""
        return self.before(end) - self.before(start)


def union(events: Events, rows: Ints) -> TimeSet:
    """The time in which any of these events was running."""
    rows = rows[np.argsort(events.start_ns[rows], kind="stable")]
    start, reach = events.start_ns[rows], np.maximum.accumulate(events.end_ns[rows])
    if not len(rows):
        return TimeSet(start, reach)
    gap = start[1:] > reach[:-1]
    return TimeSet(start[np.append(True, gap)], reach[np.append(gap, True)])
