"""The record of `estimate`."""

from typing import Literal

import msgspec

from torchgauge.records.base import Labels, Record, Row, case_row
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Finding
from torchgauge.records.job import RankCost
from torchgauge.records.oplog import PARALLEL_ROLES, ROLES, ModuleOrder
from torchgauge.records.rows import PeakTensor, ShapeRow

Method = Literal["model", "operators"]


class ModuleCost(msgspec.Struct):
    """Times and FLOPs include the module's children. Recomputation counts as backward."""

    name: str
    forward_s: float
    backward_s: float
    flops: float
    class_name: str = ""


class OperatorCost(ShapeRow):
    total_s: float
    flops: float
    bytes: float
    bound: str


class MemoryByRole(msgspec.Struct):
    """Bytes by role at moments of the step, thinned so as to keep every local peak."""

    at_s: list[float] = []
    bytes: dict[str, list[int]] = {}


class Fit(msgspec.Struct):
    """The largest value of an axis that fits. None if even 1 does not, or if memory does not depend on it.

    Attributes:
        next_peak_bytes: The allocated peak at the next value, and `next_reserved_bytes` the reserved one.
        margin: The share of the device's capacity that was left free.
    """

    axis: str
    largest: int | None
    next_peak_bytes: int | None = None
    next_reserved_bytes: int | None = None
    margin: float = 0.0


class Check(msgspec.Struct):
    """A real run. An error is the estimate over the measurement, less one."""

    measured_s: float
    time_error: float
    measured_peak_bytes: int | None = None
    peak_error: float | None = None


class Estimate(msgspec.Struct, kw_only=True):
    """One case on one device.

    Attributes:
        host_s: The part of the step in which a GPU waits for the host; on a CPU, Python and page faults.
        flops: Of matrix products, convolutions and attention, as utilisation conventionally counts them.
        utilization: The time that `flops` would take at the device's peak rates, over `step_s`.
        device_s: The summed time of a GPU's kernels, which `launches` counts.
        period: How many calls of the step the times are the mean of.
        uncompiled_s: The step's time without the compiler, where it uses one.
        first_token_s: In a generation, the time to the first token. `per_token_s` is the mean of the others,
            and `tokens` how many it adds to each sequence.
        peak_bytes: The most that is allocated in a warm step.
        reserved_bytes: The most that the caching allocator holds, from the setup on. On a CPU, the peak.
        growth_bytes: What each warm step keeps for good, and `overflow_step` the one that runs out of memory.
        memory: The peak's bytes by role.
        capacity_bytes: The memory that torch sees on the device, less what its context takes.
        attention: The attention kernels that were assumed.
    """

    workload: str
    point: Labels
    variant: Labels
    device: str
    status: Literal["ok", "failed", "skipped"]
    device_name: str = ""
    step_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    host_s: float | None = None
    device_s: float | None = None
    launches: int | None = None
    period: int = 1
    uncompiled_s: float | None = None
    first_token_s: float | None = None
    per_token_s: float | None = None
    tokens: int | None = None
    ranks: int = 1
    communication_s: float | None = None
    exposed_communication_s: float | None = None
    rank_cost: RankCost | None = None
    bound: str | None = None
    items_per_s: float | None = None
    flops: float | None = None
    utilization: float | None = None
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    growth_bytes: int | None = None
    overflow_step: int | None = None
    memory: dict[str, int] = {}
    peak_tensors: list[PeakTensor] = []
    capacity_bytes: int | None = None
    fits: bool | None = None
    hours: float | None = None
    cost: float | None = None
    attention: list[str] = []
    fit: Fit | None = None
    check: Check | None = None
    unpriced: list[str] = []
    findings: list[Finding] = []
    modules: list[ModuleCost] = []
    module_order: ModuleOrder = msgspec.field(default_factory=ModuleOrder)
    operators: list[OperatorCost] = []
    memory_curve: MemoryByRole = msgspec.field(default_factory=MemoryByRole)

    def row(self) -> Row:
        names = "device status step_s low_s high_s forward_s backward_s optimizer_s host_s bound items_per_s \
            flops utilization peak_bytes fits reserved_bytes growth_bytes device_s launches"
        values: Row = {name: getattr(self, name) for name in names.split()}
        roles = [role for role in ROLES if role in self.memory or role not in PARALLEL_ROLES]
        values |= {f"{role}_bytes": self.memory.get(role) for role in roles}
        if self.ranks > 1:
            values["ranks"] = self.ranks
        occasional = "communication_s exposed_communication_s first_token_s per_token_s hours cost"
        values |= {name: value for name in occasional.split() if (value := getattr(self, name)) is not None}
        if self.fit:
            values["largest_that_fits"] = self.fit.largest
        if self.check:
            values |= msgspec.structs.asdict(self.check)
        values["findings"] = " ".join(dict.fromkeys(finding.code for finding in self.findings))
        return case_row(self.workload, self.point, self.variant, values)


class EstimateRecord(Record, tag="estimate", kw_only=True):
    target: str
    method: Method
    environment: Environment
    items: float | None = None
    results: list[Estimate] = []

    def rows(self) -> list[Row]:
        return [result.row() for result in self.results]
