"""What a user wants of the devices besides one step: an amount of work, its price, and room to spare."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

from msgspec.structs import replace

from torchgauge.errors import InputError
from torchgauge.estimates.parallel.replicas import replicas_of
from torchgauge.records.estimate import Estimate
from torchgauge.records.findings import Code
from torchgauge.records.oplog import OpLog

USUAL_MARGIN = 0.05
# A step that keeps memory fits if it can run this often, unless the user says how much there is to do.
USUAL_STEPS = 1000
_MOST_ITEMS, _HIGHEST_PRICE, _WIDEST_MARGIN = 1e30, 1e12, 0.9


@dataclass(frozen=True)
class Commission:
    """`prices` are for an hour of one device, by its label. `--fit` leaves the share `margin` free."""

    items: float | None = None
    prices: Mapping[str, float] = field(default_factory=dict)
    margin: float = USUAL_MARGIN
    expandable_segments: bool = False

    def __post_init__(self) -> None:
        if self.items is not None and not (_up_to(self.items, _MOST_ITEMS) and self.items):
            raise InputError(f"--items takes a positive number, such as 1e9, not {self.items!r}")
        for name, price in self.prices.items():
            if not _up_to(price, _HIGHEST_PRICE):
                raise InputError(f"--price takes the cost of an hour from 0 up, not {price!r} for {name}")
        if self.prices and self.items is None:
            raise InputError("--price needs the amount of work; add --items N")
        if not _up_to(self.margin, _WIDEST_MARGIN):
            raise InputError(f"--margin takes a share from 0 to {_WIDEST_MARGIN}, not {self.margin!r}")

    def steps(self, log: OpLog) -> int:
        """How often the step has to run."""
        if self.items is None:
            return USUAL_STEPS
        return math.ceil(self.items / (log.items * replicas_of(log) if log.items else 1))

    def applied(self, log: OpLog) -> OpLog:
        if self.expandable_segments:
            return replace(log, allocator=f"{log.allocator},expandable_segments:True")
        return log

    def billed(self, result: Estimate) -> Estimate:
        if self.items is None or not result.step_s:
            return result
        hours = self.items / (result.items_per_s or 1 / result.step_s) / 3600
        price, findings = self.prices.get(result.device), result.findings
        if not result.items_per_s:
            message = "The step does not say how many items it handles, so --items counts steps."
            findings = [
                *findings,
                Code.ITEMS_ARE_STEPS.warning(message, "Return `tg.Step(step, items=...)`."),
            ]
        cost = None if price is None else hours * price * result.ranks
        return replace(result, hours=hours, cost=cost, findings=findings)


def _up_to(value: object, most: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= most
