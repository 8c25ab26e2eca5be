"""Long stretches in which nothing that the profiler knows is running."""

import numpy as np

from torchgauge.operators.classes import STEP_MARK, Class
from torchgauge.traces.events import DEVICE_WORK, Ints, Kind
from torchgauge.traces.intervals import TimeSet, union
from torchgauge.traces.model import Trace
from torchgauge.traces.steps import Steps

_SHORTEST_NS = 500_000  # far above what dispatch, or the profiler, puts between two operators


def pauses(trace: Trace, steps: Steps) -> tuple[TimeSet, Ints]:
    """The pauses within the steps, and the median step's time in those that recur.

    The scheduler also stops a thread, but not at the same place in step after step.
    """
    events = trace.events
    known = events.of_kind(Kind.OPERATOR, Kind.RUNTIME, *DEVICE_WORK)
    known |= events.of_kind(Kind.ANNOTATION) & (trace.op_class != Class.PYTHON)
    busy = union(events, np.flatnonzero(known & events.timed & ~events.named(STEP_MARK)))
    starts, ends, places = [], [], []
    for first, last in zip(steps.start_ns.tolist(), steps.end_ns.tolist(), strict=True):
        within = slice(np.searchsorted(busy.end, first, "right"), np.searchsorted(busy.start, last))
        start, end = np.append(first, busy.end[within]), np.append(busy.start[within], last)
        long = np.flatnonzero(end - start >= _SHORTEST_NS)
        starts.append(start[long])
        ends.append(end[long])
        # A step's calls may vary in number, so a place counts from the nearer end.
        place = np.where(2 * long < len(start), long, long - len(start))
        places.append(dict(zip(place.tolist(), (end - start)[long].tolist(), strict=True)))
    usual = [np.median([step.get(place, 0) for step in places]) for place in set().union(*places)]
    return TimeSet(np.concatenate(starts), np.concatenate(ends)), np.array(usual, np.int64)
