"""The worker that runs a script once, and both times and profiles it.

Nothing says how many steps a script has. So it is captured three times, later and for longer each time, and
the last capture that it reached is the one to be read.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from torchgauge._torch import compiler, profiler, stepping
from torchgauge.explain import advising, laps
from torchgauge.explain.captures import Rehearsal, Turn
from torchgauge.explain.inspection import Inspection
from torchgauge.explain.laps import Followed, Lap, ScriptCapture
from torchgauge.explain.recording.capture import event_costs
from torchgauge.explain.recording.session import Session
from torchgauge.measure.measurements import TimedBlock
from torchgauge.measure.warmup import levelled
from torchgauge.operators.naming import ModuleNames, living_models
from torchgauge.records.options import Options
from torchgauge.records.profile import ProfileOptions
from torchgauge.workers import machine, ranks, serving
from torchgauge.workloads.scripts.facts import ScriptEnded
from torchgauge.workloads.scripts.running import ScriptRun
from torchgauge.workloads.sources import Case

_BUDGET_S, _WARMUP_S, _BLOCK_S, _CAPTURE_S, _SLOW_STEP_S = 2.0, 0.5, 0.25, 0.5, 0.5
_EARLY_TIMED, _EARLY_CAPTURED, _MOST_CAPTURED, _MOST_EVENTS = 6, 4, 20, 30_000
_MOST_COMPILING, _BEAT_S = 10, 0.1


class ScriptSession(Session):
    """Every rank of a job must make the same steps, so whatever depends on a clock is agreed first."""

    def __init__(self, case: Case, options: Options, wanted: ProfileOptions, folder: str) -> None:
        super().__init__(case, options.device, fresh_allocator=True)
        assert isinstance(self.timer.step.run, ScriptRun)
        self._script, self._options, self._wanted, self._folder = self.timer.step.run, options, wanted, folder
        self._script.observer = self
        self._laps: list[Lap] = []
        self._timed: list[Lap] = []
        self._early: list[Lap] = []
        self._best: ScriptCapture | None = None
        self._inspection = Inspection()
        self._compiled, self._hides = compiler.frames_compiled(), False
        self._beaten = self._waiting_s = 0.0

    def follow(self) -> Followed:
        ended = False
        try:
            self._stages()
        except (ScriptEnded, ranks.RankGone):
            if self._best is None:
                raise
            ended = True
        finally:
            ranks.leave()
        assert self._best
        return Followed(
            capture=self._best,
            timed=self._timed,
            early=self._early,
            steps=self._script.steps,
            ended=ended,
            facts=self.timer.facts(),
            script=self._script.facts(),
            inspection=self.with_recompiles(self._inspection, self._script.steps),
        )

    def interlude(self) -> None:
        """What the device has yet to do belongs to earlier steps."""
        if self._laps:
            self._waiting_s = self._drain()
            self._laps[-1].seconds += self._waiting_s * (not self._laps[-1].interlude)
        if self._hides:  # an evaluation could fill the trace
            stepping.record_operators(False)

    def stepped(self, seconds: float, interlude: str | None) -> None:
        earlier, self._compiled = self._compiled, compiler.frames_compiled()
        if interlude:
            seconds, self._waiting_s = seconds + self._drain() - self._waiting_s, 0.0
            if self._hides:
                stepping.record_operators(True)
        self._laps.append(Lap(seconds, laps.COMPILING if self._compiled > earlier else interlude))
        if (now := time.monotonic()) - self._beaten > _BEAT_S:
            self._beaten = now
            serving.beat()

    def _stages(self) -> None:
        self.block(1)
        self._await_compiler(2)
        self._plain_capture(1, [])
        self._await_compiler(_MOST_COMPILING)
        self._time(2)
        if self._step_s() < _SLOW_STEP_S:
            self._time(self._whole_periods(_EARLY_TIMED) - 2)
            devices = machine.devices_in_use(self.timer.device)
            self._early = self._timed[:] if devices else []
            self._plain_capture(self._wanted.steps or self._whole_periods(_EARLY_CAPTURED), devices)
            self._close_ranges()
        self._look_closely()
        self._time_until_level()
        step_s = self._step_s()
        rehearsal = self.rehearse(self._wanted.detail)
        self._close_ranges()
        steps = min(_CAPTURE_S / step_s, _MOST_EVENTS / ranks.most(max(rehearsal.events, 1)), _MOST_CAPTURED)
        least = _EARLY_CAPTURED if step_s < _SLOW_STEP_S else 2
        self._record(self._wanted.steps or self._whole_periods(max(steps, least)), rehearsal, catch_up=True)

    def _close_ranges(self) -> None:
        """A step can end inside a range, such as a compiled function's. If that closes during the next
        capture, torch writes its end into the freed records of the last one."""
        self.block(1)

    def _look_closely(self) -> None:
        """This comes early, so that a short script gets it too."""
        self._hides = not self._laps_all_pause()
        self._inspection = self.inspect(advising.steps_to_inspect(self._step_s()))
        self._hides = False
        stepping.record_operators(True)
        self._script.catch_up()

    def _await_compiler(self, most: int) -> None:
        for _ in range(most):
            if not ranks.most(self._laps[-1].interlude == laps.COMPILING):
                break
            self._time(1)

    def _step_s(self) -> float:
        return ranks.most(laps.step_s(self._timed, self._script.facts().period))

    def _whole_periods(self, steps: float) -> int:
        period = int(ranks.most(self._script.facts().period))
        return math.ceil(steps / period) * period

    def _time(self, steps: int) -> TimedBlock:
        start = len(self._laps)
        try:
            block = self.block(steps)
        finally:
            self._timed += (new := self._laps[start:])
        if machine.devices_in_use(self.timer.device):  # the host ran ahead, and waited only at the end
            new[-1].seconds += max(block.seconds * steps - sum(lap.seconds for lap in new), 0.0)
        return block

    def _time_until_level(self) -> None:
        options, series, spent_s = self._options, list[TimedBlock](), 0.0
        budget_s = self._wanted.budget_s or _BUDGET_S
        least_s = budget_s + (_WARMUP_S if options.warmup_s is None else options.warmup_s)
        while True:
            series.append(self._time(self._whole_periods(max(_BLOCK_S / self._step_s(), 2))))
            spent_s += series[-1].seconds * series[-1].calls
            level = levelled(series) or spent_s > least_s + options.max_warmup_s
            if not ranks.most(spent_s < least_s or not level):
                break
        while len(self._timed) > series[-1].calls and spent_s - self._timed[0].seconds > budget_s:
            spent_s -= self._timed.pop(0).seconds

    def _plain_capture(self, steps: int, devices: list[torch.device]) -> None:
        """With no rehearsal, which would use up steps. Marks could make compiled code compile again."""
        self._detail, self._devices = self._wanted.detail, devices
        self._roomy = self._outgrown = False
        with _loaders_stopped():
            self._marks = None if self._compiled else ModuleNames(owners=living_models())
            costs = event_costs(devices, self._detail)
        classes = self._marks.classes if self._marks else {}
        self._record(steps, Rehearsal(0, costs, self._marks is not None, classes), catch_up=False)

    def _record(self, steps: int, rehearsal: Rehearsal, catch_up: bool) -> None:
        self._script.stop_looking()
        with _loaders_stopped():
            self.start()
            ranks.most(0)  # no rank's first step waits for another's profiler to start
        turn, start = Turn(0, 0.0, 0.0, 0), None
        try:
            if catch_up:
                with profiler.unrecorded():
                    self._script.catch_up()
            start = len(self._laps)
            self._hides = len(laps.usual(self._laps)) < len(self._laps) and not self._laps_all_pause()
            turn = self.turn(steps, 0)
        finally:
            self._hides = False
            stepping.record_operators(True)
            path = Path(self._folder, f"{os.getpid()}-{len(self._laps)}.json")
            with _loaders_stopped():
                self.save(str(path))
            self._keep(path, rehearsal, turn, [] if start is None else self._laps[start:])
        with _loaders_stopped():
            ranks.most(0)

    def _laps_all_pause(self) -> bool:
        """Whether evaluating, or starting an epoch, is what a usual step of this script does."""
        return any(self._laps[at].interlude not in (None, laps.COMPILING) for at in laps.usual(self._laps))

    def _keep(self, path: Path, rehearsal: Rehearsal, turn: Turn, made: list[Lap]) -> None:
        """A capture replaces an earlier one if it has as many usual steps."""
        earlier = len(self._laps) - len(made)
        kept = [at - earlier for at in laps.usual(self._laps) if at >= earlier]
        if (kept and len(kept) >= (len(self._best.kept) if self._best else 0)) or (made and not self._best):
            kept = kept or list(range(len(made)))
            turn.steps = len(kept)
            self._best = ScriptCapture(str(path), self._detail, rehearsal, turn, kept)

    def _drain(self) -> float:
        began = time.perf_counter()
        for device in machine.devices_in_use(self.timer.device):
            torch.accelerator.synchronize(device)
        return time.perf_counter() - began


@contextmanager
def _loaders_stopped() -> Iterator[None]:
    """A loader's workers would get ahead while we keep the loop waiting, and hide that it waits for them."""
    children = psutil.Process().children(recursive=True)
    try:
        for child in children:
            with suppress(psutil.Error):
                child.suspend()
        yield
    finally:
        for child in children:
            with suppress(psutil.Error):
                child.resume()
