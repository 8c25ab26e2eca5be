"""A step's memory: the bytes held at each operator, what the allocator reserves, and whether that fits."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from torchgauge.estimates.allocator import SMALLEST_BLOCK
from torchgauge.estimates.demand import USUAL_STEPS
from torchgauge.estimates.requests import Requests, requests_of
from torchgauge.estimates.workspaces import workspaces
from torchgauge.operators.work import Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import ROLES, Allocation, OpLog

# Measured on an H100 and an H200. Smaller cards take less, but load libraries' kernels beside it.
_CONTEXT_BYTES = 651_000_000


def capacity_bytes(device: Device) -> int:
    """What tensors can have: on a GPU what torch sees less its context, and on a CPU most of the memory."""
    if device.backend == "gpu":
        return device.usable_bytes - min(_CONTEXT_BYTES, device.usable_bytes // 8)
    return int(0.95 * device.memory_bytes - min(2**29, 0.05 * device.memory_bytes))


@dataclass
class Footprint:
    """A step within `limit` bytes.

    Attributes:
        allocations: The log's storages, and after them its workspaces.
        sizes: What each of them takes of the device in a warm step, once the allocator has rounded it.
        reserved_bytes: Over the limit if the step runs out of memory, and then what it takes without one.
        setup_bytes: What is reserved before the first step.
        releases: How often the allocator had to give back its cache to stay within the limit.
        requests: None on a CPU, which has no such allocator.
    """

    log: OpLog
    limit: int
    allocations: list[Allocation]
    sizes: list[int]
    reserved_bytes: int = 0
    setup_bytes: int = 0
    releases: int = 0
    requests: Requests | None = None

    @functools.cached_property
    def held(self) -> numpy.ndarray:
        """A row per role and a column per event, with one more for the end of the step."""
        # Floats, since `--fit` may try sizes whose sum is past any integer type.
        changes = numpy.zeros((len(ROLES), len(self.log.events) + 2))
        rows = dict(zip(ROLES, changes, strict=True))
        for each, size in zip(self.allocations, self.sizes, strict=True):
            rows[each.role][max(each.born, 0)] += size
            rows[each.role][max(each.died, each.born)] -= size
        return changes.cumsum(1)[:, :-1]

    @functools.cached_property
    def peak_at(self) -> int:
        return int(self.held.sum(0).argmax())

    @property
    def peak_bytes(self) -> int:
        return sum(map(int, self.held[:, self.peak_at]))

    @property
    def overflow_step(self) -> int | None:
        """The number of the step in which growth fills the device."""
        if not (growth := self.log.growth_bytes) or self.reserved_bytes > self.limit:
            return None
        room = (self.limit - self.peak_bytes) // max(growth, SMALLEST_BLOCK if self.requests else 1)
        return self.log.earlier_steps + self.log.period + room + 1

    def fits(self, steps: int = USUAL_STEPS) -> bool:
        return self.reserved_bytes <= self.limit and (self.overflow_step or steps + 1) > steps


def footprint(log: OpLog, works: Sequence[Work], device: Device, margin: float = 0.0) -> Footprint:
    """`margin` is the share of the device's capacity to leave free."""
    allocations = [*log.storages, *workspaces(log, works, device)]
    limit = int(capacity_bytes(device) * (1 - margin))
    if device.backend == "cpu":
        result = Footprint(log, limit, allocations, [each.nbytes for each in allocations])
        result.reserved_bytes = result.peak_bytes
        return result
    requests = requests_of(log, allocations)
    replayed = requests.replay(limit) or requests.replay()
    assert replayed is not None
    sizes = replayed.granted[: len(allocations)]
    return Footprint(
        log, limit, allocations, sizes, replayed.reserved_bytes, replayed.setup_bytes, replayed.releases,
        requests,
    )  # fmt: skip


def held_bytes(log: OpLog, works: Sequence[Work], device: Device) -> numpy.ndarray:
    """`Footprint.held`."""
    return footprint(log, works, device).held
