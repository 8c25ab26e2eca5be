"""Running a script as `__main__`, one step for each call."""

import ast
import builtins
import importlib.util
import math
import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from torchgauge._torch import compiler, stepping
from torchgauge.errors import InputError
from torchgauge.workloads import checkouts
from torchgauge.workloads.loading import remember_text
from torchgauge.workloads.loops import Loop
from torchgauge.workloads.scripts import planning, reading
from torchgauge.workloads.scripts.facts import ScriptEnded, ScriptFacts
from torchgauge.workloads.scripts.finding import DECORATOR, OPTIMIZER, Finder, Losses
from torchgauge.workloads.scripts.guarding import Guard
from torchgauge.workloads.sources import Case, Source
from torchgauge.workloads.step import Step

_OVER = object()
# A greenlet that is collected runs its `finally` blocks, where scripts save.
_parked: list[object] = []


class Observer(Protocol):
    def interlude(self) -> None:
        """The step that is running has turned to something that most steps do not do."""

    def stepped(self, seconds: float, interlude: str | None) -> None: ...


class ScriptRun:
    """Making this runs the script's setup. It is left where it stands, so there is nothing to close."""

    def __init__(self, case: Case) -> None:
        assert case.source.script
        self.steps = self._caught_up = 0
        self.observer: Observer | None = None
        self._case, self._label, self._named = case, case.source.label, case.source.script.step
        self._guard: Guard = Guard(lambda: self._running and self._finder.is_here(), self._stop)
        self._finder = Finder(self._named, self._guard.model_ran, lambda: self._pause(None), self._end_step)
        self._loop = Loop(self._main)
        self._running, self._ending = False, ""
        self._interlude: str | None = None
        self._workers, self._stock, self._waited, self._may_wait = 0, 0, False, True
        _parked.append(self)
        self._resume()

    def __call__(self) -> Any:
        self._interlude, self._waited = None, False
        began = time.perf_counter()
        output = self._resume()
        self.steps += 1
        if self._finder.skipped_update:
            self._interlude = self._interlude or "a skipped update"
        self._may_wait |= self._waited and not self._interlude
        if self.observer:
            self.observer.stepped(time.perf_counter() - began, self._interlude)
        return output

    def step(self) -> Step:
        return Step(self, result=lambda output: sum(output) if isinstance(output, Losses) else output)

    def facts(self) -> ScriptFacts:
        return ScriptFacts(
            rule=self._finder.rule,
            line=reading.users_line(self._guard.last),
            backward_passes=self._finder.backward_passes,
            workers=self._workers,
            saves_skipped=self._guard.saves_skipped,
        )

    def stop_looking(self) -> None:
        self._finder.stop_looking()

    def catch_up(self, allowed: float = math.inf) -> None:
        """Use up the batches that a loader's workers made while the loop stood still.

        Stopping the workers too is not enough, since their reads and sleeps end meanwhile. So each worker's
        next batch is taken, and then steps run until the loop waits as it did before, if it ever does.
        All calls together make no more than `allowed` steps.
        """
        if not (self._workers and self._may_wait):
            return
        # Ranks must all make the same number of steps.
        alone, most = os.environ.get("WORLD_SIZE", "1") == "1", 3 * self._stock
        for made in range(1, most + 1):
            if self._caught_up >= allowed:
                return
            self()
            self._caught_up += 1
            if alone and made >= self._workers and self._waited:
                return
        self._may_wait = not alone

    def _resume(self) -> Any:
        if not self._ending:
            self._running = True
            try:
                output = self._loop()
            except BaseException:
                self._ending = "raised an error"
                raise
            finally:
                self._running = False
            if output is not _OVER:
                return output
        raise ScriptEnded(self._why_ended(), self.steps)

    def _main(self, pause: Callable[[Any], None]) -> None:
        self._switch = pause
        compiler.load()
        for stream in (sys.stdout, sys.stderr):  # as at a terminal, so that a crash or a hang hides nothing
            getattr(stream, "reconfigure", dict)(line_buffering=True)
        module, text = _as_main(self._case.source, planning.arguments(self._case))
        tree = ast.parse(text, module.__file__ or "")
        self._finder.mark_functions(tree)
        setattr(builtins, DECORATOR, self._finder.decorate)
        self._finder.install()
        stepping.watch_interludes(
            lambda _: self._begin("evaluation"), lambda _: self._begin("an epoch's start")
        )
        stepping.watch_loader_workers(self._fetching)
        stepping.watch(sys.modules["torch.multiprocessing.spawn"], "start_processes", self._refuse_spawning)
        try:
            exec(compile(tree, module.__file__ or "", "exec", dont_inherit=True), vars(module))
        except SystemExit as ending:
            if isinstance(ending.code, str):
                sys.stderr.write(f"{ending.code}\n")
            if ending.code:
                self._ending = f"exited with status {ending.code if isinstance(ending.code, int) else 1}"
                raise ScriptEnded(self._why_ended(), 0) from None
        except FileNotFoundError:
            if not self._guard.saves_skipped:  # or else it looks for a checkpoint that we skipped
                raise
        self._stop()

    def _pause(self, output: Any) -> None:
        with stepping.without_autocast():
            self._switch(output)

    def _end_step(self, output: Any) -> None:
        self._guard.stepped()
        self._pause(output)

    def _stop(self) -> NoReturn:
        self._ending = "ended"
        while True:
            self._pause(_OVER)

    def _refuse_spawning(self, _: object) -> None:
        """Its processes would train to the end, unmeasured."""
        raise InputError(
            f"{self._label} starts its ranks with torch.multiprocessing.spawn, where its steps cannot be "
            "followed; have it read RANK from the environment, as for torchrun, and add --ranks N"
        )

    def _begin(self, interlude: str) -> None:
        if self._running and self._finder.is_here() and not self._interlude:
            self._interlude = interlude
            if self.observer:
                self.observer.interlude()

    def _fetching(self, workers: int, stock: int, waits: bool) -> None:
        if not (self._interlude and self._workers):  # evaluation has loaders of its own
            self._workers, self._stock = workers, stock
        self._waited |= waits

    def _why_ended(self) -> str:
        start, calls = f"{self._label} {self._ending}", self._finder.calls
        if self.steps:
            made = f"{start} after {self.steps:,} step{'s' * (self.steps > 1)}"
            return made + ", too few to measure; give it more steps or epochs" * (self._ending == "ended")
        if self._ending != "ended":
            return f"{start} before its first step"
        if self._named not in (None, OPTIMIZER):
            seen = f"; it called {', '.join(calls)}" if calls else ""
            return f"{start} without a step: it did not call a function or module {self._named!r} twice{seen}"
        if self._finder.elsewhere:
            return f"{start} without a step: it trains in another thread, and only its main one is followed"
        for name, count in calls.most_common(1):
            if count > 1 or self._finder.has_optimizer:
                return (
                    f"{start} without an optimizer's step; to measure its calls of {name}, add --step {name}"
                )
        return (
            f"{start} without a step: no optimizer stepped, and no module was called twice, in its own "
            "process; name the function that makes a step with --step"
        )


def catch_up(allowed: int) -> None:
    """For the script of this process."""
    next(each for each in _parked if isinstance(each, ScriptRun)).catch_up(allowed)


def _as_main(source: Source, arguments: list[str]) -> tuple[types.ModuleType, str]:
    """Set the interpreter up as `python file.py` or `python -m module` would, and give the code to run."""
    if source.checkout:
        checkouts.enter(source.checkout)
    module = types.ModuleType("__main__")
    _parked.append(sys.modules["__main__"])
    if source.path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(source.path)))
        module.__file__, text = source.path, source.text
    else:
        sys.path.insert(0, source.folder or os.getcwd())
        sys.argv = ["-m", *arguments]
        module.__spec__ = spec = _find_main(source.module or "")
        module.__file__, module.__package__, module.__loader__ = spec.origin, spec.parent, spec.loader
        text = spec.loader.get_source(spec.name)
    remember_text(module.__file__ or "", text)
    sys.argv, sys.modules["__main__"] = [module.__file__ or "", *arguments], module
    return module, text


def _find_main(name: str) -> Any:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec and spec.submodule_search_locations is not None:
        return _find_main(f"{name}.__main__")
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise InputError(f"there is no module {name} to run, in the current folder or among those installed")
    return spec
