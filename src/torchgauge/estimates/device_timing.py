"""Timing an operator's kernels on an accelerator, apart from the host's work of launching them."""

import math
import time
from collections.abc import Callable
from typing import Any

_LONG_S, _MOST_REPEATS = 5e-4, 20
_LEAST_HOLD_S, _MOST_HOLD_S, _TRIES = 2e-4, 0.05, 3


def queued_seconds(
    run: Callable[[], object],
    hold: Callable[[float], object],
    mark: Callable[[], Any],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """How long `run` occupies the device in a step that keeps it busy.

    `hold` occupies the device for some seconds, during which the host queues everything. `mark` records and
    returns a `torch.Event`.
    """
    began = clock()
    run()
    issue_s = clock() - began

    def timed(repeats: int) -> float:
        hold_s = _LEAST_HOLD_S + 2 * issue_s * (repeats + 1)
        for _ in range(_TRIES):
            hold(min(hold_s, _MOST_HOLD_S))
            run()  # In a step, the kernels before it leave small operands in the cache.
            start = mark()
            for _ in range(repeats):
                run()
            end = mark()
            kept_ahead = not start.query()
            end.synchronize()
            if kept_ahead:
                break
            hold_s *= 4
        return float(start.elapsed_time(end)) / 1e3

    once = timed(1)
    if once > _LONG_S:
        return once
    # A pair of events takes as long as a small kernel, and drops out of a difference.
    more = min(_MOST_REPEATS, math.ceil(_LONG_S / max(once, 1e-6)))
    return max((timed(1 + more) - once) / more, once / 10)
