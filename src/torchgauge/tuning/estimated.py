"""Judging candidates by their estimates, for a GPU that is not here."""

import math
import time

from msgspec.structs import replace

from torchgauge.estimates.capturing import captured
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.bench import Interval
from torchgauge.records.device import Device
from torchgauge.records.estimate import Estimate
from torchgauge.records.oplog import OpLog
from torchgauge.tuning import survey
from torchgauge.tuning.judging import Candidate, Confirmed
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

# A smaller gain is within what the estimates of two ways to run one step get wrong.
_RESOLUTION = 1.04


class Estimated:
    """A `Judge`. It runs nothing, and so approves every answer."""

    runs = False

    def __init__(self, launcher: Launcher, case: Case, device: Device, time_s: float) -> None:
        self._launcher, self._case, self.device = launcher, case, device
        self._ends = time.monotonic() + time_s
        self._logs: dict[Candidate, OpLog] = {}
        self._estimates: dict[Candidate, Estimate] = {}

    def spare_s(self) -> float:
        return self._ends - time.monotonic()

    def start(self, baseline: Candidate) -> survey.Survey | None:
        self._baseline = baseline
        if not (log := self.log(baseline)):
            return None
        return survey.of_estimate(PricedStep(log, self.device), self._case.source.script is not None)

    def race(self, leader: Candidate, rivals: list[Candidate]) -> dict[Candidate, Interval]:
        ours = self._estimates[leader].step_s or 0.0
        ratios = {each: ours / step_s for each in rivals if self.log(each) and (step_s := self._step_s(each))}
        return {
            each: Interval(ratio, ratio / _RESOLUTION, ratio * _RESOLUTION) for each, ratio in ratios.items()
        }

    def approve(self, candidate: Candidate) -> bool:
        return True

    def peak(self, candidate: Candidate) -> int | None:
        return candidate.peak_bytes if self.log(candidate) else None

    def log(self, candidate: Candidate) -> OpLog | None:
        if candidate not in self._logs and not candidate.fault:
            self._capture(candidate)
        return self._logs.get(candidate)

    def confirm(self, winner: Candidate) -> Confirmed:
        before, after = self._estimates[self._baseline], self._estimates[winner]
        if winner is self._baseline or not (before.step_s and after.step_s):
            return Confirmed(Interval(1.0, 1.0, 1.0), False, before.step_s, findings=before.findings)
        ratio, spread = before.step_s / after.step_s, math.exp(math.hypot(_spread(before), _spread(after)))
        speedup = Interval(ratio, ratio / spread, ratio * spread)
        return Confirmed(speedup, ratio > _RESOLUTION, before.step_s, findings=after.findings)

    def _step_s(self, candidate: Candidate) -> float | None:
        return self._estimates[candidate].step_s

    def _capture(self, candidate: Candidate) -> None:
        case = replace(self._case, transforms=candidate.transforms)
        if self._logs and self.spare_s() <= 0:
            return candidate.refuse("out_of_time", "the time ran out")
        usual_s = self._launcher.timeout_s
        self._launcher.timeout_s = min(usual_s or math.inf, max(self.spare_s(), 1.0))
        try:
            log = captured(self._launcher, case, self.device)
        except Skip as skip:
            return candidate.refuse("not_tried", str(skip))
        except WorkerError as error:
            if self.spare_s() <= 0:
                return candidate.refuse("out_of_time", "the time ran out")
            candidate.findings = [error.failure.finding()]
            return candidate.refuse("failed", error.failure.message)
        finally:
            self._launcher.timeout_s = usual_s
        if candidate.compiles and all(event.issued == "eager" for event in log.events):
            return candidate.refuse("not_tried", "the estimate could not follow the compiler here")
        blank = Estimate(
            workload=case.workload,
            point=case.point,
            variant=case.variant,
            device=self.device.key,
            status="ok",
        )
        self._logs[candidate] = log
        self._estimates[candidate] = estimate = summarize(PricedStep(log, self.device), blank)
        candidate.peak_bytes = estimate.reserved_bytes or estimate.peak_bytes
        return None


def _spread(estimate: Estimate) -> float:
    return math.log(estimate.high_s / estimate.low_s) / 2 if estimate.high_s and estimate.low_s else 0.0
