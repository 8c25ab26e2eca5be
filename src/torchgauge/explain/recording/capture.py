"""One run of torch's profiler with our marks in it, and what recording an event costs."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torchgauge._torch import profiler
from torchgauge.errors import InputError
from torchgauge.explain.recording.marks import marking_modules
from torchgauge.explain.roles import RECOMPUTATION
from torchgauge.operators.naming import ModuleNames
from torchgauge.records.profile import Detail, EventCosts

_PROBE_CALLS, _PROBE_REPEATS, _LEAST_EVENT_US = 25, 11, 0.1


def device_activities(devices: list[torch.device]) -> list[ProfilerActivity]:
    """The activities of these devices that this torch can record."""
    kinds = (getattr(ProfilerActivity, kind.upper(), None) for kind in {each.type for each in devices})
    return [kind for kind in kinds if kind is not None and kind in torch.profiler.supported_activities()]


def refuse_second_profiler() -> None:
    if profiler.is_profiling():
        raise InputError("another profiler is running, and torch allows one at a time; stop it first")


@contextmanager
def quietly() -> Iterator[None]:
    """Starting a profiler warns of schedules and deprecations that do not concern our callers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Capture:
    """Records from construction until `stop`. Without `marks`, modules are not tracked."""

    def __init__(self, devices: list[torch.device], detail: Detail, marks: ModuleNames | None) -> None:
        refuse_second_profiler()
        self._devices, self._steps = devices, 0
        self._step: Any = None
        self.profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *device_activities(devices)],
            record_shapes=detail.shapes,
            with_stack=detail.stacks,
            profile_memory=detail.memory,
        )
        with ExitStack() as stack:
            with quietly():
                stack.enter_context(self.profiler)
            if marks:
                stack.enter_context(marking_modules(marks))
            stack.enter_context(profiler.marking_recomputation(RECOMPUTATION))
            stack.enter_context(profiler.recording_custom_operators())
            stack.enter_context(profiler.marking_fused_kernels(detail.shapes))
            self._running = stack.pop_all()

    def begin_step(self) -> None:
        self._step = profiler.open_range(f"ProfilerStep#{self._steps}")

    def end_step(self) -> None:
        profiler.close_range(self._step)
        self._step = None
        self._steps += 1

    def synchronize(self) -> None:
        for device in self._devices:
            torch.accelerator.synchronize(device)

    def stop(self) -> None:
        with self._running:
            if self._step is not None:
                self.end_step()
            self.synchronize()

    def export(self, path: Path) -> None:
        """Write the Chrome trace. Kineto only logs a failure, so look for the file."""
        path.unlink(missing_ok=True)
        try:
            self.profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            raise InputError(f"the profiler could not write its trace to {path.parent}: {error}") from None
        if not path.is_file() or not path.stat().st_size:
            raise InputError(f"the profiler wrote no trace to {path.parent}; is the disk full?")


def event_costs(devices: list[torch.device], detail: Detail) -> EventCosts:
    """Time an operator and a module that do next to nothing, recorded and not in turn."""
    x, module, unmarked = torch.zeros(1, device="cpu"), torch.nn.Identity(), torch.nn.Module.__call__
    capture = Capture(devices, detail, ModuleNames())
    try:
        operator_us = max(_added_us(lambda: torch.add(x, x), lambda: torch.add(x, x)), _LEAST_EVENT_US)
        mark_us = _added_us(lambda: unmarked(module, x), lambda: module(x))
        _call_us(x.resolve_conj)
    finally:
        capture.stop()
    empty = [us for name, us in profiler.durations_us(capture.profiler) if name == "aten::resolve_conj"]
    inside_us = min(median(empty), operator_us / 2) if empty else operator_us / 4
    return EventCosts(operator_us, max(mark_us, operator_us), inside_us)


def _added_us(bare: Callable[[], object], recorded: Callable[[], object]) -> float:
    added = []
    for _ in range(_PROBE_REPEATS):
        with profiler.unrecorded():
            bare_us = _call_us(bare)
        added.append(_call_us(recorded) - bare_us)
    return median(added)


def _call_us(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(_PROBE_CALLS):
        function()
    return (time.perf_counter() - start) / _PROBE_CALLS * 1e6
