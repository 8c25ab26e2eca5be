"""Comparing one case between two saved runs, which met the machine at different speeds.

Each run timed reference kernels between its blocks. A step slows with the machine as some mixture of those
kernels does, and the drift within the two runs reveals which: we regress each process's log time on the
kernels' log times and on which run it belongs to (an analysis of covariance).
"""

import math
from typing import NamedTuple

import numpy

from torchgauge.measure import stats
from torchgauge.records.bench import CaseResult, Interval

# Without reference kernels, this much drift between runs is allowed for.
UNKNOWN_DRIFT = 1.15
# Where the runs say nothing of the mixture: equal weights that sum to one, give or take these.
_WEIGHT_DEVIATION, _SUM_DEVIATION = 0.5, 0.3
# What the kernels miss: a share of the correction and of their own largest change, and a little in any case.
# The second covers a step that follows a kernel more closely than the fit could see within either run.
_MISSED_SHARE, _MISSED = 0.15, 0.015
_STALL = math.log(2)


class Corrected(NamedTuple):
    """`drift` is how much slower the machine was the second time, or None if that is not known."""

    speedup: Interval
    drift: float | None


def compare(before: CaseResult, after: CaseResult, comparisons: int, same_environment: bool) -> Corrected:
    """Time before over time after, as if the machine had not changed speed.

    In another environment the reference kernels are no fixed yardstick (a new torch changes them too),
    so the plain ratio is reported, with an interval that covers the corrected one as well.
    """
    times = _levels(before.samples_s + after.samples_s)
    earlier = numpy.arange(len(times)) < len(before.samples_s)
    shared = [name for name in before.reference_s if name in after.reference_s]
    kernels = [_levels(before.reference_s[name] + after.reference_s[name]) for name in shared]

    plain, error, freedom = _fit(times, earlier, [])
    if not kernels:
        half = stats.t_quantile(freedom, comparisons) * error + math.log(UNKNOWN_DRIFT)
        return Corrected(stats.exponential(Interval(plain, plain - half, plain + half)), None)
    centre, error, freedom = _fit(times, earlier, kernels)
    moved = max(abs(each[earlier].mean() - each[~earlier].mean()) for each in kernels)
    error = math.hypot(error, _MISSED_SHARE * (centre - plain), _MISSED_SHARE * moved, _MISSED)
    half = stats.t_quantile(freedom, comparisons) * error
    value = centre if same_environment else plain
    speedup = Interval(value, min(centre, value) - half, max(centre, value) + half)
    return Corrected(stats.exponential(speedup), math.exp(min(centre - plain, 700.0)))


def mean_s(result: CaseResult) -> float:
    """The time that the correction starts from."""
    return math.exp(_levels(result.samples_s).mean())


def _levels(samples: list[list[float]]) -> numpy.ndarray:
    """Each process's mean log time, with stalls capped. Unlike medians, means mix as the kernels do."""
    levels = []
    for process in map(numpy.log, samples):
        middle = numpy.median(process)
        levels.append(process.clip(middle - _STALL, middle + _STALL).mean())
    return numpy.array(levels)


def _fit(
    times: numpy.ndarray, earlier: numpy.ndarray, kernels: list[numpy.ndarray]
) -> tuple[float, float, float]:
    """How much longer the earlier run took at equal kernel times, with standard error and freedom left."""
    count = len(kernels)
    data = numpy.column_stack([numpy.ones(len(times)), earlier, *(each - each.mean() for each in kernels)])
    prior, expected = numpy.zeros((count + 1, count + 2)), numpy.zeros(count + 1)
    if kernels:
        prior[:count, 2:], expected[:count] = (
            numpy.eye(count) / _WEIGHT_DEVIATION,
            1 / count / _WEIGHT_DEVIATION,
        )
        prior[count, 2:], expected[count] = 1 / _SUM_DEVIATION, 1 / _SUM_DEVIATION
    scatter = float(times.std())
    for _ in range(8):  # the scatter sets how far the data outweigh the prior, and follows from the fit
        weighted = data / (scale := max(scatter, 1e-4))
        covariance = numpy.linalg.inv(weighted.T @ weighted + prior.T @ prior)
        fitted = covariance @ (weighted.T @ times / scale + prior.T @ expected)
        freedom = max(1.0, len(times) - float(numpy.trace(covariance @ weighted.T @ weighted)))
        scatter = math.sqrt(float(((times - data @ fitted) ** 2).sum()) / freedom)
    return float(fitted[1]), math.sqrt(covariance[1, 1]), freedom
