"""The largest size that fits, in few captures."""

import math
from collections.abc import Callable, Mapping

from torchgauge.estimates.memory import Footprint

LARGEST_SIZE = 2**31
_GUESSES, _LONGEST_LEAP = 8, 1024

Foresight = Callable[[int], Callable[[int], bool] | None]
"""Given a size, a cheap guess at which sizes around it fit, if there is one."""


def largest_that_fits(
    peak_at: Callable[[int], float], capacity: float, start: int, foresight: Foresight = lambda _: None
) -> int | None:
    """A size whose peak is within `capacity` while the next one's is not.

    It is 0 if none fits, and None if sizes make no difference. Peak memory is close to linear in a batch
    size, so a line through the last two sizes lands near the answer. Bisection takes over if it does not.
    A size that cannot be captured has an infinite peak.
    """
    fits, too_large, size = 0, math.inf, max(start, 1)
    tried: list[tuple[int, float]] = []
    while True:
        peak = peak_at(size)
        fits, too_large = (size, too_large) if peak <= capacity else (fits, size)
        if too_large == fits + 1:
            return fits
        if fits >= LARGEST_SIZE:
            return None
        tried.append((size, peak))
        furthest = int(min(too_large - 1, LARGEST_SIZE, max(fits, 1) * _LONGEST_LEAP))
        guess = furthest if too_large == math.inf else (fits + too_large) / 2
        if len(tried) == 1:
            guess = min(guess, 2 * size)
        elif len(tried) <= _GUESSES and peak < math.inf and (would_fit := foresight(size)):
            guess = _boundary(would_fit, fits + 1, furthest)
        elif len(tried) <= _GUESSES:
            (before, peak_before) = tried[-2]
            slope = (peak - peak_before) / (size - before)
            if 0 < slope < math.inf:
                guess = size + (capacity - peak) / slope
        size = int(max(fits + 1, min(guess, furthest)))


def _boundary(would_fit: Callable[[int], bool], low: int, high: int) -> int:
    if not would_fit(low):
        return low
    if would_fit(high):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if would_fit(middle) else (low, middle)
    return low


def needed_bytes(memory: Footprint, steps: int) -> float:
    """A peak that is close to linear in the size, and over the limit just if the step does not fit."""
    grown = memory.peak_bytes + memory.log.growth_bytes * steps
    return (
        min(grown, memory.limit)
        if memory.fits(steps)
        else max(grown, memory.reserved_bytes, memory.limit + 1)
    )


def by_scaling(known: Mapping[int, Footprint], size: int, steps: int) -> Callable[[int], bool] | None:
    """Which sizes would fit if every allocation went on as it does from `size` to the nearest known one.

    What the allocator wastes is far from linear, and replaying it is much cheaper than a capture.
    """
    if (own := known[size].requests) is None:
        return None
    for other in sorted(known.keys() - {size}, key=lambda each: abs(each - size)):
        if (its := known[other].requests) and own.is_like(its):
            break
    else:
        return None

    def would_fit(wanted: int) -> bool:
        assert its is not None
        share, (here, there) = (wanted - size) / (other - size), (known[size].log, known[other].log)
        growth = here.growth_bytes + (there.growth_bytes - here.growth_bytes) * share
        return own.towards(its, share).replay(known[size].limit - growth * steps) is not None

    return would_fit
