"""Estimating a target's cases: a capture per back end, priced for each device."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from msgspec.structs import replace

from torchgauge.estimates.capturing import captured, session
from torchgauge.estimates.demand import Commission
from torchgauge.estimates.memory import Footprint, footprint
from torchgauge.estimates.operator_times import OperatorTimes
from torchgauge.estimates.passes import EAGER, after
from torchgauge.estimates.search import by_scaling, largest_that_fits, needed_bytes
from torchgauge.estimates.steps import PricedStep, works_of
from torchgauge.estimates.summary import summarize
from torchgauge.measure.measurements import Measured
from torchgauge.measure.points import metered_peak
from torchgauge.measure.rounds import time_rounds
from torchgauge.measure.warmup import pilot
from torchgauge.measure.worker_stage import WorkerStage
from torchgauge.records.device import Device
from torchgauge.records.environment import Environment
from torchgauge.records.estimate import Check, Estimate, Fit, Method
from torchgauge.records.findings import Code
from torchgauge.records.job import Job
from torchgauge.records.oplog import Backend, Call, OpLog
from torchgauge.records.options import Options
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

_CHECK_S = 2.0
# Of a host's free memory. A process needs more than its tensors, and running out harms other programs.
_CHECK_SHARE = 0.8
_USUAL_TRIES = 4


@dataclass(frozen=True)
class Destination:
    """A device to price for, by the name that the user gave. `local` describes it if it is here."""

    label: str
    device: Device
    local: Environment | None = None
    job: Job | None = None


class Estimator:
    """Works on one case at a time, and keeps that case's logs for all the devices that ask."""

    def __init__(
        self,
        launcher: Launcher,
        targets: Sequence[Destination],
        method: Method,
        check: bool,
        demand: Commission | None = None,
    ) -> None:
        self._demand = demand or Commission()
        self._launcher, self._targets, self._method, self._checks = launcher, targets, method, check
        self._pretended = {target.device.backend: target.device for target in reversed(targets)}
        self._logs: dict[tuple[Backend, Job | None, str], OpLog | Skip | WorkerError] = {}

    def estimate(
        self, case: Case, fit: str | None = None, progress: Callable[[str, float], None] = lambda *_: None
    ) -> list[Estimate]:
        """`progress` is told of each size that a search tries, and of the share of this case that is done."""
        self._logs.clear()
        if not fit:
            return [self._result(case, each) for each in self._targets]

        def searched(at: int) -> Estimate:
            def report(what: str, done: float) -> None:
                progress(f"{case.workload}: {what}", (at + done) / len(self._targets))

            return self._fitted(case, self._targets[at], fit, report)

        return list(map(searched, range(len(self._targets))))

    def _result(self, case: Case, target: Destination, margin: float = 0.0) -> Estimate:
        blank = Estimate(
            workload=case.workload, point=case.point, variant=case.variant, device=target.label, status="ok"
        )
        blank.ranks = (target.job and target.job.ranks) or 1
        try:
            log, measured = self._log(case, target), None
            if self._method == "operators":
                assert target.local
                timer = functools.partial(self._time, case, target.device.backend, target.local.device)
                measured, blank.findings = OperatorTimes(target.local, target.device).measure(log, timer)
        except Skip as skip:
            return replace(blank, status="skipped", findings=[Code.SKIPPED.info(str(skip), "")])
        except WorkerError as error:
            return replace(blank, status="failed", findings=[error.failure.finding()])
        result = summarize(PricedStep(log, target.device, measured), blank, self._demand.steps(log), margin)
        result = self._demand.billed(result)
        if target.device is self._pretended[target.device.backend]:
            result.findings = [each for each in result.findings if each.code != Code.ASKED_ABOUT_GPU]
        if self._checks and target.local:
            self._check(case, target.local.device, result)
        return result

    def _time(self, case: Case, backend: Backend, device_name: str, calls: list[Call]) -> list[float | str]:
        with self._launcher.host(session.Captures, self._pretended[backend]) as worker:
            return worker.remote.time(case.source, calls, device_name)

    def _log(self, case: Case, target: Destination) -> OpLog:
        backend = target.device.backend
        key = backend, target.job, repr((case.point, case.variant))
        if key not in self._logs:
            try:
                made = captured(self._launcher, case, self._pretended[backend], target.job)
                self._logs[key] = self._demand.applied(made)
            except (Skip, WorkerError) as error:
                self._logs[key] = error
        if isinstance(log := self._logs[key], Exception):
            raise log
        return log

    def _fitted(
        self, case: Case, target: Destination, axis: str, progress: Callable[[str, float], None]
    ) -> Estimate:
        """The estimate at the largest value of `axis` that fits."""
        device, labels = target.device, case.point | case.variant
        if axis not in labels:
            return self._result(case, target)
        faults: dict[int, str] = {}
        known: dict[int, Footprint] = {}
        demand = self._demand

        def sized(size: int) -> Case:
            side = "point" if axis in case.point else "variant"
            return replace(case, **{side: getattr(case, side) | {axis: size}})

        @functools.cache
        def peak_at(size: int) -> float:
            tries = len(known) + len(faults)
            progress(f"trying {axis}={size} on {target.label}", tries / max(_USUAL_TRIES + 1, tries + 2))
            try:
                log = after(EAGER, self._log(sized(size), target))
            except (Skip, WorkerError) as error:
                faults[size] = (
                    error.failure.message if isinstance(error, WorkerError) else f"skipped: {error}"
                )
                return math.inf
            known[size] = footprint(log, works_of(log), device, demand.margin)
            return needed_bytes(known[size], demand.steps(log))

        def foresight(size: int) -> Callable[[int], bool] | None:
            return by_scaling(known, size, demand.steps(known[size].log))

        start: Any = labels[axis]
        if peak_at(start) == math.inf:
            return self._result(case, target)
        largest = largest_that_fits(peak_at, known[start].limit, start, foresight)
        result = self._result(sized(largest or start), target, demand.margin if largest else 0.0)
        result.fit = Fit(axis, largest or None, margin=demand.margin)
        if largest and (beyond := known.get(largest + 1)):
            result.fit.next_peak_bytes, result.fit.next_reserved_bytes = (
                beyond.peak_bytes,
                beyond.reserved_bytes,
            )
        if not largest:
            message = (
                f"Peak memory does not grow with {axis}."
                if largest is None
                else f"No value of {axis} fits with {demand.margin:.0%} of the memory left free."
            )
            result.findings.insert(0, Code.NO_LARGEST.warning(message, "Try another axis or device."))
        elif largest + 1 in faults:
            message = (
                f"The search ended at an error, not for lack of memory: {axis}={largest + 1} gives "
                f"{faults[largest + 1]}"
            )
            advice = "A larger value may fit if the workload accepts only some, such as multiples of 8."
            result.findings.insert(0, Code.FIT_CUT_SHORT.warning(message, advice))
        return result

    def _check(self, case: Case, device_name: str, result: Estimate) -> None:
        free = _CHECK_SHARE * psutil.virtual_memory().available if device_name == "cpu" else math.inf
        if not result.fits or (result.peak_bytes or 0) > free:
            reason = "it would take nearly all the memory that is free" if result.fits else "it does not fit"
            result.findings.append(
                Code.NOT_CHECKED.warning(f"The step was not run, as {reason}.", "Check a smaller size.")
            )
            return
        try:
            seconds, peak = run_for_real(self._launcher, case, device_name)
            result.check = Check(seconds, (result.step_s or 0) / seconds - 1)
            if peak:
                result.check.measured_peak_bytes, result.check.peak_error = (
                    peak,
                    (result.peak_bytes or 0) / peak - 1,
                )
        except (Skip, WorkerError) as error:
            reason = error.failure.message if isinstance(error, WorkerError) else str(error)
            evidence = {"traceback": error.failure.traceback} if isinstance(error, WorkerError) else {}
            advice = "`torchgauge bench` shows the same failure in full."
            result.findings.append(
                Code.NOT_CHECKED.warning(f"The real run failed: {reason}", advice, evidence)
            )


def run_for_real(
    launcher: Launcher, case: Case, device: str, budget_s: float = _CHECK_S
) -> tuple[float, int | None]:
    """The step's median time and peak memory, measured as `bench` does."""
    options = Options(device=device, budget_s=budget_s, rounds=2, warmup_s=0.0, max_warmup_s=1.0)
    with WorkerStage(launcher, [case], options) as stage:
        measured = Measured(pilot=pilot(stage, 0, options))
        time_rounds(stage, [measured], options)
        if not measured.running:
            raise WorkerError(measured.failure) if measured.failure else Skip(measured.skipped)
        seconds = statistics.median(block.seconds for each in measured.rounds for block in each)
        return seconds, measured.peak_bytes or metered_peak(stage, 0, measured)
