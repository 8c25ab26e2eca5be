"""Compare the ranks of one job."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from torchgauge import units
from torchgauge.records.findings import Code, Finding
from torchgauge.records.trace import LateRank, StepRow, TraceResult

_LEAST_LAG = 0.05
Floats = NDArray[np.float64]


def rank_in_name(file: str) -> int | None:
    """The rank in a name such as `rank-3.json` or `worker3.json`, for traces that do not record theirs."""
    found = re.search(r"(?i)(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,7})(?!\d)", file)
    return int(found[1]) if found else None


def straggler(results: list[TraceResult], late: Sequence[LateRank] = ()) -> Finding | None:
    """Find the rank that the others wait for, or say in `straggler_unclear` why a difference proves none.

    Collectives make every rank's step equally long, so the slow one is that which spends the most time
    on anything else. If none does, it is the one that waits least in them.
    """
    by_rank: dict[int, list[TraceResult]] = {}
    for result in results:
        if result.rank is not None and result.step_us and not result.truncated:
            by_rank.setdefault(result.rank, []).append(result)
    sizes = {result.world_size for result in results if result.world_size is not None}
    if len(by_rank) < 2 or len(sizes) > 1:
        return None
    job = _Job(by_rank, max([len(by_rank), *sizes]), late)
    found = [each for each in (job.works_longest(), job.waits_least()) if each]
    return min(found, key=lambda each: each.code != Code.STRAGGLER, default=None)


class _Job:
    """Times have a row for each rank in hand, and a column for each step that all of them have."""

    def __init__(self, by_rank: dict[int, list[TraceResult]], size: int, late: Sequence[LateRank]) -> None:
        self.ranks, self.size = list(by_rank), size
        self.doing = {each.rank: each for each in late if each.doing}
        self.files = [traces[0].file for traces in by_rank.values()]
        steps = _shared([[step for each in traces for step in each.steps] for traces in by_rank.values()])

        def times(of: Callable[[StepRow], float]) -> Floats:
            return np.array([[of(step) for step in row] for row in steps])

        self.step = times(lambda step: step.duration_us)
        self.exposed = times(lambda step: step.parts_us.get("communication", 0.0))
        self.collective = times(lambda step: step.collective_us)

    def works_longest(self) -> Finding | None:
        own = self.step - self.exposed
        slow = int(own.mean(axis=1).argmax())
        lag = _excess(own, slow)
        waited = -_excess(self.exposed, slow) if self.collective.any() else lag
        what = "apart from exposed communication its step takes"
        return self._judge(slow, own, what, np.minimum(lag, waited), "the others do not wait longer for that")

    def waits_least(self) -> Finding | None:
        slow = int(self.collective.mean(axis=1).argmin())
        # A rank that began its step early waits for the others, and its step is longer by as much.
        lag = -_excess(self.collective, slow) + np.minimum(_excess(self.step, slow), 0)
        doubt = "its step is shorter too, so it may only have started later"
        return self._judge(slow, self.collective, "its collectives take", lag, doubt)

    def _doing(self, rank: int) -> str:
        if (late := self.doing.get(rank)) is None:
            return ""
        return (
            f" It spends {units.microseconds(late.doing_us or 0)} a step more than the others {late.doing}."
        )

    def _judge(self, slow: int, times: Floats, what: str, lag: Floats, doubt: str) -> Finding | None:
        """`lag` is the part of the rank's difference in `times` that held the others up."""
        least = _LEAST_LAG * np.median(self.step, axis=0)
        mine, usual = times[slow].mean(), np.median(np.delete(times, slow, axis=0).mean(axis=1))
        if abs(mine - usual) < least.mean():
            return None
        rank, file, given, steps = self.ranks[slow], self.files[slow], len(self.ranks), len(lag)
        late = int(np.count_nonzero(lag >= least))
        others = "the other rank" if given == 2 else "the median other rank"
        fact = f"{what} {units.microseconds(mine)}, against {units.microseconds(usual)} on {others}"
        partial = given < self.size
        ranks = f"{given} of {self.size} ranks" if partial else f"{given} ranks"
        basis = f"{steps:,} step{'s' * (steps > 1)} on {ranks}"
        evidence = {"ranks": given, "world_size": self.size, "steps": steps, "late_steps": late}
        if 2 * late > steps and (steps > 1 or not partial):
            title = "the slowest of the ranks given" if partial else "the straggler"
            missing = " A rank that is missing may be slower still." * partial
            return Code.STRAGGLER.warning(
                f"Rank {rank} is {title}: {fact}.{self._doing(rank)} This rests on {basis}.{missing}",
                f"Run `torchgauge diff` on another rank's trace and {file} to see what differs.",
                {"rank": rank, "file": file, "at_stake_us": float(abs(mine - usual)), **evidence},
            )
        if late:
            doubt = f"it is late in only {late} of the steps" if steps > 1 else "that may not recur"
        return Code.STRAGGLER_UNCLEAR.info(
            f"Rank {rank} differs: {fact}. But {doubt}. No straggler can be named from {basis}.",
            "Record several more steps" + (", and pass every rank's trace." if partial else "."),
            evidence,
        )


def _shared(by_rank: list[list[StepRow]]) -> list[list[StepRow]]:
    """Match the ranks' steps by name where that tells them apart, else in order."""
    named = [{step.name: step for step in steps} for steps in by_rank]
    names = [name for name in named[0] if all(name in each for each in named)]
    if names and list(map(len, named)) == list(map(len, by_rank)):
        return [[each[name] for name in names] for each in named]
    return [steps[: min(map(len, by_rank))] for steps in by_rank]


def _excess(times: Floats, row: int) -> Floats:
    """In each step, one rank's time less the median of the others'."""
    return times[row] - np.median(np.delete(times, row, axis=0), axis=0)
