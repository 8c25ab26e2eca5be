"""`tg.profiling`"""

import os
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Self

import torch
from msgspec.structs import replace

from torchgauge._torch.profiler import argument_count
from torchgauge._torch.settings import numeric_settings
from torchgauge.errors import InputError
from torchgauge.explain import advising, findings
from torchgauge.explain.captures import cost_factor
from torchgauge.explain.profiling import some_steps
from torchgauge.explain.recording.capture import Capture, event_costs, refuse_second_profiler
from torchgauge.explain.recording.heap import holes_for_records
from torchgauge.explain.tables import Analysis, Pricing, ran_nothing
from torchgauge.operators.declared import declared_cost
from torchgauge.operators.naming import ModuleNames, living_models
from torchgauge.records.atomic import check_writable, write_atomically
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import Detail, ProfileOptions, ProfileRecord, ProfileResult, check_count
from torchgauge.traces.model import Trace, load
from torchgauge.traces.steps import Steps, find_steps
from torchgauge.workers import machine


class Profiling:
    """Profile a loop of your own. Call `step()` at the end of each iteration, and read `record` afterwards.

        with tg.profiling(model, warmup=5, steps=10) as p:
            for batch in loader:
                train(batch)
                p.step()
        print(p.record)

    Args:
        models: The modules under whose class names all others are named. By default, all that exist.
        warmup: Steps to run before the capture. All but the first give the time without the profiler.
        steps: The most steps to capture, or None for all.
        trace: A file in which to keep the Chrome trace.
        limits: The device to hold rates against; by default this machine's calibration, or its GPU.
    """

    def __init__(
        self,
        *models: torch.nn.Module,
        warmup: int = 0,
        steps: int | None = 100,
        shapes: bool = True,
        stacks: bool = False,
        memory: bool = False,
        trace: str | os.PathLike[str] | None = None,
        limits: str | None = None,
    ) -> None:
        for model in models:
            if not isinstance(model, torch.nn.Module):
                raise InputError(f"tg.profiling takes modules, or nothing, and not a {type(model).__name__}")
        check_count("warmup", warmup, 0)
        self._options = ProfileOptions(detail=Detail(bool(shapes), bool(stacks), bool(memory)), steps=steps)
        if trace is not None:
            check_writable(trace)
        self._models, self._warmup, self._keep, self._limits = models, warmup or 0, trace, limits
        self._entered = self._inside = False
        self._capture: Capture | None = None
        self._recording = False
        self._count = 0
        self._before: list[float] = []
        self._after: list[float] = []
        self._record: ProfileRecord | None = None

    @property
    def record(self) -> ProfileRecord:
        """What `tg.profile` would give, with one result."""
        if self._record is None:
            raise InputError("there is a record only after the `with` block has ended without an error")
        return self._record

    def __enter__(self) -> Self:
        if self._entered:
            raise InputError("a tg.profiling runs once; make another")
        refuse_second_profiler()
        tensors = (tensor for model in self._models for tensor in model.parameters())
        self._device = next(
            (t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu")
        )
        self._device = next(iter(machine.devices_in_use(self._device)), self._device)
        self._environment = machine.environment(str(self._device))
        self._known, self._findings = findings.find_limits(self._limits, self._environment)
        self._entered = self._inside = True
        self._advance()
        return self

    def step(self) -> None:
        """End one step, and begin the next."""
        if not self._inside:
            raise InputError("step() belongs inside the `with` block")
        if self._recording and self._capture:
            self._capture.end_step()
        else:
            self._synchronize()
            (self._after if self._capture else self._before).append(time.perf_counter() - self._began)
        self._count += 1
        self._advance()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._inside = False
        if self._recording and self._capture:
            self._capture.stop()
        if kind is not None:
            return
        if self._capture is None:
            raise InputError(
                f"nothing was captured: the loop ended after {self._count} of {self._warmup} warm-up steps"
            )
        with tempfile.TemporaryDirectory(prefix="torchgauge-") as folder:
            self._capture.export(path := Path(folder, "trace.json"))
            self._capture = None
            if self._keep is not None:
                write_atomically(self._keep, path.read_bytes())
            self._record = self._analyse(load(path, inputs=self._options.detail.shapes))

    def _advance(self) -> None:
        if self._count == self._warmup:
            devices, detail = machine.devices_in_use(self._device), self._options.detail
            self._fences = holes_for_records()
            self._costs = event_costs(devices, detail)
            self._names = ModuleNames(self._models, living_models())
            self._capture = Capture(devices, detail, self._names)
            self._recording = True
        elif self._recording and self._capture and self._count - self._warmup == self._options.steps:
            self._recording = False
            self._capture.stop()
        if self._recording and self._capture:
            self._capture.begin_step()
        else:
            self._synchronize()
            self._began = time.perf_counter()

    def _synchronize(self) -> None:
        for device in machine.devices_in_use(self._device):
            torch.accelerator.synchronize(device)

    def _analyse(self, trace: Trace) -> ProfileRecord:
        analysis = Analysis(trace, self._steps(trace), self._costs)
        if analysis.is_empty:
            raise InputError(f"{findings.EMPTY}; run the model inside the `with` block, in this thread")
        name = type(self._models[0]).__name__ if self._models else "loop"
        result = ProfileResult(workload=name, point={}, variant={}, status="ok")
        # The first step of a process is slow, and so is the one that follows a capture.
        outside = self._before[1:] or self._after[1:] or self._after
        factor, breakdown = 1.0, analysis.breakdown
        if outside:
            result.step_us = 1e6 * median(outside)
            by_step = breakdown.us.sum(axis=0).tolist()
            result.distortion = fmean(by_step) / result.step_us
            factor = cost_factor(
                float(breakdown.cost_us.sum()), result.step_us, median(by_step) / result.step_us
            )
        prices = Pricing(declared_cost, argument_count, self._known, numeric_settings())
        analysis.fill(result, self._options.detail, prices, factor, self._names.classes)
        result.trace_file = None if self._keep is None else Path(self._keep).name
        if not self._before[1:]:
            result.findings.append(_no_steps_before(bool(outside)))
        if breakdown.regions:
            result.findings.append(findings.compiled_modules())
        result.findings += findings.about_result(result)
        advising.advise(result, analysis)
        return ProfileRecord(
            target=name,
            environment=self._environment,
            options=replace(self._options, steps=result.steps),
            limits=findings.limits_of(self._known),
            findings=self._findings if self._options.detail.shapes else [],
            results=[result],
        )

    def _steps(self, trace: Trace) -> Steps:
        """What follows the last `step()` is no step, unless the loop calls it first thing or never."""
        if not trace.events.named("ProfilerStep#").any():
            raise InputError("the capture is empty: another profiler took over inside the `with` block")
        steps = find_steps(trace, "ProfilerStep#")
        ended = min(self._count - self._warmup, len(steps))
        if not ended:
            return steps
        if len(steps) > 1 and ran_nothing(trace, steps.of(trace) == 0):
            return some_steps(steps, range(1, len(steps)))
        return some_steps(steps, range(ended))


profiling = Profiling


def _no_steps_before(timed_after: bool) -> Finding:
    advice = "Pass warmup=5 or so: those steps are timed, and keep first-call costs out of the capture."
    if timed_after:
        message = "The time without the profiler is that of steps after the capture, which can stay slower."
        return Code.TIMED_AFTER_CAPTURE.info(message, advice)
    message = "No step was timed outside the capture, so the profiler's distortion is not known."
    return Code.NO_UNPROFILED_TIME.info(message, advice)
