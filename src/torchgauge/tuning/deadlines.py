"""Workers that stop at a deadline, however many requests they get."""

import math
import time
from typing import Any

from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.base import Failure
from torchgauge.workers.handle import Worker, WorkerError


def timeout_until(ends: float, usual_s: float | None) -> float:
    """How long a request may take now."""
    if (left_s := ends - time.monotonic()) <= 0:
        raise WorkerError(Failure("timeout", "the time ran out"))
    return min(usual_s or math.inf, left_s)


class LimitedStage(WorkerStage):
    """No process starts after `ends`, and no request outlasts it or `usual_s`."""

    ends: float
    usual_s: float | None

    def open(self, *args: Any, **kwargs: Any) -> Any:
        return self._limited(super().open, *args, **kwargs)

    def open_witness(self, *args: Any) -> Any:
        return self._limited(super().open_witness, *args)

    def open_meter(self, *args: Any) -> Any:
        return self._limited(super().open_meter, *args)

    def _limited(self, start: Any, *args: Any, **kwargs: Any) -> Worker[Any]:
        self.launcher.timeout_s = timeout_until(self.ends, self.usual_s)
        worker: Worker[Any] = start(*args, **kwargs)
        worker.timeout_s, worker.limit = self.usual_s, lambda: timeout_until(self.ends, self.usual_s)
        return worker
