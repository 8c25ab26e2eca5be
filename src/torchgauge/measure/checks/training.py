"""Comparing two runs of a step call by call: outputs, and the gradients and updates of its parameters.

Two right runs drift apart, since each update starts from slightly other gradients. So an update is judged
on the elements whose gradients agreed, and later calls are allowed what the drift so far can explain.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

import numpy
from numpy.linalg import norm

from torchgauge.measure.checks import matching
from torchgauge.measure.checks.matching import History
from torchgauge.measure.checks.outputs import Difference, Tolerance, differences, incomparable
from torchgauge.measure.checks.witnessed import Gradient, ParameterState, Snapshot

Histories = tuple[History, History]

CLOSELY_CHECKED_CALLS = 3
_EPSILON = {"float64": 2**-52, "complex128": 2**-52, "float16": 2**-10, "bfloat16": 2**-7}
_SINGLE_EPSILON = 2**-23
# One ReLU that rounding tips the other way moves a float32 gradient by up to this many times the tolerance.
_KINK, _KINK_IN_NORM, _LOOSEST_KINK = 100, 10, 1e-2
# A gradient that is zero on paper is all rounding, so none is measured against less than this share of most.
_LEAST_SHARE = 0.1
_RELIABLE, _WRONG_SHARE, _FEWEST_WRONG = 0.05, 0.05, 3
_UPDATE_NORM_RTOL = 0.3
# Per unit of drift; once the runs are unwatched between checks; and the drift at which comparing ends.
_DRIFT_GAIN, _LATE_SLACK, _MOST_DRIFT = 3.0, 0.25, 0.02
_MOST_NORM_SLACK = 0.2


@dataclass
class Comparison:
    """What is not identical on each call, up to where the runs can be compared.

    `gradients` counts the elements of gradients and updates that were compared; `unseen` says what was not.
    """

    calls: list[dict[str, Difference]] = field(default_factory=list)
    gradients: int = 0
    unseen: str = ""
    last_call: int = 0


def compare(ours: list[Snapshot], theirs: list[Snapshot], tolerance: Tolerance) -> Comparison:
    count = min(len(ours), len(theirs))
    ours, theirs = ours[:count], theirs[:count]
    with numpy.errstate(all="ignore"):
        return _Runs(ours, theirs, tolerance).compare()


def precisions(run: list[Snapshot]) -> list[str]:
    """The dtypes of the parameters that get gradients."""
    return sorted({state.dtype for each in run for state in each.parameters if state.gradient})


def totals(snapshot: Snapshot) -> tuple[float, float]:
    """The norm of all the parameters' gradients, and of all their updates."""
    states = [each for each in snapshot.parameters if not each.is_input]
    updated = any(each.update for each in states)
    used = [each.gradient for each in states if each.gradient and (each.held or each.update or not updated)]
    return math.hypot(*(each.norm for each in used if each.seen != "taken")), math.hypot(
        *(each.update for each in states)
    )


def gradient_rtol(rtol: float, gain: float = _KINK) -> float:
    return max(rtol, min(gain * rtol, _LOOSEST_KINK))


class _Runs:
    def __init__(self, ours: list[Snapshot], theirs: list[Snapshot], tolerance: Tolerance) -> None:
        self._ours, self._theirs, self._tolerance = ours, theirs, tolerance
        self._all = [matching.histories(run) for run in (ours, theirs)]
        self._active = [_trained(found, run) for found, run in zip(self._all, (ours, theirs), strict=True)]
        self._pairs, self._ours_left, self._theirs_left = matching.match(*self._active)
        self._result = Comparison(gradients=sum(pair[0].first.elements for pair in self._pairs))
        self._gradient_errors: dict[str, numpy.ndarray] = {}

    def compare(self) -> Comparison:
        result, drift = self._result, 0.0
        lone = list(self._without_partner())
        for at, (ours, theirs) in enumerate(zip(self._ours, self._theirs, strict=True)):
            close = ours.call <= CLOSELY_CHECKED_CALLS
            slack = _DRIFT_GAIN * drift if close else _LATE_SLACK * bool(drift)
            found = [*(lone if not at else []), *self._absences(at)]
            if self._overflowed(at):
                result.unseen = "a GradScaler skipped an update"
                result.calls.append({} if at else differences(ours, theirs, self._tolerance))
                break
            if close or (drift <= _MOST_DRIFT and math.isfinite(sum(totals(ours)))):
                found += [*self._outputs(at, slack), *self._changes(at, slack, close)]
                result.last_call = ours.call
            elif not any(totals(each)[1] for each in self._ours[:at]):
                found += self._update_norm(at, self._pairs, "the updates")
            result.calls.append({each.name: each for each in found})
            drift = max(drift, self._drift(at))
        return result

    def _rtol(self, pair: Histories) -> float:
        return self._tolerance.relative(*(each.first.dtype for each in pair))

    def _drift(self, at: int) -> float:
        """How far apart the parameters are, as a share of the way that they have come."""
        apart, moved = 0.0, 0.0
        for ours, theirs in self._pairs:
            left, right = (each.states[at].after - each.first.start for each in (ours, theirs))
            weight = ours.first.elements / len(left)
            apart, moved = apart + weight * norm(left - right) ** 2, moved + weight * norm(left) ** 2
        share = math.sqrt(apart / moved) if moved else 0.0
        if any(each.updated for each in self._ours_left):  # unmatched, so only the precision tells
            share = max(share, math.sqrt(self._tolerance.relative(self._ours_left[0].first.dtype)))
        return share if math.isfinite(share) else 1.0

    def _overflowed(self, at: int) -> bool:
        both = (self._ours[at], self._theirs[at])
        return any(each.scales_loss and not math.isfinite(totals(each)[0]) for each in both)

    def _outputs(self, at: int, slack: float) -> Iterator[Difference]:
        found = differences(self._ours[at], self._theirs[at], self._tolerance)
        moved = differences(self._ours[at], self._ours[0], Tolerance()) if found and slack else {}
        for name, each in found.items():
            drifted = name in moved and (
                each.kind == "integers" or each.spread <= each.allowed + slack * moved[name].spread
            )
            yield replace(each, wrong=0, problem="") if drifted else each

    def _without_partner(self) -> Iterator[Difference]:
        """Parameters that one run trains and the other leaves alone."""
        ours, theirs = self._active
        if (
            ours
            and not theirs
            and self._theirs[-1].differentiated
            and not any(map(_idle_but_held, self._all[1]))
        ):
            if not _returns_gradients(self._ours[0], ours):
                self._result.unseen = "this variant takes its gradients where they cannot be watched"
            self._ours_left = []
            return
        if (
            theirs
            and not ours
            and self._ours[-1].differentiated
            and not any(map(_idle_but_held, self._all[0]))
        ):
            if not _returns_gradients(self._theirs[0], theirs):
                self._result.unseen = "the baseline takes its gradients where they cannot be watched"
            self._theirs_left = []
            return
        rearranged = bool(self._ours_left and self._theirs_left)
        for side, left in enumerate((self._ours_left, self._theirs_left)):
            for each in list(left):
                twins = [other for other in self._all[1 - side] if matching.started_alike(each, other)]
                if twins and all(other.active for other in twins):  # a second copy, or its gradient is unused
                    left.remove(each)
                elif not rearranged:
                    left.remove(each)
                    if twins or (not side and not (each.first.is_input and theirs)):
                        yield incomparable(each.name, _LONE[side, each.updated])

    def _absences(self, at: int) -> Iterator[Difference]:
        """What one run did on this call and the other did not, which no rounding explains."""
        updates = [any(pair[side].states[at].update for pair in self._pairs) for side in (0, 1)]
        stepped = [
            any((seen := pair[side].states[at].gradient) and seen.seen == "optimizer" for pair in self._pairs)
            for side in (0, 1)
        ]
        for side in (0, 1):
            if updates[side] and not updates[1 - side] and not stepped[1 - side]:
                yield incomparable(
                    "the update", "is never made" if not side else "is one that the baseline does not make"
                )
        for pair in self._pairs:
            ours, theirs = (each.states[at] for each in pair)
            if ours.gradient and ours.gradient.norm and not theirs.gradient and not theirs.update:
                yield incomparable(f"the gradient of {pair[0].name}", "is missing")

    def _changes(self, at: int, slack: float, close: bool) -> Iterator[Difference]:
        both = [
            (pair, left, right)
            for pair in self._pairs
            if (left := pair[0].states[at].gradient) and (right := pair[1].states[at].gradient)
        ]
        ours, theirs = (math.hypot(*(each[side].norm for each in both)) for side in (1, 2))  # type: ignore[union-attr]
        # With no optimizer to show what is used, the same update may come from a scaled gradient.
        scaled = any(
            gradient.seen != "optimizer" and (history.updated or run[at].scales_loss)
            for pair, *gradients in both
            for history, gradient, run in zip(pair, gradients, (self._ours, self._theirs), strict=True)
        )
        factor = ours / theirs if scaled and 0 < theirs < math.inf else 1.0
        if both and not scaled:
            rtol = gradient_rtol(max(self._rtol(each[0]) for each in both), _KINK_IN_NORM)
            yield from _norms("the gradients", ours, theirs, rtol + min(slack, _MOST_NORM_SLACK))
        sizes = [left.norm / math.sqrt(pair[0].first.elements) for pair, left, _ in both]
        usual = median([size for size in sizes if size > 0] or [0.0])
        for pair, left, right in both:
            yield from self._gradient(pair, left, right, factor, usual, slack)
        if close:
            for pair in self._pairs:
                yield from self._update(pair, at, factor)
        yield from self._update_norm(at, self._pairs, "the updates")
        yield from self._rearranged(at, slack)

    def _gradient(
        self, pair: Histories, ours: Gradient, theirs: Gradient, factor: float, usual: float, slack: float
    ) -> Iterator[Difference]:
        name, elements = f"the gradient of {pair[0].name}", pair[0].first.elements
        if math.isfinite(ours.norm) != math.isfinite(theirs.norm):
            yield incomparable(name, "has NaN or infinity in one run alone")
            return
        if not (gap := float(norm(ours.sketch - theirs.sketch * factor))) > 0:
            return
        size = max(ours.norm, _LEAST_SHARE * usual * math.sqrt(elements)) or gap
        first = pair[0].first.gradient
        moved = min(float(norm(ours.sketch - first.sketch)) / size, 1.0) if first else 1.0
        allowed = gradient_rtol(self._rtol(pair)) + slack * moved
        wrong = gap > allowed * size + (self._tolerance.atol or 0.0) * math.sqrt(elements)
        yield Difference(name, elements, gap / size, allowed, gap, gap / size, int(wrong), kind="gradient")

    def _update(self, pair: Histories, at: int, factor: float) -> Iterator[Difference]:
        name, (ours, theirs) = f"the update of {pair[0].name}", (each.states[at] for each in pair)
        errors = self._gradient_errors[name] = numpy.maximum(
            self._gradient_errors.get(name, 0.0), self._element_errors(pair, ours, theirs, factor)
        )
        left, right = ours.after - ours.before, theirs.after - theirs.before
        judged = (errors < _RELIABLE) & ((left != 0) | (right != 0)) & numpy.isfinite(left)
        if not judged.any() or (left == right).all():
            return
        left, right = left[judged], right[judged]
        earlier = max(float(norm((each.after - each.before)[judged])) for each in pair[0].states[: at + 1])
        size = numpy.maximum(numpy.abs(left), (earlier or norm(right)) / math.sqrt(len(left)))
        epsilon = max(_EPSILON.get(each.dtype, _SINGLE_EPSILON) for each in (ours, theirs))
        rtol = 2 * Tolerance(self._tolerance.rtol).relative(ours.dtype, theirs.dtype)
        rounding = 2 * epsilon * numpy.maximum(numpy.abs(ours.after), numpy.abs(ours.before))[judged]
        gaps = numpy.nan_to_num(numpy.abs(left - right), nan=1e30, posinf=1e30)
        excess = (gaps - rounding - (self._tolerance.atol or 0.0)) / size - 4 * errors[judged]
        beyond = excess > rtol
        wrong = beyond.sum() >= max(_WRONG_SHARE * len(left), _FEWEST_WRONG)
        # The size that the worst twentieth reach, so that a few odd elements set neither error nor excuse.
        error = max(float(numpy.quantile(excess, 1 - _WRONG_SHARE)), 0.0)
        yield Difference(name, len(left), error, rtol, float(gaps.max()), error, int(wrong), kind="update")

    def _element_errors(
        self, pair: Histories, ours: ParameterState, theirs: ParameterState, factor: float
    ) -> numpy.ndarray:
        if ours.gradient and theirs.gradient:
            gaps = numpy.abs(ours.gradient.sample - theirs.gradient.sample * factor)
            return numpy.where(gaps == 0, 0.0, gaps / numpy.abs(ours.gradient.sample))
        # An unseen gradient is taken to be as good as its precision; a parameter with none follows others.
        return numpy.full(len(ours.start), min(gradient_rtol(self._rtol(pair)), 0.9 * _RELIABLE))

    def _update_norm(self, at: int, pairs: list[Histories], name: str) -> Iterator[Difference]:
        """A coarser dtype loses small updates, so only parameters of the same dtype count."""
        alike = [pair for pair in pairs if pair[0].first.dtype == pair[1].first.dtype]
        ours, theirs = (math.hypot(*(pair[side].states[at].update for pair in alike)) for side in (0, 1))
        yield from _norms(name, ours, theirs, max(_UPDATE_NORM_RTOL, self._tolerance.rtol or 0.0))

    def _rearranged(self, at: int, slack: float) -> Iterator[Difference]:
        """Parameters that were fused, split or transposed have no partner, but their norms must agree."""
        sides = (self._ours_left, self._theirs_left)
        if not all(sides):
            return
        rtol = self._tolerance.relative(*(each.first.dtype for side in sides for each in side))
        states = [[each.states[at] for each in side] for side in sides]
        gradients = [math.hypot(*(each.gradient.norm for each in side if each.gradient)) for side in states]
        updates = [math.hypot(*(each.update for each in side)) for side in states]
        what = f"{sides[0][0].name} and the other rearranged parameters"
        found = list(
            _norms(f"the gradients of {what}", gradients[0], gradients[1], gradient_rtol(rtol) + slack)
        )
        if {each.dtype for each in states[0]} == {each.dtype for each in states[1]}:
            found += _norms(f"the updates of {what}", updates[0], updates[1], _UPDATE_NORM_RTOL)
        sizes = [sum(each.elements for each in side) for side in states]
        self._result.gradients += sizes[0] * (not at)
        if sizes[0] == sizes[1]:
            yield from found
        elif not all(each.agrees for each in found) and not all(each.is_input for each in states[0]):
            self._result.unseen = f"{sides[0][0].name} has no counterpart among this variant's parameters"


_LONE = {
    (0, False): "gets no gradient",
    (0, True): "is not trained",
    (1, False): "gets a gradient, and the baseline's does not",
    (1, True): "is trained, and the baseline's is not",
}


def _trained(found: list[History], run: list[Snapshot]) -> list[History]:
    """Leaves out the gradients that go unused, and those that the step takes only to compute its outputs."""
    active = [each for each in found if each.active]
    if any(each.updated for each in active):
        return [each for each in active if each.updated or each.first.held]
    taken = [
        each for each in active if all(not s.gradient or s.gradient.seen == "taken" for s in each.states)
    ]
    spent = taken if _returns_gradients(run[0], taken) else [each for each in taken if each.first.is_input]
    return [each for each in active if all(each is not other for other in spent)]


def _returns_gradients(snapshot: Snapshot, trained: list[History]) -> bool:
    """Whether the outputs have room for these gradients, and nothing else came of them."""
    returned = sum(math.prod(each.shape) for each in snapshot.outputs)
    return not any(each.updated for each in trained) and returned >= sum(
        each.first.elements for each in trained
    )


def _idle_but_held(history: History) -> bool:
    return history.first.held and not history.active


def _norms(name: str, ours: float, theirs: float, rtol: float) -> Iterator[Difference]:
    if ours != theirs and math.isfinite(ours) and math.isfinite(theirs):
        error = abs(theirs - ours) / (ours or theirs)
        yield Difference(
            f"the norm of {name}", 1, error, rtol, abs(theirs - ours), error, int(error > rtol), kind="norm"
        )
