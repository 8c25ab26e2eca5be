"""Whether a difference between two traces exceeds the variation from step to step."""

import math

import numpy as np

from torchgauge.explain.breakdown import Floats

FOR_TOTAL = 0.95
FOR_ONE_OF_MANY = 0.99


def beyond_noise(before: Floats, after: Floats, confidence: float = FOR_ONE_OF_MANY) -> bool | None:
    """Test one value per step. `None` unless both sides have two steps or more."""
    from scipy.special import stdtrit

    if min(len(before), len(after)) < 2:
        return None
    delta = abs(after.mean() - before.mean())
    if delta < 5e-4:  # microseconds: under the resolution of a trace
        return False
    # One slow step hides any difference from Welch's test, but not from the order of the steps.
    apart = before.max() < after.min() or after.max() < before.min()
    if apart and math.comb(len(before) + len(after), min(len(before), len(after), 20)) > 2 / (1 - confidence):
        return True
    variances = [side.var(ddof=1) / len(side) for side in (before, after)]
    if sum(variances) < 1e-12:
        return True
    freedom = sum(variances) ** 2 / (
        variances[0] ** 2 / (len(before) - 1) + variances[1] ** 2 / (len(after) - 1)
    )
    return bool(delta > stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(sum(variances)))
