"""Finding coefficients from measured times."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from torchgauge.estimates.terms import GPU_OVERLAP, Terms

# Errors beyond this (in log time) count linearly, so that a few wild measurements move nothing.
_HUBER = 0.08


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
    observations: Sequence[Observation],
    prior: Callable[[str, str], float],
    effects: Callable[[str, str], Iterable[tuple[Hashable, float]]],
    floor: Callable[[str], float] = lambda _: 0.0,
    rounds: int = 400,
) -> Callable[[str, str], float]:
    """Coefficients of the GPU model, as a function of a device and a term.

    The logarithm of a coefficient is that of `prior(device, term)` plus a sum of `effects(device, term)`,
    each a key that coefficients share and the spread expected of it. What no measurement covers therefore
    follows the terms and devices that it shares effects with. Only the part above `floor(term)` is scaled.
    """
    from scipy import optimize, sparse

    def matrix(entries: list[tuple[int, int, float]], shape: tuple[int, int]) -> Any:
        rows, columns, values = zip(*entries, strict=True) if entries else ((), (), ())
        return sparse.csr_array((values, (rows, columns)), shape=shape)

    columns: dict[tuple[str, str], int] = {}
    entries: list[list[tuple[int, int, float]]] = [[], [], []]
    counts: list[tuple[int, int, float]] = []
    for row, observation in enumerate(observations):
        for terms, count in observation.parts:
            for found, amounts in zip(entries, (terms.compute, terms.memory, terms.serial), strict=True):
                for name, amount in amounts.items():
                    found.append(
                        (len(counts), columns.setdefault((observation.device, name), len(columns)), amount)
                    )
            counts.append((row, len(counts), count))
    compute, memory, serial = (matrix(found, (len(counts), len(columns))) for found in entries)
    totals = matrix(counts, (len(observations), len(counts)))
    keys: dict[Hashable, int] = {}
    links = [
        (at, keys.setdefault(key, len(keys)), spread)
        for pair, at in columns.items()
        for key, spread in effects(*pair)
    ]
    sharing = matrix(links, (len(columns), len(keys)))
    floors = numpy.array([floor(term) for _, term in columns])
    priors = numpy.array([prior(*pair) for pair in columns]) - floors
    seconds, weights = numpy.array([(each.seconds, each.weight) for each in observations]).T

    def loss(shifts: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        scaled = priors * numpy.exp(numpy.clip(sharing @ shifts, -20, 20))
        values = floors + scaled
        busy, moving = compute @ values, memory @ values
        both = (busy**GPU_OVERLAP + moving**GPU_OVERLAP) ** (1 / GPU_OVERLAP) + 1e-15
        predicted = totals @ (both + serial @ values)
        errors = numpy.log(predicted / seconds)
        soft = numpy.hypot(errors, _HUBER)
        pull = totals.T @ (weights * errors / soft / _HUBER / predicted)
        slope = serial.T @ pull
        for amounts, part in ((compute, busy), (memory, moving)):
            slope += amounts.T @ (pull * (part / both) ** (GPU_OVERLAP - 1))
        return weights @ soft / _HUBER + shifts @ shifts / 2, sharing.T @ (slope * scaled) + shifts

    start = numpy.zeros(len(keys))
    shifts = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": rounds}).x

    def fitted(device: str, term: str) -> float:
        shift = sum(shifts[keys[key]] * spread for key, spread in effects(device, term) if key in keys)
        return floor(term) + (prior(device, term) - floor(term)) * float(numpy.exp(shift))

    return fitted
