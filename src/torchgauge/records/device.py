"""A device: its specification, the coefficients of the cost model, and the evidence for them."""

import msgspec

from torchgauge.records.base import Record, Row
from torchgauge.records.links import Links
from torchgauge.records.oplog import Backend

_PRECISIONS = {
    "float64": "fp64", "complex128": "fp64", "float16": "fp16", "bfloat16": "bf16", "int8": "int8",
}  # fmt: skip


def precision_of(dtype: str, tf32: bool = False) -> str:
    """Which of a device's peak rates a product in `dtype` is held against."""
    if dtype.startswith(("float8", "float4")):
        return "fp8"
    return _PRECISIONS.get(dtype, "tf32" if tf32 and dtype == "float32" else "fp32")


def visible_bytes(memory_bytes: int, ecc: bool) -> int:
    """What a card leaves to programs: ECC in GDDR memory takes a sixteenth, and the driver a little.

    This is within 0.3% of what torch sees on a T4, L4, A40, H100 and H200.
    """
    left = memory_bytes * (15 / 16 if ecc else 1)
    return round(0.994 * left - min(0.36 * 2**30, left / 10))


class Machine(msgspec.Struct):
    """What a calibration was made on. It is stale once any of this but the date differs."""

    processor: str
    cores: int
    torch: str
    threads: int
    date: str


class Device(msgspec.Struct, kw_only=True):
    """Something that steps can be priced for.

    Attributes:
        key: The name that `--device` takes.
        flops_per_s: Peak rates by precision (`fp32`, `tf32`, `fp16`, `bf16`, ...), and `vector` for float32
            outside matrix units. Nominal on a GPU, and the best that was measured on a CPU.
        units: Streaming multiprocessors, or threads.
        cache_bytes: The last level of cache.
        coefficients: Multipliers of the cost model's terms.
        evidence: The measurements behind the coefficients, in words.
        measured: The classes of work that those cover, such as `matmul.fp32`.
        assumed: Fields of the specification that its source lacked.
        usable_share: How much of `memory_bytes` torch sees, where that is known.
        host_speed: How fast the host runs Python and launches kernels, where that was measured or given. The
            Xeon server behind the built-in costs is 1, and 0.5 takes twice as long.
        links: Its links to other GPUs, if a device file gave them; else they go by its name.
    """

    key: str
    name: str
    backend: Backend
    architecture: str = ""
    memory_bytes: int
    bytes_per_s: float
    flops_per_s: dict[str, float]
    units: int
    cache_bytes: int
    coefficients: dict[str, float] = {}
    origin: str = "built-in"
    evidence: list[str] = []
    measured: list[str] = []
    assumed: list[str] = []
    machine: Machine | None = None
    usable_share: float | None = None
    host_speed: float | None = None
    links: Links | None = None

    @property
    def usable_bytes(self) -> int:
        """The total that `torch.cuda.mem_get_info` gives. A process's CUDA context comes out of it."""
        if self.usable_share is not None:
            return round(self.memory_bytes * self.usable_share)
        if self.backend == "cpu" or self.origin == "calibration":
            return self.memory_bytes
        # Cards below 1 TB/s have GDDR memory, and one that we don't know is taken to keep ECC in it.
        return visible_bytes(self.memory_bytes, ecc=self.bytes_per_s < 1e12)

    def peak_flops_per_s(self, dtype: str, tf32: bool = False) -> float | None:
        """The peak rate of matrix products in `dtype`; None if the device has no support for it."""
        precision = precision_of(dtype, tf32)
        return self.flops_per_s.get(
            "fp32" if precision == "tf32" and "tf32" not in self.flops_per_s else precision
        )

    def row(self) -> Row:
        rates = {
            f"{name}_flops_per_s": self.flops_per_s.get(name) for name in ("fp32", "tf32", "fp16", "bf16")
        }
        return {
            "device": self.key,
            "name": self.name,
            "origin": self.origin,
            "memory_bytes": self.memory_bytes,
            "usable_bytes": self.usable_bytes,
            "bytes_per_s": self.bytes_per_s,
            **rates,
            "evidence": "; ".join(self.evidence),
        }


class DevicesRecord(Record, tag="devices", kw_only=True):
    results: list[Device]

    def rows(self) -> list[Row]:
        return [device.row() for device in self.results]


class CalibrationRecord(Record, tag="calibrate", kw_only=True):
    """`errors` holds, per class of operator, the median relative error of the fit on its own probes."""

    device: Device
    file: str
    probes: int
    errors: dict[str, float]
    elapsed_s: float

    def rows(self) -> list[Row]:
        return [self.device.row()]
