"""The largest size that fits, in few captures."""

import math
from collections.abc import Callable

LARGEST_SIZE = 2**31
_GUESSES, _LONGEST_LEAP = 8, 1024


def largest_that_fits(peak_at: Callable[[int], float], capacity: float, start: int) -> int | None:
    """The largest size whose peak is within `capacity`: 0 if none is, None if sizes make no difference.

    Peak memory is close to linear in a batch size, so a line through the last two sizes lands near the
    answer. Bisection takes over if it does not. A size that cannot be captured has an infinite peak.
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
        guess = fits * _LONGEST_LEAP if too_large == math.inf else (fits + too_large) / 2
        if len(tried) == 1:
            guess = min(guess, 2 * size)
        elif len(tried) <= _GUESSES:
            (before, peak_before) = tried[-2]
            slope = (peak - peak_before) / (size - before)
            if 0 < slope < math.inf:
                guess = min(size + (capacity - peak) / slope, max(fits, 1) * _LONGEST_LEAP)
        size = int(max(fits + 1, min(guess, too_large - 1, LARGEST_SIZE)))
