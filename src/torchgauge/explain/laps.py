"""The steps of a script's one run, and the time of a usual one."""

from collections import Counter
from statistics import fmean, median

import msgspec

from torchgauge import units
from torchgauge.explain.captures import Rehearsal, Turn
from torchgauge.explain.inspection import Inspection
from torchgauge.measure.measurements import StepFacts
from torchgauge.records.profile import Detail
from torchgauge.workloads.scripts.facts import ScriptFacts

COMPILING = "compilation"
_PARTS, _WARMING_SHARE = 5, 0.2


class Lap(msgspec.Struct):
    """One step. `interlude` names what it did that a usual step does not."""

    seconds: float
    interlude: str | None = None


class ScriptCapture(msgspec.Struct):
    """A trace, of whose marked steps only those at `kept` count."""

    path: str
    detail: Detail
    rehearsal: Rehearsal
    turn: Turn
    kept: list[int]


class Followed(msgspec.Struct, kw_only=True):
    """What one run of a script gave. `timed` is its last stretch of steps without the profiler, if any.

    `early` are steps from before any capture of the device, which can leave later ones slower.
    """

    capture: ScriptCapture
    timed: list[Lap]
    early: list[Lap]
    steps: int
    ended: bool
    facts: StepFacts
    script: ScriptFacts
    inspection: Inspection


def usual(laps: list[Lap]) -> list[int]:
    """The places of those with no interlude. What most steps do is none."""
    common = {name for name, count in Counter(lap.interlude for lap in laps).items() if 2 * count > len(laps)}
    return [at for at, lap in enumerate(laps) if lap.interlude in {None, *common}] or list(range(len(laps)))


def step_s(laps: list[Lap], period: int = 1) -> float:
    """The median of a few stretches' means.

    Batches differ in size and come in bursts, so only a mean adds up to the run's time. The median keeps
    out a stall of the machine.
    """
    seconds = [laps[at].seconds for at in usual(laps)]
    seconds = seconds[int(_WARMING_SHARE * len(seconds)) :]
    size = max(len(seconds) // _PARTS // period, 1) * period
    ends = range(len(seconds), size - 1, -size)
    return median(fmean(seconds[end - size : end]) for end in ends) if ends else fmean(seconds)


def account(laps: list[Lap]) -> list[str]:
    """Sentences about the steps that were timed, and those that were not counted."""
    counted = set(usual(laps))
    others = [lap for at, lap in enumerate(laps) if at not in counted]
    sentences = [f"Its time is that of {len(counted):,} step{'s' * (len(counted) > 1)} without the profiler."]
    if others:
        kinds = " or ".join(dict.fromkeys(str(lap.interlude) for lap in others))
        share = sum(lap.seconds for lap in others) / sum(lap.seconds for lap in laps)
        sentences.append(
            f"{len(others):,} more with {kinds} took {units.seconds(fmean(lap.seconds for lap in others))} "
            f"each, {share:.0%} of the run, and are left out."
        )
    return sentences
