"""Samples to intervals and verdicts.

Samples from one process share its luck, so they are not independent evidence. Each process is reduced
to one number, and intervals are formed over processes, on a logarithmic scale.
"""

import math
import threading
from collections.abc import Sequence
from statistics import fmean, median, stdev

from torchgauge.records.bench import Interval, Verdict

CONFIDENCE = 0.95
Samples = Sequence[Sequence[float]]


def prepare() -> None:
    """Import SciPy, which takes a third of a second, while something else is being waited for."""
    threading.Thread(target=t_quantile, args=(1, 1), daemon=True).start()


def t_quantile(freedom: float, comparisons: float = 1) -> float:
    """The half-width of an interval in standard errors, widened for several comparisons (Bonferroni)."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / max(comparisons, 1)))


def mean_interval(values: Sequence[float], comparisons: float = 1) -> Interval:
    """Student's interval for the mean of two or more independent values."""
    centre = fmean(values)
    half = t_quantile(len(values) - 1, comparisons) * stdev(values) / math.sqrt(len(values))
    return Interval(centre, centre - half, centre + half)


def log_interval(logs: Sequence[float], comparisons: float = 1) -> Interval:
    return exponential(mean_interval(logs, comparisons))


def exponential(logs: Interval) -> Interval:
    return Interval(*(math.exp(max(-700.0, min(end, 700.0))) for end in (logs.value, logs.low, logs.high)))


def time_interval(samples: Samples) -> Interval:
    """The median of all samples, with an interval as wide as the processes' medians require."""
    spread = log_interval([math.log(median(process)) for process in samples])
    centre = median(sample for process in samples for sample in process)
    return Interval(centre, centre * spread.low / spread.value, centre * spread.high / spread.value)


def speedup(baseline: Samples, variant: Samples, comparisons: float = 1) -> Interval:
    """Baseline time over variant time. Samples at the same place were timed in the same turn."""
    logs = [
        median(math.log(before / after) for before, after in zip(ours, theirs, strict=True))
        for ours, theirs in zip(baseline, variant, strict=True)
    ]
    return log_interval(logs, comparisons)


def verdict(speedup: Interval, margin: float) -> Verdict:
    """`same` is a claim too: that the whole interval lies within the margin."""
    if speedup.low >= 1 / (1 + margin) and speedup.high <= 1 + margin:
        return "same"
    if speedup.low > 1 and speedup.value > 1 + margin:
        return "faster"
    if speedup.high < 1 and speedup.value < 1 / (1 + margin):
        return "slower"
    return "undecided"


def trend(samples: Samples) -> Interval | None:
    """Time late in a process over time early in it. The machine's drift has no direction, and cancels."""
    if min(map(len, samples)) < 2:
        return None
    thirds = [(process, max(1, len(process) // 3)) for process in samples]
    return log_interval([math.log(median(process[-n:]) / median(process[:n])) for process, n in thirds])
