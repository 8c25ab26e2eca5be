"""`tg.compare`"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from torchgauge.errors import InputError
from torchgauge.measure.checks.rewinding import Start
from torchgauge.measure.checks.witness import Witness
from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.points import measure
from torchgauge.measure.results import point_results
from torchgauge.measure.timing import Timer
from torchgauge.records.bench import BenchRecord, Options
from torchgauge.records.failures import describe
from torchgauge.workers import load, machine
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip, Step
from torchgauge.workloads.cases import as_step
from torchgauge.workloads.stop import stop_if_importing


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
    takes the process with it, and there is no peak memory. Random states, threads, parameters and optimizers
    are restored.
    """
    stop_if_importing()
    if not isinstance(steps, Mapping) or not steps:
        raise InputError('compare takes a dict of name: callable, such as {"a": f, "b": g}')
    for name, step in steps.items():
        if not callable(step) and not isinstance(step, Step):
            raise InputError(f"{name!r} is a {type(step).__name__}; give a function such as `lambda: net(x)`")
    options = Options(
        device=str(device),
        threads=threads,
        budget_s=budget,
        rounds=rounds,
        warmup_s=warmup,
        max_warmup_s=max_warmup,
        margin_percent=margin,
        rtol=rtol,
        atol=atol,
        cold=cold,
        seed=seed,
    )
    chosen = machine.find_device(options.device)
    timers = [Timer(as_step(repr(name), step), chosen, seed, cold) for name, step in steps.items()]
    with tempfile.TemporaryDirectory(prefix="torchgauge-") as folder, _borrowed(chosen, threads):
        environment = machine.environment(options.device)
        stage = _InProcess(timers, folder)
        measured = measure(stage, len(timers), options, lambda _: None)
        stage.rewind()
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


class _Local:
    """A runner that is a direct call."""

    def __init__(self, timer: Timer, host: object = None) -> None:
        self._timer, self._host = timer, host or timer

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            value = getattr(self._host, method)(*arguments)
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

    restarts = False
    clock = staticmethod(time.monotonic)
    others_cpu_s = staticmethod(load.others_cpu_s)

    def __init__(self, timers: list[Timer], folder: str) -> None:
        self._timers, self.folder = timers, folder
        self._start = Start()

    def open(self, variant: int, untouched: bool = False) -> _Local:
        if untouched:
            self._start.restore()
        return _Local(self._timers[variant])

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> _Local:
        """Compiled code keeps its own draws here, since it would stay compiled another way for the caller."""
        if not self._start.kept:
            raise Skip("there is no room for a copy of the parameters")
        self._start.restore()
        timed = self._timers[variant]
        timer = Timer(timed.step, timed.device, timed.seed)
        return _Local(timer, Witness(timer, conditions, trains))

    def rewind(self) -> None:
        self._start.restore()

    def open_reference(self) -> None:
        """Reference kernels would disturb the allocator that the steps share."""

    def learn_from(self, runner: object) -> None:
        """There are no later processes to prepare."""

    def available_bytes(self) -> float:
        return float("inf")
