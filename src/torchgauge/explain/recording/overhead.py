"""The worker that times a step with and without each way of profiling it."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torchgauge._torch import profiler
from torchgauge.explain.overhead import OPTIONS, Trial
from torchgauge.explain.recording.capture import device_activities, quietly
from torchgauge.explain.recording.session import Subject
from torchgauge.workers import machine
from torchgauge.workloads import Skip


class Meter(Subject):
    """The one place where a process that has profiled also times, since that cost is the question."""

    def prepare(self, option: str) -> None:
        """Use an option once: the first use in a process imports modules and starts device tracing."""
        with quietly(), self._profiler(option) as first:
            torch.empty(0, device="cpu")
        profiler.parse_events(first)

    def trial(self, option: str, calls: int, with_output: bool) -> Trial:
        """Time `calls` steps under the profiler between two runs without it, then its fixed costs."""
        with quietly():
            empty = self._profiler(option)
            start_stop_s = _seconds(empty.__enter__)
            empty_stop_s = _seconds(empty.__exit__, None, None, None)

            before_s = self._step_s(calls)
            full = self._profiler(option)
            full.__enter__()
            try:
                # The first event on a thread allocates its buffers, which is part of starting.
                start_stop_s += _seconds(lambda: torch.empty(0, device="cpu"))
                recorded_s = self._step_s(calls, recorded=True)
            finally:
                stop_s = _seconds(full.__exit__, None, None, None)
            after_s = self._step_s(calls)

            export_s = parse_s = None
            if with_output:
                with tempfile.TemporaryDirectory(prefix="torchgauge-") as folder:
                    export_s = _seconds(full.export_chrome_trace, str(Path(folder, "trace.json"))) / calls
                if option != "legacy":
                    parse_s = _seconds(profiler.parse_events, full) / calls
        return Trial(
            bare_s=(before_s + after_s) / 2,
            recorded_s=recorded_s,
            start_stop_s=start_stop_s + empty_stop_s,
            collect_s=(stop_s - empty_stop_s) / calls,
            export_s=export_s,
            parse_s=parse_s,
        )

    def _step_s(self, calls: int, recorded: bool = False) -> float:
        step, devices = self.timer.step, machine.devices_in_use(self.timer.device)
        if not recorded:  # stopping a profiler leaves the caches cold
            self.reset()
            step.run()
        seconds = 0.0
        for size in [calls] if step.reset is None else [1] * calls:
            self.reset()
            seconds += _seconds(_run, step.run, size, devices)
        return seconds / calls

    def _profiler(self, option: str) -> Any:
        on_device = device_activities(machine.devices_in_use(self.timer.device))
        if option == "legacy":
            return profiler.legacy_profiler()
        if option != "device only":
            return torch.profiler.profile(activities=[ProfilerActivity.CPU, *on_device], **OPTIONS[option])
        if not on_device:
            raise Skip("the step uses no device that the profiler can record")
        return torch.profiler.profile(activities=on_device)


def _run(run: Callable[[], object], calls: int, devices: list[torch.device]) -> None:
    for _ in range(calls):
        run()
    for device in devices:
        torch.accelerator.synchronize(device)


def _seconds(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
