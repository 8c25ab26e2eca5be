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

    def rows(self) -> list[Row]:
        """Operators and device work of every file, told apart by the column `table`."""
        tables = ("operators", "operator_shapes", "kernels", "copies", "accelerator_work")
        return [
            {"file": result.file, "rank": result.rank, "table": table, **msgspec.to_builtins(row)}
            for result in self.results
            for table in tables
            for row in getattr(result, table)
        ]
