"""`tg.compare`"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NoReturn, cast

import numpy
import torch

from torchgauge.errors import InputError
from torchgauge.measure.checks.rewinding import Start
from torchgauge.measure.checks.witness import Witness
from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.points import measure
from torchgauge.measure.results import point_results
from torchgauge.measure.stage import Hosted
from torchgauge.measure.timing import Timer
from torchgauge.records.bench import BenchRecord
from torchgauge.records.failures import describe
from torchgauge.records.options import Options, documented
from torchgauge.workers import load, machine
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.remote import Attributes
from torchgauge.workloads import Skip, Step
from torchgauge.workloads.cases import as_step
from torchgauge.workloads.stop import stop_if_importing


@documented
def compare(
    steps: Mapping[str, Callable[[], Any] | Step],
    *,
    device: object = "cpu",
    threads: int | None = None,
    budget: float | None = None,
    rounds: int | None = None,
    warmup: float | None = None,
    max_warmup: float = 5.0,
    margin: float = 2.0,
    rtol: float | None = None,
    atol: float | None = None,
    cold: bool = False,
    seed: int = 0,
) -> BenchRecord:
    """Time callables in this process, with the statistics, checks and options of `bench`.

    The first is the baseline. Since nothing is isolated, the intervals cover this process only, a crash
    takes the process with it, and there is no peak memory. Random states, threads, models and optimizers
    are restored.

    Args:
        steps: Functions or `Step`s, by name.
    """
    stop_if_importing()
    options = Options.among(locals())
    if not isinstance(steps, Mapping) or not steps:
        raise InputError('compare takes a dict of name: callable, such as {"a": f, "b": g}')
    for name, step in steps.items():
        if not callable(step) and not isinstance(step, Step):
            raise InputError(f"{name!r} is a {type(step).__name__}; give a function such as `lambda: net(x)`")
    chosen = machine.find_device(options.device)
    timers = [Timer(as_step(repr(name), step), chosen, seed, cold) for name, step in steps.items()]
    with tempfile.TemporaryDirectory(prefix="torchgauge-") as folder, _borrowed(chosen, threads):
        stage = _InProcess(timers, folder)
        measured = measure(stage, len(timers), options)
        stage.rewind()
        own = (name for each in measured if each.pilot for name in each.pilot.facts.devices)
        environment = machine.environment(next(own, "cpu") if options.device == "cpu" else options.device)
    results = point_results("compare", {}, [{"variant": str(name)} for name in steps], measured, options)
    return BenchRecord(target="compare", environment=environment, options=options, results=results)


@contextmanager
def _borrowed(device: torch.device, threads: int | None) -> Iterator[None]:
    python_state, numpy_state, own_threads = (
        random.getstate(),
        numpy.random.get_state(),
        torch.get_num_threads(),
    )
    used = machine.devices_in_use(device)
    try:
        if threads is not None:
            torch.set_num_threads(threads)
        with torch.random.fork_rng(used, device_type=used[0].type if used else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        if threads is not None:
            torch.set_num_threads(own_threads)


class _Local(Generic[Hosted]):
    """A runner that is a direct call."""

    def __init__(self, timer: Timer, hosted: Hosted) -> None:
        self._timer, self._hosted = timer, hosted
        self.remote = cast(Hosted, Attributes(lambda name: partial(self._call, name)))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            value = getattr(self._hosted, method)(*args, **kwargs)
            self._timer.restore()  # the next callable may share this one's state
            return value
        except Skip:
            raise
        except (Exception, SystemExit) as error:
            raise WorkerError(describe(error)) from error

    def suspend(self) -> None:
        """All variants share one pool of threads, so none is left spinning."""

    def close(self) -> None:
        """The step is the caller's, and lives on."""


class _InProcess:
    """The stage on which the caller's own callables take turns."""

    restarts, cores = False, 1
    clock = staticmethod(time.monotonic)
    others_cpu_s = staticmethod(load.others_cpu_s)

    def __init__(self, timers: list[Timer], folder: str) -> None:
        self._timers, self.folder = timers, folder
        self._start = Start()

    def open(self, variant: int, untouched: bool = False) -> _Local[Timer]:
        if untouched:
            self._start.restore()
        return _Local(self._timers[variant], self._timers[variant])

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> _Local[Witness]:
        """Compiled code keeps its own draws here, since it would stay compiled another way for the caller."""
        if not self._start.kept:
            raise Skip("there is no room for a copy of the parameters")
        self._start.restore()
        timed = self._timers[variant]
        timer = Timer(timed.step, timed.device, timed.seed)
        return _Local(timer, Witness(timer, conditions, trains))

    def rewind(self) -> None:
        self._start.restore()

    def open_meter(self, variant: int, on_accelerator: bool) -> NoReturn:
        raise Skip("the profiler would slow the caller's process")

    def side_by_side(self, tasks: Sequence[Callable[[], object]], width: int) -> None:
        for task in tasks:
            task()

    def open_reference(self, device: str) -> None:
        """Reference kernels would disturb the allocator that the steps share."""

    def learn_from(self, runner: object) -> float:
        return 0.0

    def available_bytes(self) -> float:
        return float("inf")
