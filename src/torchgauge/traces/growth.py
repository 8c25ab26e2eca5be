"""The finding about memory that grows with every step."""

from typing import Any

import numpy as np

from torchgauge import units
from torchgauge.records.findings import Code, Finding
from torchgauge.traces.evidence import Evidence
from torchgauge.traces.memory import by_device

# Growth costs no time, but it ends the run. So a large one ranks above any share of a step.
_LARGE_BYTES, _SOON_STEPS, _SOON_US = 64 * 1024, 100_000, 3600e6
_FIRST, _MIDDLE = 2.0, 0.3
_FEWEST_STEPS = 4


def growth(
    message: str,
    advice: str,
    per_step: int,
    overflow_steps: int | None,
    graph: bool = False,
    step_us: float | None = None,
    **more: Any,
) -> Finding:
    """Small growth is a note, since a list of an epoch's predictions is usually meant."""
    evidence = {"growth_bytes": per_step, "overflow_steps": overflow_steps, **more}
    soon_steps = max(_SOON_STEPS, _SOON_US / step_us if step_us else 0)
    if per_step >= _LARGE_BYTES or (overflow_steps is not None and overflow_steps < soon_steps):
        return Code.MEMORY_GROWTH.warning(message, advice, evidence | {"weight": _FIRST})
    if graph:
        return Code.MEMORY_GROWTH.warning(message, advice, evidence | {"weight": _MIDDLE})
    return Code.MEMORY_GROWTH.info(message, advice, evidence)


def memory_growth(e: Evidence) -> Finding | None:
    """From the allocator's total at the end of each step."""
    ends = e.budget.steps.host_end_ns
    if len(ends) < _FEWEST_STEPS:
        return None
    for device, made in by_device(e.events.allocations):
        level = np.append(0, np.cumsum(made.change_bytes))[np.searchsorted(made.time_ns, ends, "right")]
        rises = np.diff(level)
        usual = int(np.median(rises))
        if usual >= _LARGE_BYTES and 2 * rises.min() >= usual:
            return growth(
                f"Memory on {device} grows by {units.size(usual)} in each of these {len(ends)} steps.",
                "Look for a list or a sum that keeps tensors. `torchgauge profile` names their line.",
                usual,
                None,
                device=device,
            )
    return None
