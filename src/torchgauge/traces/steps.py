"""Find the steps of a trace."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torchgauge.errors import InputError
from torchgauge.operators.classes import STEP_MARK, Class
from torchgauge.records.findings import Code, Finding
from torchgauge.traces.events import NONE, Events, Ints, Kind, Mask, distinct
from torchgauge.traces.intervals import union
from torchgauge.traces.model import Trace, among

WHOLE_TRACE = "whole trace"
_LOOP_BODY = r"(?i)(train|training|eval|inference|run)?[ _]?(step|iter|iteration|batch)[ _#:]*\d*$"
# Serving engines put the batch's counts in the name of each step's mark.
_ENGINES = {
    "SGLang step": r"step\[[A-Z_]+[ \]]",
    "vLLM step": r"execute_(\d+_)?(context|new)_\d",
    "TensorRT-LLM step": r"\[Executor\] _forward_step \d",
}
_PHASE = r"(?i)(\w{1,20}[ _.:\[(]{1,2})?(prefill|decode)(?![a-z])"
_COUNTS = re.compile(r"[\[(][^\])]*\d[^\])]*[\])]|\d+")
_FIXED_START = re.compile(r"\W*[^\d\[(:=]*")
_TELLING_LENGTH = 200
_PART_OF_A_MODEL = r"(?i).*(layer|block)"
_NUMBERING = "0123456789 _#:"
_CANDIDATES = 5
_STUB = 0.1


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

    def on_host(self, time_ns: Ints) -> Ints:
        """The step that the host was in at each time, or `NONE`."""
        return _window_of(time_ns, self.host_start_ns, self.host_end_ns)

    def of(self, trace: Trace) -> Ints:
        """The step in which each event started (for device work, was launched), or `NONE`."""
        time = trace.events.start_ns.copy()
        time[trace.work] = np.where(trace.origin >= 0, time[trace.origin], time[trace.work])
        step = self.on_host(time)
        orphans = trace.work[trace.origin < 0]
        step[orphans] = _window_of(time[orphans], self.start_ns, self.end_ns)
        return step


def find_steps(trace: Trace, marker: str | None = None, file: str = "the trace") -> Steps:
    """Take steps from annotations that start with `marker`, else from the best sign of a loop."""
    events = trace.events
    ranges = events.of_kind(Kind.OPERATOR, Kind.ANNOTATION) & (events.duration_ns > 0)
    if marker == "":
        raise InputError("--step takes the start of an annotation's name, not an empty text")
    if marker is not None:
        rows = _marks(events, ranges & events.named(re.escape(marker)))
        if not len(rows):
            raise InputError(f"no annotation or operator in {file} has a name that starts with {marker!r}")
        return _from_marks(trace, marker, rows)
    if len(rows := _marks(events, ranges & events.named(STEP_MARK))):
        return _from_marks(trace, "ProfilerStep", rows)
    for source, pattern in _ENGINES.items():
        if len(rows := _marks(events, ranges & events.named(pattern))):
            return _from_engine(trace, source, rows)
    for rows in _recurring(events, ranges & events.named(_LOOP_BODY)):
        # A "step" may be only the optimizer's, and a "batch" only the loading.
        if _share_inside(trace, rows, between=len(rows) > 1) >= 0.5:
            return _from_body(trace, rows)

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
    users = _users_marks(trace)
    rows = _marks(events, users & events.named(_PHASE))
    if len(rows) > 2 and _share_inside(trace, rows, between=False) >= 0.5:
        return _from_engine(trace, "prefill and decode", rows)
    for rows in _recurring(events, users):
        if len(rows) > 2 and _share_inside(trace, rows, between=False) >= 0.9:
            return _from_body(trace, rows)
    busy = np.bincount(events.thread, trace.self_ns * events.of_kind(Kind.OPERATOR, Kind.RUNTIME))
    thread = int(busy.argmax()) if busy.any() else NONE
    if thread == NONE and len(trace.host.rows):
        thread = int(events.thread[trace.host.rows[0]])
    return Steps(WHOLE_TRACE, [WHOLE_TRACE], thread, first, last, first, last)


def likeliest_marker(trace: Trace) -> str | None:
    """What to try as `--step`: the start of the names that recur, and hold the most calls."""
    events, users = trace.events, _users_marks(trace)
    scores = {}
    for rows in _recurring(events, users, _fixed_start):
        names = [events.names[name] for name in distinct(events.name[rows])]
        marker = os.path.commonprefix(names)[:_TELLING_LENGTH]  # noqa: RUF071 (these are no paths)
        if len(names) > 1:
            marker = marker.rstrip("0123456789").rstrip() or marker
        share = _share_inside(trace, rows, between=False)
        if marker and share >= (_STUB if len(rows) > 1 else 0.5):
            scores[marker] = (len(rows) > 1, share)
    return max(scores, key=scores.__getitem__, default=None)


def try_marker(marker: str) -> str:
    """The advice that goes with `likeliest_marker`."""
    return f"The likeliest mark of a step is {marker!r}: try --step {shlex.quote(marker)}."


def unmarked(trace: Trace, steps: Steps) -> list[Finding]:
    """Say so if no steps were found although some annotation may mark them."""
    if steps.source != WHOLE_TRACE or (marker := likeliest_marker(trace)) is None:
        return []
    message = "No steps were found, so the whole trace counts as one."
    return [Code.NO_STEPS.info(message, try_marker(marker), {"step": marker})]


def _users_marks(trace: Trace) -> Mask:
    """Mark the annotations that are neither torch's own nor named like a part of a model."""
    events = trace.events
    users = events.of_kind(Kind.ANNOTATION) & (trace.own_class == int(Class.PYTHON))
    return users & (events.duration_ns > 0) & ~events.named(_PART_OF_A_MODEL)


def _stem(name: str) -> str:
    """A name without its numbers, and without the brackets that hold some."""
    return _COUNTS.sub("", name[:_TELLING_LENGTH]).rstrip(_NUMBERING)


def _fixed_start(name: str) -> str:
    found = _FIXED_START.match(name)
    return found[0] if found else name


def _marks(events: Events, marked: Mask) -> Ints:
    """The outermost marked events of the thread that has the most, in order."""
    rows = np.flatnonzero(marked)
    if not len(rows):
        return rows
    rows = rows[events.thread[rows] == np.bincount(events.thread[rows]).argmax()]
    rows = rows[np.lexsort((-events.duration_ns[rows], events.start_ns[rows]))]
    reach = np.maximum.accumulate(events.end_ns[rows])
    return rows[np.append(True, reach[1:] > reach[:-1])]


def _recurring(events: Events, marked: Mask, stem_of: Callable[[str], str] = _stem) -> list[Ints]:
    """The marks of the names that take the most time. Names with the same stem are one."""
    rows = np.flatnonzero(marked)
    stems: dict[str, int] = {}
    stem = np.zeros(len(events.names), np.int32)
    for name in distinct(events.name[rows]):
        stem[name] = stems.setdefault(stem_of(events.names[name]), len(stems))
    longest = np.argsort(-np.bincount(stem[events.name[rows]], events.duration_ns[rows]), kind="stable")
    return [_marks(events, marked & (stem == each).take(events.name)) for each in longest[:_CANDIDATES]]


def _calls(trace: Trace) -> Ints:
    """When each operator and launch started, apart from those that load data or compile."""
    events = trace.events
    calls = events.of_kind(Kind.OPERATOR) & ~events.named(STEP_MARK)
    calls[trace.origin[trace.origin >= 0]] = True
    return events.start_ns[calls & events.timed & ~among(trace.op_class, Class.INPUT, Class.COMPILATION)]


def _share_inside(trace: Trace, rows: Ints, between: bool) -> float:
    """The share of all calls, or of those `between` the first mark and the last, that the marks hold."""
    start, end, calls = trace.events.start_ns[rows], trace.events.end_ns[rows], _calls(trace)
    if between:
        calls = calls[(calls >= start[0]) & (calls < end[-1])]
    return float(np.mean(_window_of(calls, start, end) >= 0)) if len(calls) else 1.0


def _from_body(trace: Trace, rows: Ints) -> Steps:
    """Steps from marks around the body of a loop, widened by what lies between, such as data loading."""
    events = trace.events
    start, end = events.start_ns[rows], events.end_ns[rows]
    if len(rows) > 1:
        gap = max(int(np.median(start[1:] - end[:-1])), 0)
        ranges = events.of_kind(Kind.OPERATOR, Kind.ANNOTATION) & events.timed
        lead = min(start[0] - events.start_ns[ranges].min(), gap)
        tail = min(events.end_ns[ranges].max() - end[-1], gap)
        if lead >= tail:
            start = np.append(start[0] - lead, end[:-1])
        else:
            end = np.append(start[1:], end[-1] + tail)
    names = [events.names[name] for name in events.name[rows].tolist()]
    source = _stem(names[0]) or names[0]
    return _with_device(trace, source, names, int(events.thread[rows[0]]), start, end)


def _from_engine(trace: Trace, source: str, rows: Ints) -> Steps:
    """Steps from marks around a server's forward passes, with the preparation and sampling beside them.

    The longest pause between two marks belongs to neither, since the server may have had no request.
    """
    events = trace.events
    start = events.start_ns[rows]
    end = np.minimum(events.end_ns[rows], np.append(start[1:], np.iinfo(np.int64).max))
    thread = int(events.thread[rows[0]])
    calls = events.of_kind(Kind.OPERATOR, Kind.RUNTIME) & events.timed & (events.thread == thread)
    busy = union(events, np.flatnonzero(calls))
    first, stop = np.searchsorted(busy.start, end), np.searchsorted(busy.start, start[1:])
    lead, tail = np.zeros_like(start), np.zeros_like(start)
    for gap in np.flatnonzero(first[:-1] < stop).tolist():
        within = slice(first[gap], stop[gap])
        since = np.minimum(np.append(end[gap], busy.end[within]), start[gap + 1])
        until = np.append(busy.start[within], start[gap + 1])
        pause = (until - since).argmax()
        tail[gap], lead[gap + 1] = since[pause] - end[gap], start[gap + 1] - until[pause]
    if len(rows) > 1:
        lead[0] = min(np.median(lead[1:]), start[0] - trace.span_ns[0])
        tail[-1] = min(np.median(tail[:-1]), trace.span_ns[1] - end[-1])
    names = [events.names[name] for name in events.name[rows].tolist()]
    return _with_device(trace, source, names, thread, start - lead, end + tail)


def _from_marks(trace: Trace, source: str, rows: Ints) -> Steps:
    events = trace.events
    start = events.start_ns[rows]
    end = np.minimum(events.end_ns[rows], np.append(start[1:], np.iinfo(np.int64).max))
    if len(rows) > 1 and _ends_in_a_stub(trace, start, end):
        rows, start, end = rows[:-1], start[:-1], end[:-1]
    names = [events.names[name] for name in events.name[rows].tolist()]
    return _with_device(trace, source, names, int(events.thread[rows[0]]), start, end)


def _ends_in_a_stub(trace: Trace, start: Ints, end: Ints) -> bool:
    """Leaving the profiler after `step()` records one more step, with only what follows the loop."""
    calls = np.bincount(_window_of(_calls(trace), start, end) + 1, minlength=len(start) + 1)[1:]
    if not calls[-1]:
        return bool(calls[-2])
    # With a single step before it, that one may be the odd one: a warm-up, or a prefill.
    return bool(len(calls) > 2 and calls[-1] < _STUB * calls[:-1].min())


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
