"""A step's peak tensor memory. On the CPU this needs the profiler, so it gets a process that never times."""

import gc
from contextlib import ExitStack

from torchgauge._torch.allocations import Allocations
from torchgauge.measure.timing import open_timer
from torchgauge.workloads.sources import Case


class PeakMeter:
    """Sets a case up; after some calls of `warm`, `measure` gives the peak of the next call."""

    def __init__(self, case: Case, device_name: str, on_accelerator: bool) -> None:
        self._allocations, self._tracking = Allocations(), ExitStack()
        self._on_accelerator = on_accelerator
        if not on_accelerator:
            self._tracking.enter_context(self._allocations.tracking())
        self._timer = open_timer(case, device_name)
        gc.collect()  # a model that setup has dropped may be held by a cycle

    def warm(self) -> None:
        self._timer.advance(1)

    def measure(self) -> int | None:
        if self._on_accelerator:
            return self._timer.accelerator_peak()
        with self._tracking:
            self._allocations.start_peak()
            self._timer.advance(1)
        return self._allocations.peak_bytes

    def finish(self) -> None:
        self._timer.finish()
