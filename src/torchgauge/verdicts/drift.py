"""Comparing one case between two saved runs, which met the machine at different speeds.

Each run timed reference kernels between its blocks. The step slows with the machine as some mixture of
those kernels does, and we do not know which, so the interval covers every one of them.
"""

import math
from statistics import fmean, median, variance
from typing import NamedTuple

from torchgauge import stats
from torchgauge.records.bench import CaseResult, Interval

# Without reference kernels, all we know is that shared machines drift by this much between runs.
UNKNOWN_DRIFT = 1.15


class Corrected(NamedTuple):
    """`drift` is how much slower the machine was the second time, or None if that is not known."""

    speedup: Interval
    drift: float | None


def compare(before: CaseResult, after: CaseResult, comparisons: int, same_environment: bool) -> Corrected:
    """Time before over time after, as if the machine had not changed speed.

    In another environment the reference kernels are no fixed yardstick (a new torch changes them too),
    so the plain ratio is reported, with an interval that covers the corrected ones as well.
    """
    old, new = ([math.log(median(process)) for process in each.samples_s] for each in (before, after))
    plain = _difference(old, new, comparisons)
    corrected = [
        _difference(_relative(before, kernel), _relative(after, kernel), comparisons)
        for kernel in before.reference_s
        if kernel in after.reference_s
    ]
    if not corrected:
        allowance = math.log(UNKNOWN_DRIFT)
        return Corrected(
            stats.exponential(Interval(plain.value, plain.low - allowance, plain.high + allowance)), None
        )
    centre = median(each.value for each in corrected)
    candidates = corrected if same_environment else [*corrected, plain]
    low, high = min(each.low for each in candidates), max(each.high for each in candidates)
    speedup = Interval(centre if same_environment else plain.value, low, high)
    return Corrected(stats.exponential(speedup), math.exp(centre - plain.value))


def _relative(result: CaseResult, kernel: str) -> list[float]:
    return stats.log_ratios(result.samples_s, result.reference_s[kernel])


def _difference(old: list[float], new: list[float], comparisons: int) -> Interval:
    """Welch's interval for the difference of two means."""
    parts = [(variance(each) / len(each), len(each) - 1) for each in (old, new)]
    total, centre = sum(part for part, _ in parts), fmean(old) - fmean(new)
    freedom = total**2 / sum(part**2 / count for part, count in parts) if total > 1e-100 else 1
    half = stats.t_quantile(freedom, comparisons) * math.sqrt(total)
    return Interval(centre, centre - half, centre + half)
