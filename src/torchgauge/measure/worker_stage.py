"""The stage on which every variant has a process of its own."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.stage import Runner, ending
from torchgauge.records.base import Failure
from torchgauge.records.options import Options
from torchgauge.workers import load, remote
from torchgauge.workers.handle import Worker, WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

if TYPE_CHECKING:
    from torchgauge.measure import peak_memory, reference, timing
    from torchgauge.measure.checks import witness
else:
    peak_memory = remote.module("torchgauge.measure.peak_memory")
    reference = remote.module("torchgauge.measure.reference")
    timing = remote.module("torchgauge.measure.timing")
    witness = remote.module("torchgauge.measure.checks.witness")

_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP) error|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS|device-side assert|AcceleratorError"
)
_FEWEST_CALLS, _LOOKING_S = 3, 5.0


class WorkerStage:
    """Leaving the context removes the outputs that were kept."""

    restarts = True
    others_cpu_s = staticmethod(load.others_cpu_s)
    available_bytes = staticmethod(load.available_bytes)

    def __init__(self, launcher: Launcher, cases: list[Case], options: Options) -> None:
        launcher.preload(peak_memory.PeakMeter, reference.Reference, witness.Witness)
        self.launcher, self.cases, self._options = launcher, cases, options
        self.folder = tempfile.mkdtemp(dir=launcher.scratch)
        self.cores, self.clock = len(load.usable_cpus()), launcher.clock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def open(self, variant: int, untouched: bool = False) -> "Worker[timing.Timer]":
        options, case = self._options, self.cases[variant]
        fresh = untouched or options.fresh_allocator
        return self.launcher.host(timing.open_timer, case, options.device, options.cold, fresh)

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> "Worker[witness.Witness]":
        case, device = self.cases[variant], self._options.device
        return self.launcher.host(witness.open_witness, case, device, conditions, trains, compiled_draws)

    def open_meter(self, variant: int, on_accelerator: bool) -> "Worker[peak_memory.PeakMeter]":
        return self.launcher.host(
            peak_memory.PeakMeter, self.cases[variant], self._options.device, on_accelerator
        )

    def open_reference(self, device: str) -> "Worker[reference.Reference] | None":
        with suppress(WorkerError):
            worker = self.launcher.host(reference.Reference, device)
            worker.suspend()
            return worker
        return None

    def side_by_side(self, tasks: Sequence[Callable[[], object]], width: int) -> None:
        self.launcher.side_by_side(tasks, width)

    def learn_from(self, runner: Runner[Any]) -> float:
        assert isinstance(runner, Worker)
        self.launcher.learn_imports(runner)
        return runner.spared_s

    def try_setup(self, variant: int) -> None:
        """Raise now any `InputError` that the setup has in store. Other faults will be the case's result."""
        with suppress(WorkerError, Skip), ending(self.open(variant)):
            pass

    def located(self, variant: int, failure: Failure) -> Failure:
        """A GPU reports an error later and elsewhere. With launches blocking, it comes where it is made."""
        if failure.cause != "exception" or not _DEVICE_ERROR.search(failure.message):
            return failure
        try:
            with self.launcher.host(
                timing.open_blocking, self.cases[variant], self._options.device
            ) as worker:
                calls, end = 0, time.monotonic() + _LOOKING_S
                while (calls := calls + 1) <= _FEWEST_CALLS or time.monotonic() < end:
                    worker.remote.block(1)
        except Skip:
            pass
        except WorkerError as error:
            if _DEVICE_ERROR.search(error.failure.message):
                note = "Found by running again with CUDA_LAUNCH_BLOCKING=1. It first surfaced as:"
                return Failure(
                    "exception",
                    error.failure.message,
                    f"{error.failure.traceback}\n\n{note}\n{failure.message}",
                )
        return failure
