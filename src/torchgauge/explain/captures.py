"""What a profiled worker reports, and a capture with the profiler's own cost taken out."""

from dataclasses import dataclass

import msgspec
import numpy as np

from torchgauge.explain.breakdown import Breakdown, Entry, Floats
from torchgauge.explain.roles import Role
from torchgauge.operators.classes import Class
from torchgauge.records.profile import EventCosts

WAITING = Entry(Role.WAITING, Class.PYTHON, "")
# Identical processes differ by about this much, and a real step's events cost about this far from a loop's.
_PROCESS_LUCK, _COST_DOUBT = 0.04, 1.0
_LEAST_FACTOR, _MOST_FACTOR = 0.25, 6.0


class Rehearsal(msgspec.Struct):
    """What a first, discarded capture showed."""

    events: int
    costs: EventCosts
    tracks_modules: bool
    module_classes: dict[str, str] = {}


class Turn(msgspec.Struct):
    """Consecutive marked steps. `waited_us` (off the processor, by choice) and `page_faults` are per step."""

    steps: int
    waited_us: float
    page_faults: float
    compiles: int


@dataclass(eq=False)
class Captured:
    """One process's capture, with the step time of an unprofiled process in each of its turns."""

    breakdown: Breakdown
    turns: list[Turn]
    unprofiled_us: Floats

    def by_turn(self, by_step: Floats) -> Floats:
        sizes = np.array([turn.steps for turn in self.turns])
        # The reader leaves out a last step in which no operator ran.
        missing = np.zeros((*by_step.shape[:-1], sizes.sum() - by_step.shape[-1]))
        by_step = np.concatenate((by_step, missing), axis=-1)
        return np.add.reduceat(by_step, np.cumsum(sizes) - sizes, axis=-1) / sizes

    @property
    def distortion(self) -> float:
        return float(np.median(self.by_turn(self.breakdown.us.sum(axis=0)) / self.unprofiled_us))

    @property
    def cost_factor(self) -> float:
        return cost_factor(
            float(self.breakdown.cost_us.sum()), float(np.median(self.unprofiled_us)), self.distortion
        )

    def cost_us(self, other: "Captured") -> Floats:
        """The profiler's part of each entry, in a capture that is compared with `other`.

        Events that both have cost the same in both. So in the one with more, the extra events get what is
        left of the whole: less each, if they repeat a few calls and keep the profiler's code in the cache.
        """
        mine, theirs = self.breakdown, other.breakdown
        even = mine.cost_us * self.cost_factor
        if mine.events <= theirs.events or mine.on_device or not (mine.price_us and theirs.price_us):
            return even
        events = mine.cost_us / mine.price_us
        known = dict(zip(theirs.entries, theirs.cost_us / theirs.price_us, strict=True))
        shared = np.minimum(events, [known.get(entry, 0.0) for entry in mine.entries])
        shared_us, extra_us = shared * theirs.price_us * other.cost_factor, (events - shared) * mine.price_us
        factor = (even.sum() - shared_us.sum()) / (extra_us.sum() or 1.0)
        us: Floats = shared_us + extra_us * np.clip(factor, _LEAST_FACTOR, _MOST_FACTOR)
        return us * float(even.sum() / (us.sum() or 1.0))

    def corrected(self, other: "Captured") -> dict[Entry, Floats]:
        """Each entry's microseconds per step in each turn, as they would be without the profiler."""
        breakdown = self.breakdown
        us = self.by_turn(breakdown.us)
        # Events get dearer in a turn in which the machine is slow.
        total = us.sum(axis=0)
        us -= np.outer(self.cost_us(other), total / (np.median(total) or 1.0))
        found = dict(zip(breakdown.entries, us, strict=True))
        waited = np.minimum([turn.waited_us for turn in self.turns], self.by_turn(breakdown.pauses_us))
        if np.median(waited) > 0:
            outside = Entry(Role.OVERHEAD, Class.PYTHON, "")
            found[outside], found[WAITING] = found[outside] - waited, waited
        return found | {kernel: self.by_turn(us) for kernel, us in breakdown.kernels.items()}


def cost_factor(nominal_us: float, step_us: float, distortion: float) -> float:
    """What a step's events cost, over the `nominal_us` that they would in a tight loop.

    Between real operators the profiler's code runs with cold caches. Where events are many, the distortion
    measures that well. Where they are few, it is mostly luck, which belongs in the remainder. So the two
    estimates are weighted by their precision.
    """
    if nominal_us <= 0:
        return 1.0
    observed = (distortion - 1) * step_us / nominal_us
    weight = (_COST_DOUBT * nominal_us / (_PROCESS_LUCK * step_us)) ** 2
    return float(np.clip((1 + weight * observed) / (1 + weight), _LEAST_FACTOR, _MOST_FACTOR))
