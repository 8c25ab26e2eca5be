"""Finding coefficients from measured times."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from torchgauge.estimates.terms import GPU_OVERLAP, Terms, coefficient, prefixes

# Errors beyond this (in log time) count linearly, so that a few wild measurements move nothing.
_HUBER = 0.08

Coefficient = Callable[[str, str], float]
Effects = Callable[[str, str], Iterable[tuple[Hashable, float]]]
Floor = Callable[[str], float]


class Observation(NamedTuple):
    """A measured time, and the operators in it with their counts."""

    device: str
    parts: Sequence[tuple[Terms, int]]
    seconds: float
    weight: float = 1.0


def fit_additive(observations: Sequence[Observation]) -> dict[str, float]:
    """Non-negative coefficients for terms that simply add, with errors judged relative to each time."""
    from scipy.optimize import nnls

    rows = [
        {**terms.compute, **terms.memory, **terms.serial}
        for ((terms, _),) in (each.parts for each in observations)
    ]
    names = sorted({name for row in rows for name, amount in row.items() if amount})
    amounts = numpy.array([[row.get(name, 0.0) for name in names] for row in rows])
    seconds, weights = numpy.array([(each.seconds, each.weight) for each in observations]).T
    scales = (amounts / seconds[:, None]).max(0)
    amounts /= scales
    expected, trust = seconds, numpy.ones_like(seconds)
    for _ in range(5):
        # Dividing by the expected time, not the measured one, keeps the fit from leaning towards fast runs.
        factors = numpy.sqrt(weights * trust) / expected
        solution, _ = nnls(amounts * factors[:, None], seconds * factors, maxiter=30 * len(names))
        expected = numpy.clip(amounts @ solution, seconds / 3, seconds * 3)
        trust = numpy.minimum(1, 4 * _HUBER / (abs(numpy.log(seconds / expected)) + 1e-9))
    return dict(zip(names, map(float, solution / scales), strict=True))


def fit_overlapped(
    observations: Sequence[Observation], prior: Coefficient, effects: Effects, floor: Floor = lambda _: 0.0
) -> Coefficient:
    """Coefficients of the GPU model, as a function of a device and a term.

    The logarithm of a coefficient is that of `prior(device, term)` plus a sum of `effects(device, term)`,
    each a key that coefficients share and the spread expected of it. What no measurement covers therefore
    follows the terms and devices that it shares effects with. Only the part above `floor(term)` is scaled.
    """
    return OverlappedFit(observations, prior, effects, floor).solve()


def adjusted(start: Mapping[str, float], observations: Sequence[Observation]) -> dict[str, float]:
    """A GPU's coefficients, moved as far as its own measurements call for.

    A term is freer than its relatives, so that one odd kernel does not carry the others with it.
    """

    def effects(_: str, term: str) -> list[tuple[Hashable, float]]:
        if term == "gap":
            return []
        return [(("own", term), 0.25), *((prefix, 0.1) for prefix in prefixes(term))]

    find = fit_overlapped(observations, lambda _, term: coefficient(term, start), effects)
    parts = [terms for each in observations for terms, _ in each.parts]
    names = {name for terms in parts for name in (*terms.compute, *terms.memory, *terms.serial)}
    return {term: find("", term) for term in sorted(names | set(start))}


def _matrix(entries: list[tuple[int, int, float]], shape: tuple[int, int]) -> Any:
    from scipy import sparse

    rows, columns, values = zip(*entries, strict=True) if entries else ((), (), ())
    return sparse.csr_array((values, (rows, columns)), shape=shape)


class OverlappedFit:
    """The problem of `fit_overlapped`, set up once to be solved without different observations."""

    def __init__(
        self, observations: Sequence[Observation], prior: Coefficient, effects: Effects, floor: Floor
    ) -> None:
        self._prior, self._effects, self._floor = prior, effects, floor
        columns: dict[tuple[str, str], int] = {}
        entries: list[list[tuple[int, int, float]]] = [[], [], []]
        counts: list[tuple[int, int, float]] = []
        parts: dict[int, int] = {}  # Observations may share `Terms`, which are then worked out once.
        for row, observation in enumerate(observations):
            for terms, count in observation.parts:
                if id(terms) not in parts:
                    part = parts[id(terms)] = len(parts)
                    for found, amounts in zip(
                        entries, (terms.compute, terms.memory, terms.serial), strict=True
                    ):
                        found += [
                            (part, columns.setdefault((observation.device, name), len(columns)), amount)
                            for name, amount in amounts.items()
                        ]
                counts.append((row, parts[id(terms)], count))
        self._amounts = [_matrix(found, (len(parts), len(columns))) for found in entries]
        self._totals = _matrix(counts, (len(observations), len(parts)))
        self._keys: dict[Hashable, int] = {}
        links = [
            (at, self._keys.setdefault(key, len(self._keys)), spread)
            for pair, at in columns.items()
            for key, spread in effects(*pair)
        ]
        self._sharing = _matrix(links, (len(columns), len(self._keys)))
        self._floors = numpy.array([floor(term) for _, term in columns])
        self._priors = numpy.array([prior(*pair) for pair in columns]) - self._floors
        self._seconds, self._weights = numpy.array([(each.seconds, each.weight) for each in observations]).T

    def solve(self, kept: Sequence[bool] | None = None, rounds: int = 300) -> Coefficient:
        from scipy import optimize

        weights = self._weights * (1 if kept is None else numpy.array(kept))
        scales = self._scales(weights)

        def loss(steps: numpy.ndarray) -> tuple[float, numpy.ndarray]:
            value, slope = self._loss(steps * scales, weights)
            return value, slope * scales

        start, options = numpy.zeros(len(scales)), {"maxiter": rounds}
        shifts = scales * optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x

        def fitted(device: str, term: str) -> float:
            effects = self._effects(device, term)
            shift = sum(shifts[self._keys[key]] * spread for key, spread in effects if key in self._keys)
            return self._floor(term) + (self._prior(device, term) - self._floor(term)) * math.exp(shift)

        return fitted

    def _scales(self, weights: numpy.ndarray) -> numpy.ndarray:
        """Roughly how far each effect can move. The solver converges much sooner in these units."""
        compute, memory, serial = self._amounts
        shares = self._totals @ (compute + memory + serial).multiply(self._priors).tocsr()
        shares = shares.multiply(1 / (shares.sum(1)[:, None] + 1e-15)).tocsr() @ self._sharing
        return numpy.asarray((1 + shares.power(2).T @ weights / _HUBER**2 / 8) ** -0.5)

    def _loss(self, shifts: numpy.ndarray, weights: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        compute, memory, serial = self._amounts
        scaled = self._priors * numpy.exp(numpy.clip(self._sharing @ shifts, -20, 20))
        values = self._floors + scaled
        busy, moving = compute @ values, memory @ values
        both = (busy**GPU_OVERLAP + moving**GPU_OVERLAP) ** (1 / GPU_OVERLAP) + 1e-15
        predicted = self._totals @ (both + serial @ values)
        errors = numpy.log(predicted / self._seconds)
        soft = numpy.sqrt(errors**2 + _HUBER**2)
        pull = self._totals.T @ (weights * errors / soft / _HUBER / predicted)
        slope = serial.T @ pull
        for amounts, part in ((compute, busy), (memory, moving)):
            slope += amounts.T @ (pull * (part / both) ** (GPU_OVERLAP - 1))
        return weights @ soft / _HUBER + shifts @ shifts / 2, self._sharing.T @ (slope * scaled) + shifts
