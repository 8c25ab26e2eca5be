"""A candidate, and what the search needs of whoever judges candidates."""

from dataclasses import dataclass, field
from typing import Protocol

from torchgauge.records.bench import Interval
from torchgauge.records.device import Device
from torchgauge.records.findings import Finding
from torchgauge.records.oplog import OpLog
from torchgauge.records.transforms import Compiling, Transform
from torchgauge.records.tune import Fate
from torchgauge.tuning.survey import Survey
from torchgauge.workloads import recipes

# To be kept, a change must seem to give this much, and surely give something.
LEAST_GAIN = 1.025


def earns(gain: Interval) -> bool:
    return gain.value > LEAST_GAIN and gain.low > 1


@dataclass(eq=False)
class Candidate:
    """The step under `transforms`. One with a `fault` can never win.

    `screened` is its rough speed-up over the baseline.
    """

    transforms: tuple[Transform, ...]
    screened: float | None = None
    peak_bytes: int | None = None
    fault: Fate | None = None
    fate: Fate = "no_gain"
    reason: str = ""
    findings: list[Finding] = field(default_factory=list)

    @property
    def changes(self) -> list[str]:
        return list(map(recipes.phrase, self.transforms))

    @property
    def compiles(self) -> bool:
        return any(isinstance(each, Compiling) for each in self.transforms)

    def refuse(self, fault: Fate, reason: str) -> None:
        self.fault, self.reason = fault, reason


@dataclass
class Confirmed:
    """The winner beside the baseline. `faster` says whether it surely is."""

    speedup: Interval
    faster: bool
    baseline_s: float | None
    output_error: float | None = None
    break_even_calls: int | None = None
    findings: list[Finding] = field(default_factory=list)


class Judge(Protocol):
    """Measures candidates, or estimates them. It refuses those that fail, or that it has no time for."""

    device: Device
    """What logs are captured for."""
    runs: bool
    """Whether it runs the step."""

    def start(self, baseline: Candidate) -> Survey | None:
        """Take the candidate that others are held against. None if it cannot run."""

    def race(self, leader: Candidate, rivals: list[Candidate]) -> dict[Candidate, Interval]:
        """Each rival's rough speed-up over the leader."""

    def approve(self, candidate: Candidate) -> bool:
        """Whether it is known to give the baseline's answer."""

    def peak(self, candidate: Candidate) -> int | None: ...
    def log(self, candidate: Candidate) -> OpLog | None: ...
    def confirm(self, winner: Candidate) -> Confirmed | None: ...
    def spare_s(self) -> float:
        """The time that is left for searching."""
