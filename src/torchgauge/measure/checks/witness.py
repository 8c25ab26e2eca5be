"""A process that checks a step and never times it, and so may watch it closely and change its draws."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchgauge._torch import compiler, draws, jitter
from torchgauge._torch.living import alive
from torchgauge.measure.checks import parameters
from torchgauge.measure.checks.scores import Decisions
from torchgauge.measure.checks.watching import Training
from torchgauge.measure.checks.witnessed import Conditions, Snapshot
from torchgauge.measure.timing import Timer, open_timer
from torchgauge.workloads.sources import Case

# A GradScaler starts too high on purpose, and skips updates until it has come down.
_LOSS_SCALE = 2.0**10


class Witness:
    """Calls a step under `conditions`. With `trains`, its snapshots have the parameters too."""

    def __init__(self, timer: Timer, conditions: Conditions, trains: bool) -> None:
        self._timer, self._conditions, self._calls = timer, conditions, 0
        self._training = Training() if trains else None
        self._unwatched = trains and parameters.any_unwatchable()
        schedulers = alive(torch.optim.lr_scheduler.LRScheduler)
        self._epochs = [(each, getattr(each, "last_epoch", None)) for each in schedulers]
        self._masks = draws.KeptMasks()
        self._scalers = [each for each in alive(torch.amp.GradScaler) if each.is_enabled()]
        for scaler in self._scalers:
            scaler.load_state_dict(scaler.state_dict() | {"scale": min(scaler.get_scale(), _LOSS_SCALE)})

    def advance(self, calls: int) -> None:
        self._timer.advance(calls, self._conditioned)

    def snapshot(self, folder: str) -> Snapshot:
        conditions, decisions = self._conditions, Decisions()

        @contextmanager
        def around() -> Iterator[None]:
            with ExitStack() as stack:
                if self._training:
                    stack.enter_context(self._training.watching())
                if conditions.jitter not in (None, "random"):
                    stack.enter_context(decisions)
                yield stack.enter_context(self._conditioned())

        seen = self._timer.snapshot(folder, around, conditions.probe if conditions.jitter == "random" else 0)
        seen.draws = seen.draws or ("own generator" if self._masks.own_generator else "")
        seen.drawn = self._masks.drawn
        seen.scores = decisions.behind(seen.outputs, folder)
        if self._training:
            seen.parameters, seen.scales_loss = self._training.states(), bool(self._scalers)
            seen.scheduled = any(getattr(each, "last_epoch", None) != epoch for each, epoch in self._epochs)
            seen.unwatched = self._unwatched
        return seen

    def finish(self) -> None:
        self._timer.finish()

    @contextmanager
    def _conditioned(self) -> Iterator[None]:
        kind, seed = self._conditions.jitter, self._conditions.probe + 101 * self._calls
        self._calls += 1
        with ExitStack() as stack:
            if kind:
                stack.enter_context(compiler.eagerly())
            if kind == "random":
                stack.enter_context(draws.OtherRandomNumbers(seed))
            if self._conditions.masks_kept:
                stack.enter_context(self._masks)
            if kind and kind != "random":
                stack.enter_context(jitter.OtherRounding(seed, kind))
            yield


def open_witness(
    case: Case, device_name: str, conditions: Conditions, trains: bool, compiled_draws: bool
) -> Witness:
    """Set a case up in this worker. `compiled_draws` says that it both compiles and draws random numbers."""
    if compiled_draws:
        draws.draw_as_eager_does()
    return Witness(open_timer(case, device_name), conditions, trains)
