"""Workers that stop at a deadline, however many requests they get."""

import math
import time
from typing import Any

from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.base import Failure
from torchgauge.workers.handle import Worker, WorkerError
from torchgauge.workers.remote import Attributes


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

    def learn_from(self, runner: Any) -> float:
        runner.worker.timeout_s = self.usual_s
        return super().learn_from(runner.worker)

    def _limited(self, start: Any, *args: Any, **kwargs: Any) -> "_Limited":
        self.launcher.timeout_s = timeout_until(self.ends, self.usual_s)
        return _Limited(start(*args, **kwargs), self)


class _Limited:
    def __init__(self, worker: Worker[Any], stage: LimitedStage) -> None:
        self.worker, self._stage = worker, stage
        self.suspend, self.close = worker.suspend, worker.close
        self.remote = Attributes(lambda name: lambda *args, **kwargs: self._ask(name, *args, **kwargs))

    def _ask(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ends, usual_s = self._stage.ends, self._stage.usual_s
        # A setup gets to clean up even when it is late.
        self.worker.timeout_s = usual_s if name == "finish" else timeout_until(ends, usual_s)
        return getattr(self.worker.remote, name)(*args, **kwargs)
