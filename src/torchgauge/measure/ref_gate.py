"""The gate of `--refs --fail-above`: each later revision against the first, timed in the same turns."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from torchgauge.errors import InputError
from torchgauge.measure.sweeping import Kept, Sweep
from torchgauge.records.base import name_labels
from torchgauge.records.bench import CaseResult
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import ProfileResult
from torchgauge.workloads.sources import REF

Judged = CaseResult | ProfileResult
# The allowed rate of false alarms does not cover the luck of two checkouts' layouts in memory.
_SUREST_PERCENT = 2.0


def check(fail_above: float | None, has_refs: bool) -> None:
    if fail_above is None:
        return
    if not (isinstance(fail_above, Real) and 0 <= fail_above < math.inf):
        raise InputError(f"--fail-above takes a percentage of 0 or more, not {fail_above!r}")
    if not has_refs:
        raise InputError(
            "--fail-above compares revisions; add --refs main,HEAD, or use diff on saved results"
        )


class Gated(Sweep[Kept]):
    """Keeps the gate's findings in the record, as of the points so far."""

    fail_above: float | None = None

    def _merge(self, results: list[Any]) -> None:
        super()._merge(results)
        if self.fail_above is not None:
            gates = (Code.REGRESSED, Code.GATE_PASSED)
            others = [each for each in self.record.findings if each.code not in gates]
            points = self.record.points()  # type: ignore[attr-defined]
            self.record.findings = [*judge(points, self.fail_above, self.record.complete), *others]


def judge(points: Sequence[Sequence[Judged]], fail_above: float, complete: bool = True) -> Iterator[Finding]:
    """A revision fails the gate if it is slower beyond doubt, and by more than `fail_above` percent."""
    limit, evidence = 1 / (1 + fail_above / 100), {"fail_above_percent": fail_above}
    sure = limit if fail_above < _SUREST_PERCENT else 1.0
    pairs = [(first, later) for first, *rest in points for later in rest if first.status == "ok"]
    faults, doubts = list[str](), list[str]()
    for first, later in pairs:
        name = f"{later.workload} {name_labels(later.point)}".strip() + f" at {later.variant[REF]}"
        if later.status == "failed":
            faults.append(f"{name} fails")
        elif any(each.code == Code.MISMATCH for each in later.findings):
            faults.append(f"{name} gives another answer than at {first.variant[REF]}")
        elif (speedup := later.speedup) and speedup.value < limit:
            percents = (f"{1 / each - 1:.1%}" for each in (speedup.value, speedup.high, speedup.low))
            slower = "{} is {} slower ({} to {})".format(name, *percents)
            (faults if speedup.high < sure else doubts).append(slower)
    gate = f"The gate of {fail_above:g}%"
    if faults:
        advice = "`torchgauge profile` with the same --refs says where the time went."
        yield Code.REGRESSED.error(f"{gate} failed: {_some(faults)}.", advice, evidence | {"cases": faults})
    elif complete and not any(later.speedup for _, later in pairs):
        message = f"{gate} failed: no case was timed in two revisions."
        yield Code.REGRESSED.error(message, "See why the cases have no result.", evidence)
    elif complete and doubts:
        message = f"{gate} passed, but only because the machine was too noisy to be sure: {_some(doubts)}."
        yield Code.GATE_PASSED.warning(message, "Measure again with more --rounds.", evidence)
    elif complete:
        yield Code.GATE_PASSED.info(f"{gate} passed.", "", evidence)


def _some(texts: list[str]) -> str:
    return "; ".join(texts[:5]) + (f"; {len(texts) - 5} more" if texts[5:] else "")
