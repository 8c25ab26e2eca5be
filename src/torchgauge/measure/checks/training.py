"""Comparing two runs of a step call by call: outputs, and the gradients and updates of its parameters.

Two right runs drift apart, since each update starts from slightly other gradients. So an update is judged
on the elements whose gradients agreed, and later calls are allowed what the drift so far can explain.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

import numpy
from msgspec import structs
from numpy.linalg import norm

from torchgauge.measure.checks import matching
from torchgauge.measure.checks.matching import History
from torchgauge.measure.checks.outputs import Difference, Tolerance, differences, incomparable
from torchgauge.measure.checks.updates import Updates
from torchgauge.measure.checks.witnessed import Gradient, ParameterState, Snapshot

Histories = tuple[History, History]

CLOSELY_CHECKED_CALLS = 3
# One ReLU that rounding tips the other way moves a float32 gradient by up to this many times the tolerance.
_KINK, _KINK_IN_NORM, _LOOSEST_KINK = 100, 10, 1e-2
# A gradient that is zero on paper is all rounding, so none is measured against less than this share of most,
# or of its own first size.
_LEAST_SHARE = 0.1
_UPDATE_NORM_RTOL, _RATE_RTOL, _FEWEST_JUDGED, _STILL = 0.3, 1e-3, 16, 0.3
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


def compare(ours: list[Snapshot], theirs: list[Snapshot], tolerance: Tolerance) -> Comparison:
    count = min(len(ours), len(theirs))
    ours, theirs = ours[:count], theirs[:count]
    with numpy.errstate(all="ignore"):
        result = _Runs(ours, theirs, tolerance).compare()
        for peer in range(min((len(each.peers) for each in (*ours, *theirs)), default=0)):
            left, right = (
                [structs.replace(each, parameters=each.peers[peer]) for each in run] for run in (ours, theirs)
            )
            _add_rank(result, _Runs(left, right, tolerance).compare(), peer + 1)
    return result


def _add_rank(result: Comparison, other: Comparison, rank: int) -> None:
    """Every rank's outputs are in `result` already."""
    result.gradients += other.gradients
    result.unseen = result.unseen or other.unseen
    for found, more in zip(result.calls, other.calls, strict=False):
        for each in more.values():
            if not each.name.startswith("output"):
                name = f"{each.name} on rank {rank}"
                found[name] = replace(each, name=name)


def precisions(run: list[Snapshot]) -> list[str]:
    """The dtypes of the parameters that get gradients."""
    return sorted({state.dtype for each in run for state in each.parameters if state.gradient})


def trained(snapshot: Snapshot) -> list[ParameterState]:
    """The parameters whose gradients or updates are what the call was for; failing those, such inputs."""
    states = snapshot.parameters
    if any(each.update for each in states):
        held = [each for each in states if each.held and (each.update or each.gradient)]
        return held or [each for each in states if each.update]
    kept = [each for each in states if each.gradient and each.gradient.seen != "taken"]
    return [each for each in kept if not each.is_input] or kept


def totals(snapshot: Snapshot) -> tuple[float, float]:
    """The norm of all their gradients, and of all their updates."""
    states = trained(snapshot)
    return math.hypot(*(each.gradient.norm for each in states if each.gradient)), math.hypot(
        *(each.update for each in states)
    )


def rate_changes(run: list[Snapshot]) -> bool:
    rates = ({state.gradient.rate for state in each.parameters if state.gradient} - {None} for each in run)
    return len({frozenset(each) for each in rates if each}) > 1


def gradient_rtol(rtol: float, gain: float = _KINK) -> float:
    return max(rtol, min(gain * rtol, _LOOSEST_KINK))


class _Runs:
    def __init__(self, ours: list[Snapshot], theirs: list[Snapshot], tolerance: Tolerance) -> None:
        self._ours, self._theirs, self._tolerance = ours, theirs, tolerance
        self._all = [matching.histories(run) for run in (ours, theirs)]
        self._active = [
            _trained(self._all[0], ours, self._all[1]),
            _trained(self._all[1], theirs, self._all[0]),
        ]
        self._pairs, self._ours_left, self._theirs_left = matching.match(*self._active)
        self._result = Comparison(gradients=sum(pair[0].first.elements for pair in self._pairs))
        self._updates = [Updates(*pair, tolerance, gradient_rtol(self._rtol(pair))) for pair in self._pairs]

    def compare(self) -> Comparison:
        result, drift = self._result, 0.0
        lone = list(self._without_partner())
        for at, (ours, theirs) in enumerate(zip(self._ours, self._theirs, strict=True)):
            # No call so far has gone unwatched, and few have updated.
            close = (
                ours.call == at + 1
                and sum(bool(totals(each)[1]) for each in self._ours[:at]) < CLOSELY_CHECKED_CALLS
            )
            slack = _DRIFT_GAIN * drift if close else _LATE_SLACK * bool(drift)
            found = [*(lone if not at else []), *self._absences(at), *self._rates(at), *self._stillness(at)]
            if self._overflowed(at):
                result.unseen = "a GradScaler skipped an update"
                result.calls.append({} if at else differences(ours, theirs, self._tolerance))
                break
            if close or (drift <= _MOST_DRIFT and math.isfinite(sum(totals(ours)))):
                found += [*self._outputs(at, slack), *self._changes(at, slack, close)]
            elif not any(totals(each)[1] for each in self._ours[:at]):
                found += self._update_norm(at, self._pairs, "the updates")
            result.calls.append({each.name: each for each in found})
            drift = max(drift, self._drift(at))
        recast = [
            pair for pair in self._pairs if pair[0].updated and pair[0].first.dtype != pair[1].first.dtype
        ]
        if recast and sum(each.judged for each in self._updates) < _FEWEST_JUDGED:
            result.unseen = "the updates are too small to show in the parameters' precision"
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
        runs, lefts = (self._ours, self._theirs), (self._ours_left, self._theirs_left)
        for side, other, who in ((0, 1, "this variant"), (1, 0, "the baseline")):
            hidden = not self._active[other] and runs[other][-1].differentiated
            if self._active[side] and hidden and not any(map(_idle_but_held, self._all[other])):
                if not _returns_gradients(runs[side][0], self._active[side]):
                    self._result.unseen = f"{who} takes its gradients where they cannot be watched"
                lefts[side].clear()
                return
        rearranged = bool(self._ours_left and self._theirs_left)
        for side, left in enumerate(lefts):
            for each in list(left):
                twins = [other for other in self._all[1 - side] if matching.started_alike(each, other)]
                if twins and all(other.active for other in twins):  # a second copy, or its gradient is unused
                    left.remove(each)
                elif not rearranged:
                    left.remove(each)
                    if not (twins or side) and each.first.is_input and self._theirs[0].unwatched:
                        self._result.unseen = "this variant's inputs get gradients that cannot be watched"
                    elif twins or not side:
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

    def _rates(self, at: int) -> Iterator[Difference]:
        """Learning rates that began alike must stay so, however far the runs have drifted."""
        for pair in self._pairs:
            rates = [
                (left.gradient.rate, right.gradient.rate)
                for left, right in zip(*(each.states[: at + 1] for each in pair), strict=True)
                if left.gradient
                and right.gradient
                and left.gradient.rate is not None
                and right.gradient.rate is not None
            ]
            alike = [math.isclose(left, right, rel_tol=_RATE_RTOL) for left, right in rates]
            if alike and alike[0] and not alike[-1]:
                yield incomparable(
                    "the learning rate", "is {1:.3g}, and the baseline's is {0:.3g}".format(*rates[-1])
                )
                return

    def _stillness(self, at: int) -> Iterator[Difference]:
        """Gradients that ignore the updates, as when autocast is held open and keeps its first casts."""
        sketches = [
            [each.sketch for each in gradients if each]
            for pair in self._pairs
            if pair[0].first.dtype == pair[1].first.dtype
            and all(gradients := [side.states[call].gradient for side in pair for call in (0, at)])
        ]
        if not sketches or not any(totals(each)[1] for each in self._theirs[:at]):
            return
        first, now, their_first, their_now = numpy.array(sketches).swapaxes(0, 1)
        size, moved = norm(first), norm(now - first)
        their_moved = norm(their_now - their_first) * size / norm(their_first)
        least = max(3 * norm(first - their_first * size / norm(their_first)), _LOOSEST_KINK * size)
        if moved > least and their_moved < _STILL * min(moved, size):
            yield incomparable("the gradients", "stay as they were, as if the forward pass saw no update")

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
            yield from _norms(
                "the gradients", ours, theirs, rtol + min(slack, _MOST_NORM_SLACK), totals(self._ours[0])[0]
            )
        sizes = [left.norm / math.sqrt(pair[0].first.elements) for pair, left, _ in both]
        usual = median([size for size in sizes if size > 0] or [0.0])
        for pair, left, right in both:
            yield from self._gradient(pair, left, right, factor, usual, slack)
        if close:
            yield from filter(None, (each.difference(at, factor) for each in self._updates))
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
        first = pair[0].first.gradient
        size = (
            max(ours.norm, _LEAST_SHARE * max(usual * math.sqrt(elements), first.norm if first else 0.0))
            or gap
        )
        moved = min(float(norm(ours.sketch - first.sketch)) / size, 1.0) if first else 1.0
        allowed = gradient_rtol(self._rtol(pair)) + slack * moved
        wrong = gap > allowed * size + (self._tolerance.atol or 0.0) * math.sqrt(elements)
        yield Difference(name, elements, gap / size, allowed, gap, gap / size, int(wrong), kind="gradient")

    def _update_norm(self, at: int, pairs: list[Histories], name: str) -> Iterator[Difference]:
        """A coarser dtype loses small updates, so only parameters of the same dtype count."""
        alike = [pair for pair in pairs if pair[0].first.dtype == pair[1].first.dtype]
        ours, theirs = (math.hypot(*(pair[side].states[at].update for pair in alike)) for side in (0, 1))
        yield from _norms(
            name, ours, theirs, max(_UPDATE_NORM_RTOL, self._tolerance.rtol or 0.0), totals(self._ours[0])[1]
        )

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
        if not at and rtol < _LOOSEST_KINK:  # norms alone would not show a wrong sign
            seen = [[each.gradient for each in side if each.gradient] for side in states]
            along, theirs = (sum(each.along for each in side) for side in seen)
            scale = abs(along) + 5 * math.hypot(*(each.along_scale for each in seen[0]))
            if scale and (error := abs(along - theirs) / scale) > _LOOSEST_KINK:
                found.append(
                    Difference(
                        f"the direction of the gradients of {what}",
                        1,
                        error,
                        _LOOSEST_KINK,
                        error,
                        error,
                        1,
                        kind="norm",
                    )
                )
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


def _trained(found: list[History], run: list[Snapshot], others: list[History]) -> list[History]:
    """Leaves out the gradients that go unused, and those that the step takes only to compute its outputs."""
    active = [each for each in found if each.active]
    if any(each.updated for each in active):
        return [each for each in active if each.updated or each.first.held]
    taken = [
        each for each in active if all(not s.gradient or s.gradient.seen == "taken" for s in each.states)
    ]
    spent = (
        taken
        if _returns_gradients(run[0], taken)
        else [each for each in taken if each.first.is_input and not _accumulated(each, others)]
    )
    return [each for each in active if all(each is not other for other in spent)]


def _accumulated(leaf: History, others: list[History]) -> bool:
    """Whether the other run gives this leaf a `.grad`."""
    twins = (each.first.gradient for each in others if matching.started_alike(leaf, each))
    return any(each and each.seen != "taken" for each in twins)


def _returns_gradients(snapshot: Snapshot, trained: list[History]) -> bool:
    """Whether the outputs have room for these gradients, and nothing else came of them."""
    returned = sum(math.prod(each.shape) for each in snapshot.outputs)
    return not any(each.updated for each in trained) and returned >= sum(
        each.first.elements for each in trained
    )


def _idle_but_held(history: History) -> bool:
    return history.first.held and not history.active


def _norms(name: str, ours: float, theirs: float, rtol: float, first: float = 0.0) -> Iterator[Difference]:
    if ours != theirs and math.isfinite(ours) and math.isfinite(theirs):
        error = abs(theirs - ours) / (max(ours, _LEAST_SHARE * first) or theirs)
        yield Difference(
            f"the norm of {name}", 1, error, rtol, abs(theirs - ours), error, int(error > rtol), kind="norm"
        )
