"""Match collectives across ranks, to tell waiting from transfer and find who was late.

Machines' clocks differ, so no two ranks' times of day are compared. A collective ends on all ranks at about
once. So the rank on which it is shortest came last, and the others waited for as long as theirs is longer.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchgauge.operators.classes import STEP_MARK, Class
from torchgauge.records.findings import Code, Finding
from torchgauge.records.trace import LateRank, MatchedCollective, TraceResult
from torchgauge.traces.budget import Budget, Part
from torchgauge.traces.collectives import UNKNOWN_GROUP, CollectiveCall, bus_bytes
from torchgauge.traces.events import Kind
from torchgauge.traces.model import Trace
from torchgauge.traces.modules import ANNOTATION_PREFIX
from torchgauge.traces.nesting import follow

_DOING = {
    Part.INPUT: "waiting for input",
    Part.COMPILATION: "compiling",
    Part.TRANSFER: "copying to or from the device",
    Part.RUNTIME: "calling the device's runtime",
    Part.PYTHON: "running Python outside operators",
}
_MOST_ACTIVITIES, _NEARLY_LAST = 12, 0.1
_UNEVEN = ("all_to_all", "gather", "scatter")
# No rank can leave these before all have come.
_MEETINGS = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_CLOCK_SLACK_NS, _CLOCK_DRIFT = 1_000_000, 0.005

_SeriesKey = tuple[str, int, str, str]
"""A step's name, which of the steps of that name it is, a group, and an operation."""


class _Arrival(NamedTuple):
    """A rank's part in a collective, and the nanoseconds of what it did since its last one began."""

    call: CollectiveCall
    start_ns: int
    ns: int
    before: dict[str, int]


@dataclass
class RankCalls:
    """All that is kept of a trace for matching."""

    file: str
    series: dict[_SeriesKey, list[_Arrival]] = field(default_factory=lambda: defaultdict(list))


def rank_calls(trace: Trace, file: str, budget: Budget, calls: list[CollectiveCall]) -> RankCalls:
    """`budget` must have the start of each slice."""
    events, steps, found = trace.events, budget.steps, RankCalls(file)
    calls = [each for each in calls if each.name != "send_recv" and each.group != UNKNOWN_GROUP]
    if not calls:
        return found
    rows = np.array([each.row for each in calls])
    activities = _activities(trace, budget, events.start_ns[rows])
    counters = defaultdict[str, Iterator[int]](itertools.count)
    occurrence = [next(counters[name]) for name in steps.names]
    for call, step, before in zip(calls, steps.of(trace)[rows].tolist(), activities, strict=True):
        if step >= 0:
            arrival = _Arrival(
                call, int(events.start_ns[call.row]), int(events.duration_ns[call.row]), before
            )
            found.series[steps.names[step], occurrence[step], call.group, call.name].append(arrival)
    return found


def _activities(trace: Trace, budget: Budget, starts_ns: np.ndarray) -> list[dict[str, int]]:
    """For each of these times, what took the time since the one before, apart from waiting for others."""
    assert budget.start is not None
    events = trace.events
    own = ~np.isin(budget.part, (Part.COMMUNICATION, Part.SYNCHRONISATION))
    part, row = budget.part[own], budget.row[own]
    users = events.of_kind(Kind.ANNOTATION) & (trace.own_class == Class.PYTHON)
    users &= ~events.named(f"{STEP_MARK}|{ANNOTATION_PREFIX}")
    operator = np.where(trace.operator >= 0, trace.operator, np.arange(len(events)))
    named = np.where(part == Part.PYTHON, follow(trace.enclosing(users), row), follow(operator, row))
    by_name = np.isin(part, (Part.COMPUTE, Part.OPERATORS, Part.PYTHON)) & (named >= 0)
    label = np.where(by_name, len(Part) + follow(events.name, named), part)
    labels = [*(_DOING.get(each, each.label) for each in Part), *(f"in {name[:80]}" for name in events.names)]

    order = np.argsort(starts_ns, kind="stable")
    window = np.searchsorted(starts_ns[order], budget.start[own] + budget.ns[own] // 2)
    keys, index = np.unique(window * len(labels) + label, return_inverse=True)
    found: list[Counter[str]] = [Counter() for _ in range(len(order) + 1)]
    for key, ns in zip(keys.tolist(), np.bincount(index, budget.ns[own]).tolist(), strict=True):
        found[key // len(labels)][labels[key % len(labels)]] = int(ns)
    return [dict(found[at].most_common(_MOST_ACTIVITIES)) for at in np.argsort(order).tolist()]


class Matches(NamedTuple):
    collectives: list[MatchedCollective]
    late: list[LateRank]
    findings: list[Finding]


def match(job: list[RankCalls], results: list[TraceResult]) -> Matches:
    """Calls match by step, group, operation and order. If the ranks' counts or sizes differ, none does."""
    series: dict[_SeriesKey, dict[int, list[_Arrival]]] = defaultdict(dict)
    sources: dict[tuple[_SeriesKey, int], str] = {}
    ranks = {each.file: each.rank for each in results if each.rank is not None and not each.truncated}
    files = {rank: file for file, rank in ranks.items()}
    if len({each.world_size for each in results} - {None}) > 1:
        return Matches([], [], [])
    for each in job:
        for key, own in each.series.items() if each.file in ranks else ():
            rank = ranks[each.file]
            first = sources.setdefault((key, rank), each.file)
            if series[key].setdefault(rank, own) != own and len(files) > 1:
                return _unmatched(first, each.file, f"are different records of the same step of rank {rank}")
    meetings: dict[tuple[str, str], list[tuple[_Arrival, _Arrival]]] = defaultdict(list)
    alike: dict[tuple[str, int | None, int | None], list[np.ndarray]] = defaultdict(list)
    lateness: dict[int, _Lateness] = defaultdict(_Lateness)
    steps = set()
    for key, by_rank in series.items():
        *step, _, name = key
        sizes = {tuple(None if name in _UNEVEN else a.call.bytes for a in each) for each in by_rank.values()}
        if len(by_rank) < 2 or len(sizes) > 1:
            continue
        steps.add(tuple(step))
        for one, other in itertools.pairwise(by_rank) if name in _MEETINGS else ():
            meetings[sources[key, one], sources[key, other]] += zip(by_rank[one], by_rank[other], strict=True)
        for arrivals in zip(*by_rank.values(), strict=True):
            ns, call = np.array([each.ns for each in arrivals]), arrivals[0].call
            # Only the root of a scatter records its size, and the ranks of an all-to-all may differ.
            nbytes = max(each.call.bytes or 0 for each in arrivals) or None
            alike[name, nbytes, call.ranks].append(ns)
            last = _last(arrivals, ns)
            lateness[list(by_rank)[last]].add(arrivals, ns, last)
    for pair, calls in meetings.items():
        if not _can_have_met(calls):
            return _unmatched(*pair, "cannot have been in their collectives together, whatever their clocks")
    table = [_matched(*key, times) for key, times in alike.items()]
    late = [each.row(rank, files[rank], len(steps)) for rank, each in lateness.items() if each.delay_ns]
    table.sort(key=lambda row: -row.waiting_us - row.transfer_us)
    return Matches(table, sorted(late, key=lambda row: -row.delay_us), [])


def _can_have_met(calls: list[tuple[_Arrival, _Arrival]]) -> bool:
    """Whether some one offset between two ranks' clocks makes each of these pairs overlap."""
    least = max(one.start_ns - other.start_ns - other.ns for one, other in calls)
    most = min(one.start_ns + one.ns - other.start_ns for one, other in calls)
    starts = [one.start_ns for one, _ in calls]
    return least - most <= _CLOCK_SLACK_NS + _CLOCK_DRIFT * (max(starts) - min(starts))


def _unmatched(one: str, other: str, why: str) -> Matches:
    finding = Code.UNRELATED_RANKS.warning(
        f"{one} and {other} {why}. So no collectives are matched, and comparing the ranks may mislead.",
        "Pass the traces of one run. If they are, their collectives ran in groups that they do not record.",
        {"files": [one, other]},
    )
    return Matches([], [], [finding])


def _last(arrivals: tuple[_Arrival, ...], ns: np.ndarray) -> int:
    """A broadcast is short on every rank that need not wait for its root. Of those, the busiest is last."""
    near = np.flatnonzero(ns - ns.min() <= _NEARLY_LAST * np.ptp(ns)).tolist()
    return max(near, key=lambda at: sum(arrivals[at].before.values()))


class _Lateness:
    def __init__(self) -> None:
        self.calls, self.delay_ns, self._more_ns = 0, 0.0, defaultdict[str, float](float)

    def add(self, arrivals: tuple[_Arrival, ...], ns: np.ndarray, last: int) -> None:
        """The delay goes to what the late rank did more of than the others, as far as that goes."""
        delay = max(float(np.delete(ns, last).mean() - ns[last]), 0.0)
        self.calls, self.delay_ns = self.calls + bool(delay), self.delay_ns + delay
        others = [each.before for at, each in enumerate(arrivals) if at != last]
        for label, own_ns in arrivals[last].before.items():
            more = own_ns - sum(each.get(label, 0) for each in others) / len(others)
            self._more_ns[label] += min(max(more, 0.0), delay)

    def row(self, rank: int, file: str, steps: int) -> LateRank:
        doing, ns = max(self._more_ns.items(), key=lambda item: item[1], default=(None, 0.0))
        # What explains little of the delay is noise. The rank may have been late before its trace began.
        known = ns >= _NEARLY_LAST * self.delay_ns
        per_step = 1000 * steps
        return LateRank(
            rank,
            file,
            self.calls,
            self.delay_ns / per_step,
            doing if known else None,
            ns / per_step if known else None,
        )


def _matched(name: str, nbytes: int | None, ranks: int | None, times: list[np.ndarray]) -> MatchedCollective:
    transfer_ns = float(sum(each.min() for each in times))
    waiting_ns = float(sum(each.mean() for each in times)) - transfer_ns
    moved = bus_bytes(name, nbytes, ranks)
    rate = moved * len(times) / transfer_ns * 1e9 if moved and transfer_ns else None
    given = min(map(len, times))
    return MatchedCollective(
        name, nbytes, ranks, len(times), given, waiting_ns / 1000, transfer_ns / 1000, rate
    )
