"""Find the steps of a trace."""

import re
from dataclasses import dataclass

import numpy as np

from torchgauge.errors import InputError
from torchgauge.traces.classes import STEP_MARK
from torchgauge.traces.events import NONE, Events, Ints, Kind, Mask
from torchgauge.traces.model import Trace

WHOLE_TRACE = "whole trace"
_LOOP_BODY = r"(?i)(train|training|eval|inference|run)?[ _]?(step|iter|iteration|batch)[ _#:]*\d*$"


@dataclass(eq=False)
class Steps:
    """Windows of time that do not overlap, in order.

    A device runs behind its host, so a step lasts until the work that it launched is done, and the
    next one starts no earlier than that.
    """

    source: str
    """What marked the steps: an annotation's name, or `WHOLE_TRACE` if nothing did."""
    names: list[str]
    thread: int
    """The thread that ran the loop, or `NONE` if the trace has no host events."""
    host_start_ns: Ints
    host_end_ns: Ints
    start_ns: Ints
    end_ns: Ints

    def __len__(self) -> int:
        return len(self.names)

    def of(self, trace: Trace) -> Ints:
        """The step in which each event started (for device work, was launched), or `NONE`."""
        time = trace.events.start_ns.copy()
        time[trace.work] = np.where(trace.origin >= 0, time[trace.origin], time[trace.work])
        step = _window_of(time, self.host_start_ns, self.host_end_ns)
        orphans = trace.work[trace.origin < 0]
        step[orphans] = _window_of(time[orphans], self.start_ns, self.end_ns)
        return step


def find_steps(trace: Trace, marker: str | None = None) -> Steps:
    """Take steps from annotations that start with `marker`, else from the best sign of a loop."""
    events = trace.events
    ranges = events.of_kind(Kind.OPERATOR, Kind.ANNOTATION) & (events.duration_ns > 0)
    if marker is not None:
        rows = _marks(events, ranges & events.named(re.escape(marker)))
        if not len(rows):
            raise InputError(f"no annotation or operator has a name that starts with {marker!r}")
        return _from_marks(trace, marker, rows)
    if len(rows := _marks(events, ranges & events.named(STEP_MARK))):
        return _from_marks(trace, "ProfilerStep", rows)
    if len(rows := _marks(events, ranges & events.named(_LOOP_BODY))):
        return _from_marks(trace, events.names[events.name[rows[0]]].rstrip("0123456789 _#:"), rows)

    if not len(trace.host.rows) and not len(trace.work):
        nothing = np.empty(0, np.int64)
        return Steps(WHOLE_TRACE, [], NONE, nothing, nothing, nothing, nothing)
    first, last = (np.array([time]) for time in trace.span_ns)
    rows = _marks(events, ranges & events.named(r"Optimizer\.step#"))
    if len(rows) > 1:
        rows = rows[events.name[rows] == events.name[rows[-1]]]  # a loop may have two optimizers
        ends = events.end_ns[rows]
        names = [f"step {number}" for number in range(len(rows))]
        thread = int(events.thread[rows[0]])
        return _with_device(trace, "Optimizer.step", names, thread, np.append(first, ends[:-1]), ends)
    busy = np.bincount(events.thread, trace.self_ns * events.of_kind(Kind.OPERATOR, Kind.RUNTIME))
    thread = int(busy.argmax()) if busy.any() else NONE
    if thread == NONE and len(trace.host.rows):
        thread = int(events.thread[trace.host.rows[0]])
    return Steps(WHOLE_TRACE, [WHOLE_TRACE], thread, first, last, first, last)


def _marks(events: Events, marked: Mask) -> Ints:
    """The outermost marked events of the thread that has the most, in order."""
    rows = np.flatnonzero(marked)
    if not len(rows):
        return rows
    rows = rows[events.thread[rows] == np.bincount(events.thread[rows]).argmax()]
    rows = rows[np.lexsort((-events.duration_ns[rows], events.start_ns[rows]))]
    reach = np.maximum.accumulate(events.end_ns[rows])
    return rows[np.append(True, reach[1:] > reach[:-1])]


def _from_marks(trace: Trace, source: str, rows: Ints) -> Steps:
    events = trace.events
    start = events.start_ns[rows]
    end = np.minimum(events.end_ns[rows], np.append(start[1:], np.iinfo(np.int64).max))
    # Leaving the profiler just after `step()` records one more step, in which nothing ran.
    if len(rows) > 1 and _is_empty(trace, rows[-1]) and not _is_empty(trace, rows[-2]):
        rows, start, end = rows[:-1], start[:-1], end[:-1]
    names = [events.names[name] for name in events.name[rows].tolist()]
    return _with_device(trace, source, names, int(events.thread[rows[0]]), start, end)


def _is_empty(trace: Trace, mark: int) -> bool:
    """Whether a step has no operator and launched nothing."""
    events = trace.events
    inside = (events.start_ns >= events.start_ns[mark]) & (events.start_ns < events.end_ns[mark])
    inside[mark] = False
    launched = trace.origin[trace.origin >= 0]
    return not ((inside & events.of_kind(Kind.OPERATOR)).any() or inside[launched].any())


def _with_device(
    trace: Trace, source: str, names: list[str], thread: int, host_start: Ints, host_end: Ints
) -> Steps:
    events = trace.events
    step = _window_of(events.start_ns[trace.origin], host_start, host_end)
    step[trace.origin < 0] = NONE
    ours = trace.work[step >= 0]
    end = host_end.copy()
    np.maximum.at(end, step[step >= 0], events.end_ns[ours])
    end = np.maximum.accumulate(end)
    free = host_start[0]
    if len(ours):
        # The main stream may still be busy with a step from before the capture.
        main = np.bincount(events.thread[ours], events.duration_ns[ours] + 1).argmax()
        begun = events.start_ns[ours[events.thread[ours] == main]].min()
        earlier = trace.work[(events.start_ns[trace.work] < begun) & (events.thread[trace.work] == main)]
        free = min(begun, events.end_ns[earlier].max(initial=free))
    start = np.maximum(host_start, np.append(min(free, end[0]), end[:-1]))
    return Steps(source, names, thread, host_start, host_end, start, end)


def _window_of(time: Ints, start: Ints, end: Ints) -> Ints:
    if not len(start):
        return np.full(len(time), NONE)
    index = np.searchsorted(start, time, "right") - 1
    return np.where((index >= 0) & (time < end[index]), index, NONE)
