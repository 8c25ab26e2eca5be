"""What the measuring code needs of the place where a point's variants run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.measurements import Load, Measured
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip


class Runner(Protocol):
    """Holds one `runtime.timing.Timer`, in a worker or in this process."""

    def ask(self, method: str, *arguments: Any) -> Any: ...
    def suspend(self) -> None: ...
    def close(self) -> object: ...


class Stage(Protocol):
    """Worker processes for `bench`, this process for `compare`, or a simulation in tests."""

    folder: str
    """Where outputs are kept while they are compared."""
    restarts: bool
    """Whether `open` gives a step in its initial state."""

    def open(self, variant: int, untouched: bool = False) -> Runner:
        """`untouched` asks for a process whose allocator is as a plain script would find it."""
        ...

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> Runner:
        """Holds a `runtime.witness.Witness`."""
        ...

    def open_reference(self) -> Runner | None: ...
    def learn_from(self, runner: Runner) -> None: ...
    def available_bytes(self) -> float: ...
    def clock(self) -> float: ...
    def others_cpu_s(self) -> float: ...


@contextmanager
def ending(runner: Runner) -> Iterator[Runner]:
    try:
        yield runner
    except Exception:
        release(runner)
        raise
    finish(runner)


def finish(runner: Runner) -> None:
    """Let a setup clean up after its `yield`, then end the process."""
    try:
        runner.ask("finish")
    except Exception:
        runner.close()
        raise
    runner.close()


def release(runner: Runner) -> None:
    """The same after a fault, when a second one would only hide the first."""
    with suppress(WorkerError, Skip):
        finish(runner)


@contextmanager
def recording_load(stage: Stage, load: Load) -> Iterator[None]:
    """Add the time spent inside to `load`, with what other programs took meanwhile."""
    began, others_s = stage.clock(), stage.others_cpu_s()
    yield
    load.others_s += stage.others_cpu_s() - others_s
    load.seconds += stage.clock() - began


@contextmanager
def recording_faults(measured: Measured) -> Iterator[None]:
    """Make whatever goes wrong inside the case's result, and carry on."""
    try:
        yield
    except WorkerError as error:
        measured.failure = error.failure
    except Skip as skip:
        measured.skipped = str(skip)
