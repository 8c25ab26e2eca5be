"""Whether two ranks run one program, as an estimate from one of them assumes."""

from collections import defaultdict
from typing import NamedTuple, Self

from torchgauge.estimates.parallel.collectives import collective_of
from torchgauge.estimates.steps import works_of
from torchgauge.records.oplog import OpLog

DIFFERENT_PROGRAMS = (
    "The ranks run different programs, and an estimate follows only one; "
    "estimate each stage as a workload of its own"
)
_UNEVEN = 1.1


class Outline(NamedTuple):
    """How often a step runs each kind of collective, and products at each place; and their arithmetic.

    In training, only the products of the backward pass are parts. One rank alone may well evaluate, compute a
    metric, or update a weight.
    """

    parts: dict[str, float]
    flops: float

    @classmethod
    def of(cls, log: OpLog) -> Self:
        parts, flops, works = defaultdict[str, float](float), 0.0, works_of(log)
        trains = any(event.phase == "backward" for event in log.events)
        for event in log.events:
            if each := collective_of(log.calls[event.call]):
                parts[f"{each.operation} among {each.ranks} ranks"] += event.weight
            elif works[event.call].matrix_flops:
                flops += works[event.call].flops * event.weight
                if event.phase == "backward" or not trains:
                    place = " at ".join(filter(None, (event.module or "a product", event.line)))
                    parts[place] += event.weight
        return cls(parts, flops)

    def beyond(self, other: Self) -> str | None:
        """Something that this runs in every step, and the other never does."""
        usual = (part for part, calls in self.parts.items() if calls > 0.99)
        return next((part for part in usual if part not in other.parts), None)

    def is_as_heavy(self, other: Self) -> bool:
        return max(self.flops, other.flops) <= _UNEVEN * min(self.flops, other.flops)
