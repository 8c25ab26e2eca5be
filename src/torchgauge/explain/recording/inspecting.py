"""Watching a few steps closely, at whatever cost in time: their lines, batches, memory and compilations."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch

from torchgauge._torch import allocations, profiler, recompiles
from torchgauge._torch.overrides import next_node_number
from torchgauge.errors import InputError
from torchgauge.explain import lifetimes
from torchgauge.explain.inspection import Growth, Inspection, Recompiles
from torchgauge.explain.lifetimes import EVER, SETTLING_STEPS, AllocatorEvent, MemoryBlock, Sighting
from torchgauge.explain.recording.batches import BatchWatch
from torchgauge.explain.recording.capture import Capture
from torchgauge.explain.recording.census import Census
from torchgauge.explain.recording.lines import LineLog, is_users, label
from torchgauge.operators.classes import Class
from torchgauge.operators.naming import ModuleNames
from torchgauge.records.findings import Code
from torchgauge.records.profile import Detail
from torchgauge.traces import optimizers
from torchgauge.traces.intervals import union
from torchgauge.traces.lines import LOCATED, Lines, line_of
from torchgauge.traces.model import Trace, load
from torchgauge.traces.modules import backward_nodes
from torchgauge.traces.pauses import pauses
from torchgauge.traces.steps import find_steps
from torchgauge.workers.load import available_bytes

_CLOCK_MARK, _CLOCK_MARKS = "torchgauge: clock", 20
_FEWEST_STEPS, _FEWEST_MARKED = 4, 2
_LONGEST_S = 3.0
_FEWEST_NODES = 2


class Inspector:
    """Logs lines and allocations in every step. Some steps are marked and record operators, and the others
    look at batches.

    Args:
        marks: The names of modules, if marking them is harmless.
        with_peak: Whether to find the tensors at the peak.
    """

    def __init__(self, devices: list[torch.device], marks: ModuleNames | None, with_peak: bool) -> None:
        self._devices, self._marks, self._with_peak = devices, marks, with_peak
        self._log, self._batches = LineLog(), BatchWatch()
        self._edges_ns: list[int] = []
        self._node_numbers: list[int] = []
        self.steps = 0

    def inspect(
        self, run: Callable[[], object], reset: Callable[[], None], steps: int, earlier: int
    ) -> Inspection:
        """`earlier` steps have been run before. A loop that ends meanwhile gives what its last steps show."""
        marked = self._marked = range(1, 1 + (steps // 2 if self._with_peak else _FEWEST_MARKED))
        # Every rank must run as many steps as the others.
        alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        before, began = Census(), time.monotonic()
        capture = Capture(self._devices, Detail(shapes=self._with_peak, memory=True), self._marks)
        with ExitStack() as stack:
            stack.callback(capture.stop)
            clock_ns = [_mark_clock() for _ in range(_CLOCK_MARKS)]
            self._edge()
            with suppress(InputError), self._log.logging():
                for number in range(steps):
                    if alone and number > _FEWEST_STEPS and time.monotonic() - began > _LONGEST_S:
                        break
                    reset()
                    self._step(run, capture if number in marked else None)
            after = Census()
            before.close()
            after.close()
        found = Inspection(earlier + self.steps, padding=self._batches.padding())
        with tempfile.TemporaryDirectory(prefix="torchgauge-") as folder:
            capture.export(path := Path(folder, "trace.json"))
            trace = load(path)
        marks_ns = np.sort(trace.events.start_ns[trace.events.named(_CLOCK_MARK)])
        ahead_ns = int((np.array(clock_ns) - marks_ns).min())
        lines = self._log.lines(ahead_ns)
        self._locate(found, trace, lines)
        if self.steps >= _FEWEST_STEPS:
            for block in before.blocks:
                block.died_ns -= ahead_ns if block.died_ns < EVER else 0
            history = allocations.history(capture.profiler, _CLOCK_MARK, int(marks_ns[0]))
            events = [AllocatorEvent(*each) for each in history.changes]
            sightings = [Sighting(*each) for each in history.arguments]
            blocks = lifetimes.follow_blocks(before.blocks, events, sightings, after.blocks)
            lifetimes.describe(blocks, trace, lines)
            edges_ns = [each - ahead_ns for each in self._edges_ns]
            trains = bool(backward_nodes(trace.events).any())
            found.growth = list(self._growth(blocks, edges_ns, before, after, trains, found.steps))
            if self._with_peak:
                self._peak(found, blocks, events, edges_ns[marked.start : marked.stop + 1])
        return found

    def _step(self, run: Callable[[], object], capture: Capture | None) -> None:
        self._log.on_call = None if capture else self._batches.look
        if capture:
            capture.begin_step()
            run()
            capture.end_step()
        else:
            self._batches.begin_step()
            with profiler.unrecorded():
                run()
        self.steps += 1
        self._edge()

    def _edge(self) -> None:
        self._edges_ns.append(time.perf_counter_ns())
        self._node_numbers.append(next_node_number())

    def _locate(self, found: Inspection, trace: Trace, lines: Lines) -> None:
        events = trace.events
        if not events.named("ProfilerStep#").any():
            return
        steps = find_steps(trace, "ProfilerStep#")
        located = {str(code): line_of(code, trace, steps, lines) for code in LOCATED}
        paused = pauses(trace, steps)[0]
        located[Code.PYTHON_PAUSES.value] = lines.busiest(paused)
        located[Code.MANY_RECOMPILES.value] = self._log.compiled_call
        found.lines = {code: line for code, line in located.items() if line}
        found.loading_line = lines.busiest(union(events, np.flatnonzero(trace.own_class == Class.INPUT)))
        kinds = {step[1] for name in events.names if (step := re.match(optimizers.STEP, name))}
        found.made_at = self._log.made_at({"DataLoader", *kinds})

    def _own_device(self, blocks: list[MemoryBlock]) -> str:
        """The accelerator that holds the most, if the step uses one."""
        held: dict[str, int] = {}
        for each in blocks:
            if each.device != "cpu" and self._devices:
                held[each.device] = held.get(each.device, 0) + each.bytes
        return max(held, key=held.__getitem__, default="cpu")

    def _growth(
        self,
        blocks: list[MemoryBlock],
        edges_ns: list[int],
        before: Census,
        after: Census,
        trains: bool,
        steps: int,
    ) -> Iterator[Growth]:
        first, settled = self._node_numbers[0], self._node_numbers[-1 - SETTLING_STEPS]
        kept_nodes = sum(first <= number < settled for number in after.nodes)
        nodes = min(kept_nodes, len(after.nodes) - len(before.nodes)) // (self.steps - SETTLING_STEPS)
        nodes = nodes if nodes >= _FEWEST_NODES else 0
        own = self._own_device(blocks)
        for device in dict.fromkeys((own, "cpu")):
            here = [each for each in blocks if each.device == device]
            per_step, block = lifetimes.left_behind(
                here, edges_ns, self._marked if self._with_peak else range(0)
            )
            # The CPU's allocator is silent about old blocks that go, and only those that Python holds are
            # followed. So growth must show in those, or in the graph that holds the others.
            old, new = (sum(b.bytes for b in each.blocks if b.device == device) for each in (before, after))
            # Generation lengthens its cache with every token, and drops it in the end.
            is_cache = block is not None and block.born_ns >= edges_ns[-2] and not trains
            if (new <= old and not nodes) or is_cache:
                per_step, block = 0, None
            room = _room_bytes(device) if per_step else None
            yield Growth(
                device,
                per_step,
                nodes if device == own else 0,
                None if room is None else steps + room // per_step,
                block.tensor() if block else None,
                self._log.keeper(block.line if block else None),
            )

    def _peak(
        self, found: Inspection, blocks: list[MemoryBlock], events: list[AllocatorEvent], edges_ns: list[int]
    ) -> None:
        device = self._own_device(blocks)
        blocks, events = [b for b in blocks if b.device == device], [e for e in events if e.device == device]
        for each in blocks:
            each.role = each.role or "inputs"
        if example := found.growth[0].largest:
            lifetimes.mark_kept(blocks, example)
        events = [each for each in events if each.time_ns <= edges_ns[-1]]
        found.peak_bytes, found.peak_tensors = lifetimes.at_peak(blocks, events, edges_ns[0], device != "cpu")


def _mark_clock() -> int:
    """Our clock, just after the profiler has read its own."""
    handle, now_ns = profiler.open_range(_CLOCK_MARK), time.perf_counter_ns()
    profiler.close_range(handle)
    return now_ns


def _room_bytes(device: str) -> int | None:
    """What is free at the peak of a step."""
    if device == "cpu":
        return int(available_bytes())
    if not device.startswith("cuda"):
        return None
    # Free memory would leave out what our other workers hold for now.
    return max(torch.cuda.mem_get_info(device)[1] - torch.cuda.max_memory_reserved(device), 0)


def recompiled(first_step_s: float, half_s: float) -> list[Recompiles]:
    """By function, what was compiled again after the first step. Times are those of `time.time`."""
    by_function: dict[tuple[str, str, int], list[recompiles.Compilation]] = {}
    for each in recompiles.compilations():
        if each.reason and each.started_s > first_step_s:
            by_function.setdefault((each.function, each.file, each.line), []).append(each)
    return [
        Recompiles(
            f"{function}()" if is_users(file) else "the model",
            label(file, line) if is_users(file) else None,
            len(found),
            sum(each.seconds for each in found),
            found[-1].reason,
            ongoing=found[-1].started_s > half_s,
            gave_up=any(each.gave_up for each in found),
        )
        for (function, file, line), found in by_function.items()
    ]
