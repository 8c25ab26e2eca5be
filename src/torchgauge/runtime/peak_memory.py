"""A step's peak tensor memory. On the CPU this needs the profiler, so it gets a process that never times."""

from contextlib import ExitStack

import torch

from torchgauge._torch.allocations import Allocations
from torchgauge.runtime import machine
from torchgauge.runtime.timing import Timer, open_timer
from torchgauge.workloads.sources import Case


class PeakMeter:
    """Sets a case up; after some calls of `warm`, `measure` gives the peak of the next call."""

    def __init__(self, case: Case, device_name: str, on_accelerator: bool) -> None:
        self._allocations, self._tracking = Allocations(), ExitStack()
        self._on_accelerator = on_accelerator
        if not on_accelerator:
            self._tracking.enter_context(self._allocations.tracking())
        self._timer = open_timer(case, device_name)

    def warm(self) -> None:
        self._timer.advance(1)

    def measure(self) -> int | None:
        if self._on_accelerator:
            return accelerator_peak(self._timer)
        with self._tracking:
            self._allocations.start_peak()
            self._timer.advance(1)
        return self._allocations.peak_bytes

    def finish(self) -> None:
        self._timer.finish()


def accelerator_peak(timer: Timer) -> int | None:
    """The peak of one more call by the devices' own counters, where they have them."""
    devices = machine.devices_in_use(timer.device)
    module = torch.get_device_module(devices[0]) if devices else None
    if module is None or not hasattr(module, "max_memory_allocated"):
        return None
    for device in devices:
        module.reset_peak_memory_stats(device)
    timer.advance(1)
    return sum(module.max_memory_allocated(device) for device in devices)
