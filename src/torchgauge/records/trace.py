"""The result of `trace`. Times are microseconds over the whole trace, unless a name says otherwise."""

import msgspec

from torchgauge.records.answer import Answer
from torchgauge.records.base import Record, Row
from torchgauge.records.findings import Finding
from torchgauge.records.rows import KernelRow, MemoryCurve, ModuleRow, OperatorRow, RangeRow


class ClassRow(msgspec.Struct):
    """Host self time and device time of one class of work."""

    name: str
    operator_calls: int
    host_us: float
    device_calls: int
    device_us: float


class StepRow(msgspec.Struct):
    """One step. `duration_us` lasts until its device work is done; `parts_us` adds up to it."""

    name: str
    start_us: float
    duration_us: float
    host_us: float
    parts_us: dict[str, float]
    collective_us: float = 0.0
    """The time in which a collective was running, hidden or not."""


class DeviceRow(msgspec.Struct):
    """One device from its first work to its last. Exposed communication runs beside no compute."""

    busy_us: float
    span_us: float
    idle_us: float
    compute_us: float = 0.0
    communication_us: float = 0.0
    exposed_communication_us: float = 0.0
    exposed_copy_us: float = 0.0
    streams: int = 0
    name: str = ""


class CollectiveRow(msgspec.Struct):
    """The collectives of one kind and size. What the trace does not record is None.

    Attributes:
        bytes: One call's whole buffer: the output of an `all_gather`, and the input of a `reduce_scatter`.
        total_us: With the time that they wait for other ranks.
        bus_bytes_per_s: As nccl-tests defines it, so that it compares with a link's rate.
        link_bytes_per_s: What large collectives should reach on this GPU's usual links, with eight to a node.
    """

    name: str
    bytes: int | None
    ranks: int | None
    calls: int
    total_us: float
    bus_bytes_per_s: float | None
    link_bytes_per_s: float | None = None


class MatchedCollective(msgspec.Struct):
    """The collectives of one kind and size that the traces of `ranks_given` ranks share.

    `transfer_us` is their time on the rank that came last, which gives `bus_bytes_per_s`. `waiting_us` is how
    much longer they take on the mean rank.
    """

    name: str
    bytes: int | None
    ranks: int | None
    calls: int
    ranks_given: int
    waiting_us: float
    transfer_us: float
    bus_bytes_per_s: float | None


class LateRank(msgspec.Struct):
    """A rank that came last to some `calls`. Times are per step.

    Attributes:
        delay_us: How long the mean other rank waited for it, whether or not compute hid that.
        doing: What it had spent more time on than the others, which accounts for `doing_us` of the delay.
    """

    rank: int
    file: str
    calls: int
    delay_us: float
    doing: str | None
    doing_us: float | None


class TraceResult(msgspec.Struct, kw_only=True):
    """What one file holds."""

    file: str
    rank: int | None = None
    world_size: int | None = None
    truncated: bool
    repairs: int
    repair_kinds: dict[str, int] = {}
    events: int = 0
    categories: dict[str, int] = {}
    span_us: float = 0.0
    step_source: str = ""
    step_us: float = 0.0
    """The mean step."""
    parts_us: dict[str, float] = {}
    """Where the mean step goes; adds up to `step_us`."""
    collective_us: float = 0.0
    """The time per step in which a collective was running, hidden or not."""
    kernel_time_us: float = 0.0
    unlinked_device_events: int = 0
    devices: dict[str, DeviceRow]
    accelerators: dict[str, DeviceRow] = {}
    """Devices that report their work in another form than kernels (MTIA)."""
    answer: Answer | None = None
    findings: list[Finding]
    steps: list[StepRow] = []
    classes: list[ClassRow] = []
    operators: list[OperatorRow]
    operator_shapes: list[OperatorRow] = []
    kernels: list[KernelRow]
    copies: list[KernelRow] = []
    accelerator_work: list[KernelRow] = []
    collectives: list[CollectiveRow] = []
    annotations: list[RangeRow] = []
    runtime_calls: list[RangeRow] = []
    modules: list[ModuleRow] = []
    memory: list[MemoryCurve] = []

    @property
    def own_us(self) -> float:
        """The mean step without exposed communication, which includes waiting for other ranks."""
        return self.step_us - self.parts_us.get("communication", 0.0)


class TraceRecord(Record, tag="trace", kw_only=True):
    """One result per file. `straggler` is the file of the rank that the others wait for."""

    results: list[TraceResult]
    straggler: str | None = None
    matched_collectives: list[MatchedCollective] = []
    late_ranks: list[LateRank] = []

    def rows(self) -> list[Row]:
        """Operators, device work and collectives of every file, told apart by the column `table`."""
        tables = ("operators", "operator_shapes", "kernels", "copies", "accelerator_work", "collectives")
        return [
            {"file": result.file, "rank": result.rank, "table": table, **msgspec.to_builtins(row)}
            for result in self.results
            for table in tables
            for row in getattr(result, table)
        ]
