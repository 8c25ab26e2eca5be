"""What the measuring code needs of the place where a point's variants run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol, TypeVar

from torchgauge.measure.checks.witnessed import Conditions
from torchgauge.measure.measurements import Load, Measured, Pilot
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip

if TYPE_CHECKING:
    from torchgauge.measure.checks.witness import Witness
    from torchgauge.measure.peak_memory import PeakMeter
    from torchgauge.measure.reference import Reference
    from torchgauge.measure.timing import Timer

Progress = Callable[[float], None]


class Finishing(Protocol):
    def finish(self) -> None:
        """Run the code after a setup's `yield`."""


Hosted = TypeVar("Hosted", bound=Finishing, covariant=True)


class Runner(Protocol[Hosted]):
    """Holds one object, in a worker or in this process."""

    @property
    def remote(self) -> Hosted: ...
    def suspend(self) -> None: ...
    def close(self) -> object: ...


class Stage(Protocol):
    """Worker processes for `bench`, this process for `compare`, or a simulation in tests."""

    folder: str
    """Where outputs are kept while they are compared."""
    restarts: bool
    """Whether `open` gives a step in its initial state."""
    cores: int
    """How many tasks `side_by_side` can run at once."""

    def open(self, variant: int, untouched: bool = False) -> "Runner[Timer]":
        """`untouched` asks for a process whose allocator is as a plain script would find it."""

    def open_witness(
        self, variant: int, conditions: Conditions, trains: bool, compiled_draws: bool
    ) -> "Runner[Witness]": ...
    def open_meter(self, variant: int, on_accelerator: bool) -> "Runner[PeakMeter]": ...
    def open_reference(self, device: str) -> "Runner[Reference] | None": ...
    def side_by_side(self, tasks: Sequence[Callable[[], object]], width: int) -> None:
        """Run untimed tasks, `width` at a time, and return when all have ended."""

    def learn_from(self, runner: Runner[Finishing]) -> float:
        """Spare later processes this one's one-off work. Gives the seconds of it that this one was spared."""

    def available_bytes(self) -> float: ...
    def clock(self) -> float: ...
    def others_cpu_s(self) -> float: ...


MOST_AT_ONCE = 12
_ROOM, SPARE_ROOM = 0.85, 0.5
_CROWDED_SLOWDOWN = 8


def fit(stage: Stage, pilots: Sequence[Pilot], room: float = _ROOM) -> bool:
    """Whether a process for each of these fits in memory at once."""
    needed = sum(each.facts.process_bytes for each in pilots)
    return needed < room * stage.available_bytes() and sum(each.facts.device_share for each in pilots) < room


def width(stage: Stage, pilots: Sequence[Pilot], calling: bool = True) -> int:
    """How many processes of these variants may work at once, with cores and memory to spare."""
    # Two setups that write one file could each read the other's. Only CUDA says how full a device is.
    if not all(
        each.facts.self_contained and all(d.startswith("cuda") for d in each.facts.devices) for each in pilots
    ):
        return 1
    count = min(stage.cores // (_cores_needed(pilots) if calling else 1), MOST_AT_ONCE)
    while count > 1 and not all(fit(stage, [each] * count, SPARE_ROOM) for each in pilots):
        count -= 1
    return max(count, 1)


def _cores_needed(pilots: Sequence[Pilot]) -> int:
    """Threads that outnumber the cores spin while they wait for each other, which only compiling repays."""
    on_cpu = [each for each in pilots if not each.facts.devices]
    lost_s = _CROWDED_SLOWDOWN * sum(each.warmup_calls * each.wall_s for each in on_cpu)
    if lost_s < sum(each.first_call_s for each in pilots):
        return 1
    return max((n for each in on_cpu if isinstance(n := each.facts.settings.get("threads"), int)), default=1)


@contextmanager
def ending(runner: Runner[Hosted]) -> Iterator[Hosted]:
    try:
        yield runner.remote
    except Exception:
        release(runner)
        raise
    finish(runner)


def finish(runner: Runner[Finishing]) -> None:
    """Let a setup clean up after its `yield`, then end the process."""
    try:
        runner.remote.finish()
    except Exception:
        runner.close()
        raise
    runner.close()


def release(runner: Runner[Finishing]) -> None:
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
