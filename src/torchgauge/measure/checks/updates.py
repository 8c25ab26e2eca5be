"""Comparing one parameter's updates in two runs, on the elements whose gradients have agreed so far."""

import math

import numpy
from numpy.linalg import norm

from torchgauge.measure.checks.matching import History
from torchgauge.measure.checks.outputs import Difference, Tolerance

_EPSILON = {"float64": 2**-52, "complex128": 2**-52, "float16": 2**-10, "bfloat16": 2**-7}
_SINGLE_EPSILON = 2**-23
# The error of a gradient's element up to which it counts, and the part of its update that rounding may take.
_RELIABLE, _MOST_ROUNDING = 0.05, 0.4
_WRONG_SHARE, _FEWEST_WRONG = 0.05, 3


class Updates:
    """Takes the calls in order. `judged` counts the elements on which a wrong update would have shown."""

    def __init__(self, ours: History, theirs: History, tolerance: Tolerance, gradient_rtol: float) -> None:
        self._ours, self._theirs, self._tolerance = ours, theirs, tolerance
        # An unseen gradient is taken to be as good as its precision; a parameter with none follows others.
        self._assumed = min(gradient_rtol, 0.9 * _RELIABLE)
        self._errors = numpy.zeros(len(ours.first.start))
        self.judged = 0

    def difference(self, at: int, factor: float) -> Difference | None:
        """`factor` brings their gradient to the scale of ours."""
        ours, theirs = self._ours.states[at], self._theirs.states[at]
        if ours.gradient and theirs.gradient:
            gaps = numpy.abs(ours.gradient.sample - theirs.gradient.sample * factor)
            errors = numpy.where(gaps == 0, 0.0, gaps / numpy.abs(ours.gradient.sample))
        else:
            errors = numpy.full(len(ours.start), self._assumed)
        self._errors = numpy.maximum(self._errors, errors)
        left, right = ours.after - ours.before, theirs.after - theirs.before
        moved = (self._errors < _RELIABLE) & ((left != 0) | (right != 0)) & numpy.isfinite(left)
        if not moved.any():
            return None
        earlier = max(float(norm((each.after - each.before)[moved])) for each in self._ours.states[: at + 1])
        size = numpy.maximum(numpy.abs(left), (earlier or norm(right[moved])) / math.sqrt(moved.sum()))
        epsilon = sum(_EPSILON.get(each.dtype, _SINGLE_EPSILON) for each in (ours, theirs))
        rounding = epsilon * numpy.maximum(numpy.abs(ours.after), numpy.abs(ours.before))
        # In half precision only the smallest weights can show a small update at all.
        judged = moved & (rounding < _MOST_ROUNDING * size)
        self.judged += int(judged.sum())
        if not judged.any() or (left == right).all():
            return None
        rtol = 2 * Tolerance(self._tolerance.rtol).relative(ours.dtype, theirs.dtype)
        gaps = numpy.nan_to_num(numpy.abs(left - right), nan=1e30, posinf=1e30)
        excess = ((gaps - rounding - (self._tolerance.atol or 0.0)) / size - 4 * self._errors)[judged]
        wrong = (excess > rtol).sum() >= max(_WRONG_SHARE * len(excess), _FEWEST_WRONG)
        # The size that the worst twentieth reach, so that a few odd elements set neither error nor excuse.
        error = max(float(numpy.quantile(excess, 1 - _WRONG_SHARE)), 0.0)
        name, elements = f"the update of {self._ours.name}", len(left)
        return Difference(name, elements, error, rtol, float(gaps.max()), error, int(wrong), kind="update")
