"""What formulas ask of a call."""

from collections.abc import Iterable

from torchgauge.operators.work import Access
from torchgauge.records.oplog import Call, TensorSpec


def short_name(call: Call) -> str:
    """`add` for `aten::add_`."""
    name = call.name.rpartition("::")[2]
    return name.strip("_") if name.endswith("__") else name.removesuffix("_")


def in_place(call: Call) -> bool:
    return call.name.endswith("_") and (not call.name.endswith("__") or "::__i" in call.name)


def total_bytes(specs: Iterable[TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs)


def written(call: Call, otherwise: float) -> float:
    """The bytes of the call's outputs, or `otherwise` where those are not known."""
    return otherwise if call.outputs is None else total_bytes(call.outputs)


def broadcast(specs: list[TensorSpec]) -> tuple[int, ...]:
    rank = max(len(spec.shape) for spec in specs)
    padded = [(1,) * (rank - len(spec.shape)) + spec.shape for spec in specs]
    return tuple(0 if 0 in sizes else max(sizes) for sizes in zip(*padded, strict=True))


def image_access(*images: TensorSpec) -> Access:
    return "channels_last" if any(image.channels_last for image in images) else "dense"


def spread(value: int | tuple[int, ...], dims: int) -> tuple[int, ...]:
    """A stride, padding or kernel size with one entry per spatial dimension."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values
