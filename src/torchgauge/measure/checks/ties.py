"""Whether two runs' indices, flags or whole numbers differ only where the scores behind them nearly tie."""

import math

import numpy

from torchgauge.measure.checks.scales import scale_of, values
from torchgauge.measure.checks.witnessed import Output, Scores


@numpy.errstate(all="ignore")
def untied(ours: Output, theirs: Output, scores: Scores, share: float) -> int:
    """How many elements differ although their scores are further apart than `share` of their size."""
    left, right = (values(each).astype(numpy.int64) for each in (ours, theirs))
    behind, scale = values(scores.values).astype(numpy.float64), scale_of(scores.values).overall
    places = numpy.flatnonzero(left != right)
    left, right = left[places], right[places]
    if scores.dim is None:
        assert scores.margins
        size, gap = numpy.abs(behind[places]), numpy.abs(values(scores.margins)[places])
        possible = numpy.abs(left - right) == 1
    else:
        shape = scores.values.shape
        count, inner = shape[scores.dim], math.prod(shape[scores.dim + 1 :])
        picks = math.prod(ours.shape) * count // len(behind)
        first = places // (picks * inner) * count * inner + places % inner
        possible = (right >= 0) & (right < count)
        best, chosen = (behind[first + each.clip(0, count - 1) * inner] for each in (left, right))
        size, gap = numpy.abs(best), numpy.where(best == chosen, 0, numpy.abs(best - chosen))
    return int((~(possible & (gap <= share * numpy.maximum(size, scale)))).sum())
