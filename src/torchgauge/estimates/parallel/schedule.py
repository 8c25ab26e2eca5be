"""Playing one rank's log on its streams, so that overlap and waiting come from the program."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from torchgauge.estimates.parallel.collectives import collective_of, collective_seconds, links_for
from torchgauge.estimates.queueing import QUEUE_DEPTH
from torchgauge.estimates.timing import kernel_seconds
from torchgauge.operators.formulas import work_of
from torchgauge.records.device import Device
from torchgauge.records.oplog import PARALLEL_ROLES, Call, Event, OpLog

# The events that are not operators. Each acts on the event's stream and mark.
RECORD, WAIT = Call("stream::record", ()), Call("stream::wait", ())
HOST_WAIT = Call("stream::synchronize", ())  # for the whole device if it has no mark
# Its argument counts the operators on tensor subclasses, such as DTensor, since the last of its kind.
SUBCLASS_WORK = "stream::subclasses"
# A future's callbacks run here, and whatever uses their results waits for them.
CALLBACK_STREAM = 1


class Frictions(NamedTuple):
    """What several GPUs cost besides the collectives themselves.

    The last two are what one rank's host took beside an H200, against the same models under DDP.

    Attributes:
        contention: How much longer a kernel takes while a collective holds some of the GPU's units.
        straggling: How much slower the slowest GPU is, for each doubling of the nodes. torchtitan's Llama
            lost 2.6% from 1 node to 16.
        sustained: The share of its peak rate in half precision that a Hopper GPU keeps up for hours.
            Its kernels were measured in bursts, and published jobs are slower, probably for lack of power.
            `benchmarks/parallel_runs.py llama` fits it.
        collective_s: The host's time to issue a collective.
        fsdp_s: Likewise for FSDP's bookkeeping around each of its collectives.
        subclass_s: Likewise for unwrapping an operator's DTensors.
    """

    contention: float = 0.15
    straggling: float = 0.0065
    sustained: float = 0.58
    collective_s: float = 60e-6
    fsdp_s: float = 700e-6
    subclass_s: float = 65e-6


FRICTIONS = Frictions()
Spans = list[tuple[float, float]]


# An event's seconds on the host, its seconds on the device, its launches, and whether the host then waits.
Demand = tuple[float, float, float, bool]
# When something is done, and the event of the collective that held it up last, or -1.
_Moment = tuple[float, int]
_NEVER: _Moment = (0.0, -1)


@dataclass
class Schedule:
    """One step, from `start_s` to `end_s`.

    Attributes:
        seconds: Per event, how much longer it makes the step. A wait for a collective is the collective's.
        host_s: The host's part in that.
        kernels: When the default stream's kernels run, by event.
        collectives: When they run.
    """

    seconds: list[float]
    host_s: list[float]
    start_s: float
    end_s: float = 0.0
    kernels: dict[int, tuple[float, float]] = field(default_factory=dict)
    collectives: Spans = field(default_factory=list)

    @property
    def total_s(self) -> float:
        return math.fsum(self.seconds)


def collective_times(log: OpLog, device: Device) -> dict[int, float]:
    """The seconds of each collective, by the index of its call."""
    assert log.job and log.job.ranks
    links, per_node = links_for(device, log.job), min(log.job.per_node, log.job.ranks)
    found = {at: each for at, call in enumerate(log.calls) if (each := collective_of(call))}
    return {at: collective_seconds(each, links, per_node) for at, each in found.items()}


def schedule(
    log: OpLog, device: Device, demands: Sequence[Demand], host_factor: float, link_factor: float = 1.0
) -> Schedule:
    """One step of many in a row. `host_factor`, which `demands` include, also scales the host's work here."""
    assert log.job
    times = {at: seconds * link_factor for at, seconds in collective_times(log, device).items()}
    pace = 1 + FRICTIONS.straggling * math.log2(log.job.nodes)
    throttled = [_throttled_s(call, device) for call in log.calls]
    demands = [
        (
            issue + _host_seconds(log, event, times) * host_factor,
            (busy + throttled[event.call]) * pace,
            launches,
            waits,
        )
        for event, (issue, busy, launches, waits) in zip(log.events, demands, strict=True)
    ]
    streams = _Streams(log, times)
    # The first step shows which kernels meet a collective, and how far the host gets ahead.
    if (first := streams.play(demands)).kernels:
        starts, ends = busy_until(first.collectives, numpy.array(list(first.kernels.values())).T)
        for at, shared in zip(first.kernels, (ends - starts).tolist(), strict=True):
            issue, busy, launches, waits = demands[at]
            demands[at] = issue, busy + FRICTIONS.contention * shared, launches, waits
    played = streams.play(demands)
    for at, event in enumerate(log.events):
        played.seconds[at] *= event.weight
        played.host_s[at] *= event.weight
    return played


def busy_until(spans: Spans, moments: numpy.ndarray) -> numpy.ndarray:
    """For each moment, how much of the time before it lies in any of the spans."""
    edges, totals = [0.0], [0.0]
    for start, end in sorted(spans):
        if end > (start := max(start, edges[-1])):
            edges += [start, end]
            totals += [totals[-1], totals[-1] + end - start]
    return numpy.asarray(numpy.interp(moments, edges, totals))


def _throttled_s(call: Call, device: Device) -> float:
    """How much longer the call takes in a long job than in a burst."""
    work = work_of(call) if device.architecture == "hopper" and call.place == "device" else None
    if not (work and work.matrix_flops and work.dtype in ("float16", "bfloat16")):
        return 0.0
    rate = FRICTIONS.sustained * (device.peak_flops_per_s(work.dtype) or math.inf)
    return max(0.0, work.executed_flops / rate - kernel_seconds(work, device))


def _host_seconds(log: OpLog, event: Event, times: dict[int, float]) -> float:
    call = log.calls[event.call]
    if event.call not in times:
        return FRICTIONS.subclass_s * call.args[0] if call.name == SUBCLASS_WORK else 0.0
    sharding = not call.name.endswith("all_reduce") and any(
        log.storages[each].role in PARALLEL_ROLES for each in event.reads + event.writes
    )
    return FRICTIONS.collective_s + FRICTIONS.fsdp_s * sharding


class _Streams:
    """The clocks of a host and of its GPU's streams. Each group's collectives have a stream of their own."""

    def __init__(self, log: OpLog, times: dict[int, float]) -> None:
        self._log, self._times = log, times
        self._awaited = {event.mark for event in log.events if log.calls[event.call].name == WAIT.name}
        self._host = self._now = self._depth = 0.0
        self._queued: deque[tuple[float, float]] = deque()

    def play(self, demands: Sequence[Demand]) -> Schedule:
        """A step, which starts on the GPU when the one before it has ended."""
        calls, count, start = self._log.calls, len(demands), self._now
        result = Schedule([0.0] * count, [0.0] * count, start)
        streams = defaultdict[int | str, _Moment](lambda: (start, -1))
        marks: dict[int, _Moment] = {}
        # Where torch waits out of our sight, as DDP's reducer does, it waits just before using the result.
        unfinished: dict[int, _Moment] = {}
        stolen = 0.0

        def advance(at: int, moment: _Moment) -> None:
            if moment[0] > self._now:
                result.seconds[at if moment[1] < 0 else moment[1]] += moment[0] - self._now
                self._now = moment[0]

        for at, (event, (issue, busy, launches, waits)) in enumerate(
            zip(self._log.events, demands, strict=True)
        ):
            call, stream = calls[event.call], event.stream
            launched = self._issue(issue, launches)
            ready = max(streams[stream], (launched, -1))
            if unfinished:
                ready = max(
                    ready, _NEVER, *(unfinished.get(each, _NEVER) for each in event.reads + event.writes)
                )
            if launches and not stream:
                advance(at, (launched, -1) if ready[1] < 0 else ready)
                end = max(ready[0] + busy + stolen, self._host + busy / launches)
                result.kernels[at], streams[0], stolen = (ready[0], end), (end, -1), 0.0
                ready = streams[0]
            elif launches:
                # It runs beside the default stream's kernels, but takes units and bandwidth from them.
                stolen += busy * (call.place == "device")
                ready = streams[stream] = (ready[0] + busy, ready[1])
                if stream == CALLBACK_STREAM:
                    unfinished |= dict.fromkeys(event.writes, ready)
            elif event.call in self._times:
                begun = max(ready, streams[group := call.args[-1]])[0]
                ready = streams[group] = marks[event.mark] = (begun + self._times[event.call], at)
                result.collectives.append((begun, ready[0]))
                if event.mark not in self._awaited:
                    unfinished |= dict.fromkeys(event.writes, ready)
            elif call.name == RECORD.name:
                marks[event.mark] = ready
            elif call.name == WAIT.name:
                streams[stream] = max(ready, marks.get(event.mark, _NEVER))
            elif call.name == HOST_WAIT.name:
                ready, waits = marks.get(event.mark, _NEVER) if event.mark else max(streams.values()), True
            if launches:
                self._queued.append((ready[0], launches))
            advance(at, streams[0])
            if waits:
                advance(at, ready)
                self._host = max(self._host, ready[0])
            advance(at, (self._host, -1))
            result.host_s[at] = min(issue, max(0.0, result.seconds[at] - busy))
        advance(count - 1, max(streams.values()))
        result.end_s = self._now
        return result

    def _issue(self, seconds: float, launches: float) -> float:
        """The host does its part, once the queue has room. Returns when the first kernel is launched."""
        self._depth += launches
        while self._depth > QUEUE_DEPTH and self._queued:
            done, count = self._queued.popleft()
            self._host, self._depth = max(self._host, done), self._depth - count
        first = self._host + seconds / max(launches, 1)
        self._host += seconds
        return first
