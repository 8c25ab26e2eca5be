"""Calling one step: timed in blocks, or once at a time with its outputs kept."""

import hashlib
import itertools
import os
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchgauge._torch import backward, compiler, nests
from torchgauge._torch.living import alive
from torchgauge._torch.settings import numeric_settings
from torchgauge.measure import device_peak, resources, steadying
from torchgauge.measure.checks import precision, snapshots
from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.measure.measurements import StepFacts, TimedBlock
from torchgauge.records.base import Label
from torchgauge.workers import machine
from torchgauge.workloads import Step
from torchgauge.workloads.cases import cleans_up, open_step, seed_everything
from torchgauge.workloads.scripts.running import ScriptRun
from torchgauge.workloads.sources import Case

Around = Callable[[], AbstractContextManager[Any]]

_DRIVER_BYTES, _ONE_BLOCK_BYTES = 512, 512


class Timer:
    """A step, with the count of its calls. With `cold`, caches are flushed before every call."""

    def __init__(
        self,
        step: Step,
        device: torch.device,
        seed: int = 0,
        cold: bool = False,
        watch: compiler.Watch | None = None,
        contexts: ExitStack | None = None,
        placement: steadying.ThreadPlacement | None = None,
    ) -> None:
        self.step, self.device, self.seed = step, device, seed
        self.calls, self._restored_at, self._passes = 0, 0, 0
        self._flush = resources.CacheFlush() if cold else None
        self._watch = watch or compiler.Watch()
        self._contexts = contexts or ExitStack()
        self.placement = placement
        self.self_contained, self.cleans_up, self._stepped = False, False, False

    def finish(self) -> None:
        """Run the code after a setup's `yield`."""
        self._contexts.close()

    def block(self, calls: int, lead_in: int = 0, cpu: int | None = None) -> TimedBlock:
        """Time `calls` calls, after `lead_in` untimed ones that refill the caches and wake the threads."""
        compiled = compiler.frames_compiled()
        if self.placement:
            self.placement.go_home(cpu)
        with self._watch:
            if lead_in:
                self._time(lead_in)
            began = time.perf_counter()
            seconds, faults, system_s = self._time(calls)
            wall_s = time.perf_counter() - began
        return TimedBlock(
            calls, seconds / calls, wall_s / calls, faults, system_s, compiler.frames_compiled() - compiled
        )

    def snapshot(self, folder: str, around: Around = nullcontext, seed: int = 0) -> Snapshot:
        """Make one call and keep its outputs. Every such call starts from the same random state."""
        seed_everything(self.seed + seed)
        self.restore()
        state, compiled = _random_state(self.device), compiler.frames_compiled()
        with self._watch, around():
            self._synchronize()
            start = time.perf_counter()
            output = self.step.run()
            self._synchronize()
            seconds = time.perf_counter() - start
        self.calls += 1
        draws = "" if (after := _random_state(self.device)) == state else after
        compiles = compiler.frames_compiled() - compiled
        outputs, unreadable = snapshots.store(
            self.step.result(output) if self.step.result else output, folder
        )
        return Snapshot(self.calls, seconds, outputs, draws, compiles, unreadable)

    def advance(self, calls: int, around: Around = nullcontext) -> None:
        """Make calls only for their effect on the step's state."""
        for _ in range(calls):
            self.restore()
            with around():
                self.step.run()
            self.calls += 1

    def precisions(self) -> list[str]:
        """Make one call, to see what its outputs' dtypes hide."""
        self.restore()
        devices, converted = machine.devices_in_use(self.device), []
        self._passes = backward.passes()
        stepping = register_optimizer_step_pre_hook(lambda *_: setattr(self, "_stepped", True))
        # A step may object to being watched, and has still shown what it uses up to there.
        with (
            precision.hidden_precisions(devices[0].type if devices else "cpu") as found,
            stepping,
            suppress(Exception),
        ):
            self.calls += 1
            output = self.step.run()
            converted = nests.tensors(output) if self.step.result else []
        return sorted(found | {precision.dtype_name(each.dtype) for each in converted})

    def training(self) -> tuple[bool, bool]:
        """After `precisions`: whether the step runs backward passes, and whether there is an optimizer.

        The compiler traces backward passes that may never run, and a caller's process has models of its own.
        In either case only that one eager call counts.
        """
        own_process = self.placement is not None
        others = 0 if own_process and not self._watch.activity().graphs else self._passes
        return backward.passes() > others, self._stepped or (
            own_process and bool(alive(torch.optim.Optimizer))
        )

    def accelerator_peak(self) -> int | None:
        return device_peak.accelerator_peak(self)

    def restore(self) -> None:
        """Undo the last call, if the step says how."""
        if self.step.reset is not None and self.calls > self._restored_at:
            self._restored_at = self.calls
            self.step.reset()

    def facts(self) -> StepFacts:
        step, activity, settings = self.step, self._watch.activity(), numeric_settings()
        devices = machine.devices_in_use(self.device)
        if self.device.type == "cpu":  # the compiler makes one tiny tensor on any GPU that it finds
            devices = [
                d
                for d in devices
                if d.type != "cuda" or torch.cuda.max_memory_allocated(d) > _ONE_BLOCK_BYTES
            ]
        kind = devices[0].type if devices else "cpu"
        return StepFacts(
            items=None if step.items is None else float(step.items),
            differs=step.differs,
            notes={str(name): _plain(value) for name, value in (step.notes or {}).items()},
            rtol=None if step.rtol is None else float(step.rtol),
            atol=None if step.atol is None else float(step.atol),
            self_contained=self.self_contained,
            cleans_up=self.cleans_up,
            settings=settings,
            devices=list(map(str, devices)),
            gpus=[str(torch.cuda.get_device_properties(each).uuid) for each in devices if kind == "cuda"],
            process_bytes=resources.process_peak_bytes(),
            device_share=max(map(resources.device_share, devices), default=0.0),
            device_idle=kind == "cuda" and not any(map(torch.cuda.max_memory_allocated, devices)),
            compile_requested=activity.requested,
            graphs=activity.graphs,
            compile_cache_hits=activity.cache_hits,
            graph_breaks=activity.graph_breaks,
            fallbacks=activity.fallbacks,
            script=step.run.facts() if isinstance(step.run, ScriptRun) else None,
        )

    def _time(self, calls: int) -> tuple[float, int, float]:
        """Seconds, page faults and seconds in the kernel, summed over the calls and nothing else."""
        run, clock = self.step.run, time.perf_counter
        one_by_one = self.step.reset is not None or self._flush is not None
        seconds, faults, system_s = 0.0, 0, 0.0
        for size in itertools.repeat(1, calls) if one_by_one else [calls]:
            self.restore()
            devices = machine.devices_in_use(self.device)
            if self._flush:
                self._flush(devices[0] if devices else self.device)
            loop = itertools.repeat(None, size)
            _wait_for(devices)
            before = resources.usage()
            start = clock()
            for _ in loop:
                run()
            if devices:
                _wait_for(devices)
            seconds += clock() - start
            after = resources.usage()
            faults, system_s = faults + after[0] - before[0], system_s + after[1] - before[1]
            self.calls += size
        return seconds, faults, system_s

    def _synchronize(self) -> None:
        _wait_for(machine.devices_in_use(self.device))


def open_timer(case: Case, device_name: str, cold: bool = False, fresh_allocator: bool = False) -> Timer:
    """Set a case up in this worker."""
    device = machine.find_device(device_name)
    placement = steadying.ThreadPlacement()
    steadying.shuffle_heap()
    if not fresh_allocator:
        steadying.settle_allocator()
    contexts = ExitStack()
    claimed, written = resources.claims() if fresh_allocator else None, resources.written_bytes()
    with compiler.Watch() as watch:
        step = contexts.enter_context(open_step(case, device))
    timer = Timer(step, device, case.seed, cold, watch, contexts, placement)
    if claimed is not None:  # the pilot is always among these, and it alone is asked
        # A GPU's driver writes a few bytes to its own pipes.
        quiet = resources.written_bytes() - written <= _DRIVER_BYTES * bool(machine.devices_in_use(device))
        timer.self_contained = quiet and resources.claims() <= claimed
        timer.cleans_up = cleans_up(case)
    return timer


def open_blocking(case: Case, device_name: str) -> Timer:
    """The same with every launch waited for. The driver reads these as it starts, which it has not yet."""
    os.environ.update(CUDA_LAUNCH_BLOCKING="1", HIP_LAUNCH_BLOCKING="1")
    return open_timer(case, device_name)


def _wait_for(devices: list[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)


def _random_state(device: torch.device) -> str:
    """A digest of every global generator. A GPU counts as untouched until it has drawn."""
    _, key, position, *_ = numpy.random.get_state()
    states: list[Any] = [torch.get_rng_state().tolist(), random.getstate(), bytes(key), position]  # type: ignore[arg-type]
    for each in machine.devices_in_use(device):
        state = torch.get_device_module(each).get_rng_state(each).tolist()
        states += [state] if any(state[8:]) else []
    return hashlib.sha1(repr(states).encode(), usedforsecurity=False).hexdigest()[:12]


def _plain(value: Any) -> Label:
    value = value.item() if isinstance(value, torch.Tensor | numpy.generic) else value
    finite = isinstance(value, int) or (isinstance(value, float) and numpy.isfinite(value))
    return value if finite else str(value)
