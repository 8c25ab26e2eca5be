"""From the times of operators to the time of a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchgauge.estimates.devices import up_to_date
from torchgauge.estimates.heap import fresh_bytes
from torchgauge.estimates.hosts import host_counts
from torchgauge.estimates.memory import held_bytes
from torchgauge.estimates.parallel.schedule import schedule
from torchgauge.estimates.passes import EAGER, Pass, after
from torchgauge.estimates.queueing import LaunchQueue
from torchgauge.estimates.terms import Terms, weigh
from torchgauge.estimates.timing import host_seconds, seconds_of, terms_of
from torchgauge.operators.declared import declared_cost, declared_work
from torchgauge.operators.formulas import by_bytes, work_of
from torchgauge.operators.work import Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Event, OpLog

# Calls that move less than this leave the caches as they found them, and are timed with warm ones.
SMALL_CALL_BYTES = 2**16
_EVICTING_BYTES = 2**21
# For what a GPU step leaves on its host, whose processor is unknown.
_HOST_FLOPS_PER_S, _HOST_BYTES_PER_S = 2e11, 1e10


def works_of(log: OpLog) -> list[Work]:
    """The work of each distinct call. A user's formula comes before ours, and bytes are the last resort."""
    works = []
    for at, call in enumerate(log.calls):
        declared = log.declared.get(at) or declared_cost(call)
        works.append(declared_work(call, *declared) if declared else work_of(call) or by_bytes(call))
    return works


def estimated_peak(log: OpLog, device: Device, passes: Sequence[Pass] = EAGER) -> float:
    """The peak of a `PricedStep`, without the cost of timing it."""
    log = after(passes, log)
    return float(held_bytes(log, works_of(log), device).sum(0).max())


@dataclass
class Timeline:
    """Per event, how much longer it makes the step, and how much of that is the host's doing."""

    seconds: list[float]
    host_s: list[float]

    @property
    def total_s(self) -> float:
        return math.fsum(self.seconds)


class PricedStep:
    """A log on a device, after `passes`. `measured` holds kernel times by call, which replace the model's.

    Attributes:
        kernel_s: By call, how long its kernels take. On a GPU that includes the gap after each.
        launched: By event, the kernels, copies and fills that it starts.
        busy_s: By event, how long it holds a GPU's stream.
        issue_s: By event, the seconds of Python, dispatch and launching on a host of speed 1.
    """

    def __init__(
        self,
        log: OpLog,
        device: Device,
        measured: Mapping[int, float] | None = None,
        passes: Sequence[Pass] = EAGER,
    ) -> None:
        log, device = after(passes, log), up_to_date(device)
        self.log, self.device, self.works = log, device, works_of(log)
        self.measured = measured or {}
        terms = [self._terms(*pair) for pair in zip(log.calls, self.works, strict=True)]
        self.kernel_s = [
            self.measured[at] if at in self.measured else seconds_of(each, device)
            for at, each in enumerate(terms)
        ]
        self.call_launches = [each.launches for each in terms]
        self.launched = [self.call_launches[event.call] for event in log.events]
        gap = device.coefficients.get("gap", 0.0) * 1e-6
        self._running_s = [
            max(seconds - gap * launches, seconds / 4)
            for seconds, launches in zip(self.kernel_s, self.call_launches, strict=True)
        ]
        elapsed = [1.0 if at in self.measured else each.elapsed for at, each in enumerate(terms)]
        # A CUDA graph leaves no gaps between its kernels.
        self.busy_s = [
            (self._running_s if event.issued == "graph" else self.kernel_s)[event.call] * elapsed[event.call]
            for event in log.events
        ]
        self.issue_s = self._gpu_issue() if device.backend == "gpu" else self._cpu_issue()
        self._fresh = fresh_bytes(log, self.works, device) if device.backend == "cpu" else []

    @property
    def device_s(self) -> float:
        """The summed time of the step's kernels, copies and fills."""
        return math.fsum(self._running_s[event.call] * event.weight for event in self.log.events)

    @property
    def launches(self) -> int:
        """How many kernels, copies and fills the device runs."""
        return round(sum(self.call_launches[event.call] * event.weight for event in self.log.events))

    def timeline(
        self, kernel_factor: Callable[[int], float] = lambda _: 1.0, host_factor: float = 1.0
    ) -> Timeline:
        factors = [kernel_factor(at) for at in range(len(self.works))]
        if self.device.backend == "cpu":
            return self._inline(factors, host_factor)
        return self._queued(factors, host_factor / (self.device.host_speed or 1.0))

    def _terms(self, call: Call, work: Work) -> Terms:
        if call.place == "host":
            return Terms()
        if call.place == "transfer":
            copied = min(work.read_bytes, work.written_bytes)
            return Terms(serial={"host.transfer": copied, "fixed.kernel": 3e-6, "gap": 1e-6}, launches=1)
        return terms_of(work, self.device, call.tf32)

    def _gpu_issue(self) -> list[float]:
        computing = [
            (work.flops / _HOST_FLOPS_PER_S + work.bytes / _HOST_BYTES_PER_S) * (call.place == "host")
            for call, work in zip(self.log.calls, self.works, strict=True)
        ]
        counted = host_counts(self.log, self.works, self.call_launches, self.device)
        return [
            weigh(counts, self.device.coefficients) + computing[event.call]
            for event, counts in zip(self.log.events, counted, strict=True)
        ]

    def _cpu_issue(self) -> list[float]:
        costs = self.device.coefficients
        return [
            event.entered * costs["host.module"]
            + event.nodes * costs["host.node"]
            + host_seconds(self.works[event.call], self.device)
            for event in self.log.events
        ]

    def _queued(self, factors: list[float], host_factor: float) -> Timeline:
        """One step of many in a row: the host starts it while the GPU may still be busy with the last one."""
        events = [
            (issue * host_factor, busy * factors[event.call], launches, self.log.calls[event.call].waits)
            for event, issue, busy, launches in zip(
                self.log.events, self.issue_s, self.busy_s, self.launched, strict=True
            )
        ]
        if self.log.job and self.log.events:
            played = schedule(self.log, self.device, events, host_factor)
            return Timeline(played.seconds, played.host_s)
        queue, result = LaunchQueue(), Timeline([], [])
        queue.run(events)
        for event, added, (_, busy, _, _) in zip(self.log.events, queue.run(events), events, strict=True):
            result.seconds.append(added * event.weight)
            result.host_s.append(max(0.0, added - busy) * event.weight)
        return result

    def _inline(self, factors: list[float], host_factor: float) -> Timeline:
        """On a CPU everything adds up, with three costs that an operator timed by itself does not show."""
        costs, result = self.device.coefficients, Timeline([], [])
        chill = 0.0
        for event, issue, fresh in zip(self.log.events, self.issue_s, self._fresh, strict=True):
            work = self.works[event.call]
            # A large operator evicts the interpreter, and the next few small ones pay to bring it back.
            chill = max(0.7 * chill, min(1.0, work.bytes / _EVICTING_BYTES))
            cold = (
                chill * costs["host.cold"] * (event.entered + event.nodes + (work.bytes < SMALL_CALL_BYTES))
            )
            host = (issue + cold + fresh * costs["bytes.fresh"]) * host_factor
            kernel = self.kernel_s[event.call] * factors[event.call] + self._cold_reads(event) * host_factor
            result.seconds.append((kernel + host) * event.weight)
            result.host_s.append(host * event.weight)
        return result

    def _cold_reads(self, event: Event) -> float:
        """Operators are timed with their inputs in the cache, where weights and saved tensors are not."""
        cache, work = self.device.cache_bytes, self.works[event.call]
        if work.read_bytes > cache:
            return 0.0
        cold = sum(size * min(1.0, age / cache) ** 2 for size, age in event.ages)
        seconds = min(cold, work.read_bytes) * self.device.coefficients["bytes.cold"]
        # Prefetching hides the wait behind any arithmetic that takes much longer.
        return seconds * min(1.0, 2 * seconds / (self.kernel_s[event.call] or math.inf))
