"""The worker that profiles one case."""

import resource
import time
from contextlib import ExitStack
from pathlib import Path

from torchgauge._torch import compiler, profiler
from torchgauge.explain.captures import Rehearsal, Turn
from torchgauge.explain.inspection import Inspection
from torchgauge.explain.recording import heap, inspecting
from torchgauge.explain.recording.capture import Capture, event_costs
from torchgauge.measure import resources
from torchgauge.measure.measurements import TimedBlock
from torchgauge.measure.timing import open_timer
from torchgauge.operators.declared import declared_cost
from torchgauge.operators.naming import ModuleNames, living_models
from torchgauge.records.oplog import Call
from torchgauge.records.profile import Detail
from torchgauge.workers import machine
from torchgauge.workloads import Skip
from torchgauge.workloads.sources import Case

_FEW_FAULTS, _MANY_FAULTS = 50, 250
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Subject:
    """A case that is warmed up in order to be profiled."""

    def __init__(self, case: Case, device_name: str, fresh_allocator: bool = False) -> None:
        self.timer = open_timer(case, device_name, fresh_allocator=fresh_allocator)
        self._steps_by_time: dict[float, int] = {}
        self._steps = 0

    def block(self, calls: int) -> TimedBlock:
        """Warm up, and find out whether the step can be profiled at all."""
        started: list[str] = []
        with profiler.noting_profilers(started):
            block = self.timer.block(calls)
        self._count(calls)
        if started or profiler.is_profiling():
            raise Skip("the step runs a profiler of its own, and torch allows one at a time")
        return block

    def _count(self, steps: int) -> None:
        self._steps += steps
        self._steps_by_time[time.time()] = self._steps

    def reset(self) -> None:
        if self.timer.step.reset is not None:
            with profiler.unrecorded():
                self.timer.step.reset()

    def finish(self) -> None:
        self.timer.finish()


class Session(Subject):
    """One capture, which stays open while this worker and others take turns."""

    def rehearse(self, detail: Detail) -> Rehearsal:
        """Profile a step and throw it away: that starts the profiler's machinery and names the modules."""
        self._detail, self._devices = detail, machine.devices_in_use(self.timer.device)
        self._marks: ModuleNames | None = ModuleNames(owners=living_models())
        # A step that takes page faults without the profiler must be left to take them.
        self._roomy = detail.shapes and not self._devices and self.block(1).page_faults < _FEW_FAULTS
        self._fences = [heap.holes_for_records(), self._roomy and heap.room_for_tensors()]
        self._outgrown = False
        compiles = self.block(1).compiles
        before = compiler.frames_compiled()
        self.start()
        with self._cleanup:
            self.turn(1, 0)
        if compiler.frames_compiled() > before and not compiles:
            self._marks = None  # the code that was compiled first is valid again without them
        events = len(profiler.durations_us(self._capture.profiler))
        classes = self._marks.classes if self._marks else {}
        return Rehearsal(events, event_costs(self._devices, detail), self._marks is not None, classes)

    def start(self) -> None:
        self._capture = Capture(self._devices, self._detail, self._marks)
        self._cleanup = ExitStack()
        self._cleanup.callback(self._capture.stop)

    def turn(self, steps: int, lead_in: int, cpu: int | None = None) -> Turn:
        """Mark `steps` steps, after `lead_in` unrecorded ones that refill the caches."""
        capture, run = self._capture, self.timer.step.run
        if self.timer.placement:
            self.timer.placement.go_home(cpu)
        if self._outgrown:
            self._fences.append(heap.room_for_tensors())
        # Only operators can be hidden: kernels, frames and allocations would be recorded all the same.
        hidden = not (self._devices or self._detail.stacks or self._detail.memory)
        for _ in range(lead_in if hidden else 0):
            self.reset()
            with profiler.unrecorded():
                run()
        one_by_one = self.timer.step.reset is not None
        compiled, faults, waited_s = compiler.frames_compiled(), 0, 0.0
        for size in [1] * steps if one_by_one else [steps]:
            self.reset()
            capture.synchronize()
            faults -= resources.usage()[0]
            waits, off_cpu_s = _waits(), _off_cpu_s()
            for _ in range(size):
                capture.begin_step()
                run()
                capture.end_step()
            # A thread that never gave up the processor was pre-empted, which is not the step's doing.
            waited_s += _off_cpu_s() - off_cpu_s if _waits() > waits else 0.0
            faults += resources.usage()[0]
            capture.synchronize()
        self._count(steps + lead_in * hidden)
        self._outgrown |= self._roomy and faults > _MANY_FAULTS * steps
        return Turn(
            steps, max(waited_s, 0.0) * 1e6 / steps, faults / steps, compiler.frames_compiled() - compiled
        )

    def save(self, path: str) -> None:
        self._cleanup.close()
        self._capture.export(Path(path))

    def inspect(self, steps: int) -> Inspection:
        """After `save`: watch some more steps, for what a capture cannot show."""
        devices = machine.devices_in_use(self.timer.device)
        inspector = inspecting.Inspector(devices, self._marks, self._detail.memory)
        found = inspector.inspect(self.timer.step.run, self.reset, steps, self._steps)
        self._count(inspector.steps)
        return self.with_recompiles(found, self._steps)

    def with_recompiles(self, found: Inspection, steps: int) -> Inspection:
        """Bring an inspection up to date, now that the process has made `steps` steps."""
        first_s = min(self._steps_by_time)
        half_s = max((at for at, made in self._steps_by_time.items() if 2 * made <= steps), default=first_s)
        found.steps, found.recompiles = steps, inspecting.recompiled(first_s, half_s)
        return found

    def declared_cost(self, call: Call) -> tuple[float, float] | None:
        """Formulas that the workload's file registered exist only in its workers."""
        return declared_cost(call)

    def argument_count(self, operator: str, tensors: list[bool]) -> int:
        return profiler.argument_count(operator, tensors)


def _waits() -> int:
    return resource.getrusage(_THIS_THREAD).ru_nvcsw


def _off_cpu_s() -> float:
    return time.perf_counter() - time.thread_time()
