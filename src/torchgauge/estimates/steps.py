"""From the times of operators to the time of a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchgauge.estimates.memory import fresh_bytes, held_bytes
from torchgauge.estimates.passes import EAGER, Pass, after
from torchgauge.estimates.timing import host_seconds, kernel_seconds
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
    """A log on a device, after `passes`. `measured` holds kernel times by call, which replace the model's."""

    def __init__(
        self,
        log: OpLog,
        device: Device,
        measured: Mapping[int, float] | None = None,
        passes: Sequence[Pass] = EAGER,
    ) -> None:
        log = after(passes, log)
        self.log, self.device, self.works = log, device, works_of(log)
        self.measured = measured or {}
        pairs = list(zip(log.calls, self.works, strict=True))
        self.kernel_s = [
            self.measured[at] if at in self.measured else self._kernel(*pair) for at, pair in enumerate(pairs)
        ]
        self.dispatch_s = [self._dispatch(*pair) for pair in pairs]
        costs = device.coefficients
        self.issue_s = [
            event.entered * costs["host.module"]
            + event.nodes * costs["host.node"]
            + self.dispatch_s[event.call]
            for event in log.events
        ]
        self._fresh = fresh_bytes(log, self.works, device) if device.backend == "cpu" else []

    @property
    def device_s(self) -> float:
        """The summed time of the step's kernels, copies and fills."""
        return math.fsum(self.kernel_s[event.call] * event.weight for event in self.log.events)

    @property
    def launches(self) -> int:
        """How many kernels, copies and fills the device runs."""
        return round(
            sum(
                self.works[event.call].kernels * event.weight
                for event in self.log.events
                if self.kernel_s[event.call]
            )
        )

    def timeline(
        self, kernel_factor: Callable[[int], float] = lambda _: 1.0, host_factor: float = 1.0
    ) -> Timeline:
        kernels = [seconds * kernel_factor(at) for at, seconds in enumerate(self.kernel_s)]
        if self.device.backend == "cpu":
            return self._inline(kernels, host_factor)
        return self._queued(kernels, host_factor / (self.device.host_speed or 1.0))

    def _kernel(self, call: Call, work: Work) -> float:
        if call.place == "host":
            return 0.0
        if call.place == "transfer":
            return min(work.read_bytes, work.written_bytes) * self.device.coefficients["host.transfer"]
        return kernel_seconds(work, self.device, call.tf32)

    def _dispatch(self, call: Call, work: Work) -> float:
        if call.place != "host":
            return host_seconds(work, self.device)
        computing = work.flops / _HOST_FLOPS_PER_S + work.bytes / _HOST_BYTES_PER_S
        return self.device.coefficients["host.view"] * work.tensors + computing

    def _queued(self, kernels: list[float], host_factor: float) -> Timeline:
        """The host runs ahead of the GPU, so a step takes as long as whichever of them is behind."""
        costs, result = self.device.coefficients, Timeline([], [])
        host = device = now = 0.0
        for event in self.log.events:
            python = event.entered * costs["host.module"] + event.nodes * costs["host.node"]
            host += (python + self.dispatch_s[event.call]) * host_factor
            if kernel := kernels[event.call]:
                device = max(device, host) + kernel
            if self.log.calls[event.call].waits:
                host = max(device, host) + costs["host.wait"] * host_factor
            added, now = max(host, device) - now, max(host, device)
            result.seconds.append(added * event.weight)
            result.host_s.append(max(0.0, added - kernel) * event.weight)
        return result

    def _inline(self, kernels: list[float], host_factor: float) -> Timeline:
        """On a CPU everything adds up, with three costs that an operator timed by itself does not show."""
        costs, result = self.device.coefficients, Timeline([], [])
        chill = 0.0
        for event, fresh in zip(self.log.events, self._fresh, strict=True):
            work = self.works[event.call]
            python = event.entered * costs["host.module"] + event.nodes * costs["host.node"]
            python += self.dispatch_s[event.call]
            # A large operator evicts the interpreter, and the next few small ones pay to bring it back.
            chill = max(0.7 * chill, min(1.0, work.bytes / _EVICTING_BYTES))
            python += (
                chill * costs["host.cold"] * (event.entered + event.nodes + (work.bytes < SMALL_CALL_BYTES))
            )
            host = (python + fresh * costs["bytes.fresh"]) * host_factor
            result.seconds.append(
                (kernels[event.call] + self._cold_reads(event) * host_factor + host) * event.weight
            )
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
