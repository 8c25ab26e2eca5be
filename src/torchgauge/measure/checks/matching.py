"""Which of a variant's parameters is which of the baseline's.

Names and order change when code is rewritten. Setup is seeded alike, so starting values do not.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy

from torchgauge.measure.checks.witnessed import ParameterState, Snapshot

# Enough for a copy in bfloat16.
_START_RTOL, _START_ATOL, _COMPARED = 2**-7, 1e-7, 256


class History(NamedTuple):
    """One parameter on every checked call."""

    name: str
    states: list[ParameterState]

    @property
    def first(self) -> ParameterState:
        return self.states[0]

    @property
    def updated(self) -> bool:
        return any(each.update for each in self.states)

    @property
    def active(self) -> bool:
        return self.updated or any(each.gradient for each in self.states)


def histories(run: list[Snapshot]) -> list[History]:
    found, taken = [], defaultdict[str, int](int)
    for states in zip(*(each.parameters for each in run), strict=False):
        history = History(states[0].name, list(states))
        taken[history.name] += history.active
        repeat = taken[history.name]
        found.append(history._replace(name=f"{history.name} ({repeat})") if repeat > 1 else history)
    return found


def started_alike(ours: History, theirs: History) -> bool:
    left, right = ours.first.start[:_COMPARED], theirs.first.start[:_COMPARED]
    if (ours.first.elements, len(left)) != (theirs.first.elements, len(right)):
        return False
    return bool((numpy.abs(left - right) <= _START_ATOL + _START_RTOL * numpy.abs(left)).all())


def match(
    ours: list[History], theirs: list[History]
) -> tuple[list[tuple[History, History]], list[History], list[History]]:
    """Pairs, and what is left over on each side. Of equal starts, such as zeros, the likest are paired."""
    from scipy.optimize import linear_sum_assignment

    pairs = []
    for elements in {each.first.elements for each in ours}:
        left, right = ([each for each in side if each.first.elements == elements] for side in (ours, theirs))
        costs = numpy.array([[_cost(a, b) for b in right] for a in left]).reshape(len(left), len(right))
        chosen = zip(*linear_sum_assignment(numpy.minimum(costs, 1e6)), strict=True)
        pairs += [(left[row], right[column]) for row, column in chosen if costs[row, column] < numpy.inf]
    used = {id(each) for pair in pairs for each in pair}
    order = {id(each): at for at, each in enumerate(ours)}
    pairs.sort(key=lambda pair: order[id(pair[0])])
    return (
        pairs,
        [each for each in ours if id(each) not in used],
        [each for each in theirs if id(each) not in used],
    )


def _cost(ours: History, theirs: History) -> float:
    if not started_alike(ours, theirs):
        return numpy.inf
    # Of a master copy and its working copy, the optimizer's is the one to follow.
    cost = 0.5 * (ours.first.held != theirs.first.held) + 1e-3 * (ours.name != theirs.name)
    left, right = ours.first.gradient, theirs.first.gradient
    if not (left and right):
        return cost + 2 * bool(left or right)
    gap = numpy.linalg.norm(left.sketch - right.sketch) / max(left.norm + right.norm, 1e-300)
    return cost + (float(gap) if gap < 2 else 2)
