"""The time of a CPU's kernels, as terms. Amounts are counts, and calibration finds seconds per count."""

import math
from collections.abc import Callable

from torchgauge.estimates.terms import Terms
from torchgauge.operators.work import AttentionShape, Convolution, Product, Work
from torchgauge.records.device import Device, precision_of
from torchgauge.records.oplog import item_bytes

# ATen gives each thread at least this many elements.
_GRAIN = 32768
_PRIVATE_CACHE_BYTES = 2**20


def cpu_terms(work: Work, device: Device) -> Terms:
    terms = Terms(serial={f"call.{work.kind}": 1.0}, launches=1)
    _MODELS.get(work.kind, _streaming)(work, device, terms)
    if work.staged_bytes:
        terms.compute["copy.transposed"] = work.staged_bytes / item_bytes(work.dtype)
    return terms


def _precision(work: Work) -> str:
    precision = precision_of(work.dtype)
    return precision if precision in ("fp64", "bf16", "fp16") else "fp32"


def _traffic(work: Work, idle: float, device: Device, terms: Terms) -> None:
    """Bytes cost more the further out the level of cache that holds the operator's footprint."""
    fresh = 0 if work.in_place else work.written_bytes
    footprint = max((work.read_bytes + fresh) / work.tensors, 1)
    beyond_private = 1 / (1 + (_PRIVATE_CACHE_BYTES * device.units / footprint) ** 2)
    beyond_shared = 1 / (1 + (0.7 * device.cache_bytes / footprint) ** 2)
    for name, nbytes in (("read", work.read_bytes * idle), ("written", fresh * idle)):
        terms.memory[f"bytes.{name}.private"] = nbytes
        terms.memory[f"bytes.{name}.shared"] = nbytes * beyond_private
        terms.memory[f"bytes.{name}.memory"] = nbytes * beyond_shared


def _product(shape: Product, precision: str, terms: Terms, passes: int = 1) -> None:
    """Besides its arithmetic, a GEMM packs both operands and passes over its result."""
    name, count = f"matmul.{precision}", shape.batch * shape.repeats * passes
    terms.compute[f"{name}.flops"] = shape.flops * passes
    if min(shape.m, shape.n) == 1:
        terms.memory[f"{name}.vector"] = count * shape.k * max(shape.m, shape.n)
    else:
        kind = f"{name}.batched" if shape.batch > 1 else name
        terms.memory[f"{kind}.left"] = count * shape.m * shape.k
        terms.memory[f"{kind}.right"] = count * shape.k * shape.n
        terms.memory[f"{kind}.result"] = count * shape.m * shape.n
    terms.serial[f"{name}.products"] = count


def _matmul(work: Work, device: Device, terms: Terms) -> None:
    assert isinstance(work.geometry, Product)
    if work.dtype in ("int16", "int32", "int64"):
        # No BLAS takes integers: a plain loop on one thread does each multiply-add.
        terms.compute["scalar.flops"] = work.flops
    else:
        _product(work.geometry, _precision(work), terms)


def _declared(work: Work, device: Device, terms: Terms) -> None:
    terms.serial = {"call.matmul": 1.0}
    terms.compute[f"matmul.{_precision(work)}.flops"] = (
        work.elements if work.style == "factorization" else work.flops
    )
    _traffic(work, 1.0, device, terms)


def uses_onednn(work: Work, threads: int) -> bool:
    """torch's rule for convolutions: small ones, and plain 1 x 1 on one thread, unfold and call a GEMM."""
    shape = work.geometry
    assert isinstance(shape, Convolution)
    if work.dtype != "float32":
        return work.dtype != "float64"
    worthwhile = shape.strided or shape.batch >= 16 or shape.taps > 1 or threads > 1
    large = (
        shape.groups > 1 or shape.taps > 9 or shape.batch > 1 or shape.in_pixels * shape.in_channels > 20480
    )
    return worthwhile and large


def _convolution(work: Work, device: Device, terms: Terms) -> None:
    shape, precision = work.geometry, _precision(work)
    assert isinstance(shape, Convolution)
    inner, outer = shape.in_channels // shape.groups, shape.out_channels // shape.groups
    direction = "forward" if shape.passes == ("forward",) else "backward"
    if not uses_onednn(work, device.units):
        image = Product(
            1, outer, shape.out_pixels // shape.batch, inner * shape.taps, shape.batch * shape.groups
        )
        _product(image, precision, terms, len(shape.passes))
        unfolded = shape.out_pixels * shape.in_channels * shape.taps * (shape.taps > 1 or shape.strided)
        terms.memory[f"conv.unfold.{direction}"] = unfolded * len(shape.passes)
        terms.serial = {"call.conv.unfold": 1.0}
        return
    layout = "nhwc" if work.access == "channels_last" else "nchw"
    if shape.depthwise:
        style = "depthwise" if shape.taps <= 9 else "depthwise.large"
    elif shape.groups > 1:
        style = "grouped"
    else:
        style = "stem" if shape.in_channels <= 4 else "point" if shape.taps == 1 else "window"
    # Channels are processed 16 at a time.
    lanes = (
        math.prod(math.ceil(n / 16) * 16 / n for n in (inner, outer) if n > 4) if shape.groups == 1 else 1.0
    )
    if precision == "fp32":
        name = f"conv.{style}.{layout}" if shape.groups > 1 else f"conv.{style}"
        terms.compute[f"{name}.{direction}"] = work.flops * lanes
        if "input" in shape.passes and shape.strided:
            terms.compute[f"{name}.strided"] = shape.pass_flops * lanes
    else:
        terms.compute[f"conv.{precision}.{'depthwise' if shape.depthwise else 'dense'}.{direction}"] = (
            work.flops
        )
    # Contiguous images are copied into blocks of channels and back, and weights always are.
    size = item_bytes(work.dtype) * len(shape.passes)
    inputs, outputs = shape.in_pixels * shape.in_channels * size, shape.out_pixels * shape.out_channels * size
    spilled = 1 / (1 + (0.35 * device.cache_bytes * len(shape.passes) / (inputs + outputs)) ** 2)
    terms.memory[f"conv.{layout}.{direction}.input"] = inputs
    terms.memory[f"conv.{layout}.{direction}.output"] = outputs
    terms.memory[f"conv.{layout}.{direction}.spilled"] = (inputs + outputs) * spilled
    terms.memory[f"conv.{layout}.{direction}.weights"] = shape.weights * size
    terms.serial = {f"call.convolution.{layout}.{direction}": len(shape.passes)}


def _attention(work: Work, device: Device, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, AttentionShape)
    # The kernel skips masked keys only in whole blocks of 512.
    share = min(1.0, work.executed_flops / work.flops + 256 / shape.keys) if shape.causal else 1.0
    name = "attention.backward" if shape.backward else "attention.forward"
    terms.compute[f"{name}.{_precision(work)}.flops"] = work.flops * share
    terms.compute[f"{name}.scores"] = shape.scores * share
    terms.memory[f"{name}.bytes"] = work.bytes


def _recurrent(work: Work, device: Device, terms: Terms) -> None:
    step = work.geometry
    assert isinstance(step, Product)
    name = f"recurrent.{work.style or 'forward'}"
    terms.compute |= {f"{name}.flops": work.flops, f"{name}.gates": work.elements}
    terms.memory |= {f"{name}.weights": step.repeats * step.n * step.k, f"{name}.bytes": work.bytes}


def _streaming(work: Work, device: Device, terms: Terms) -> None:
    size = work.elements / work.tensors
    elementwise = work.kind in ("pointwise", "copy", "reduction")
    idle = device.units / min(device.units, math.ceil(size / _GRAIN) or 1) if elementwise else 1.0
    _traffic(work, idle, device, terms)
    if work.kind == "unknown":
        terms.serial = {"call.pointwise": 1.0}
        return
    terms.serial[f"call.{work.kind}"] = work.tensors
    if work.style in ("gelu", "gelu_backward"):
        terms.serial["call.onednn"] = 1.0  # It looks up a primitive, and wakes every thread.
    steps = (max(work.elements, work.flops) if work.kind == "pool" else work.elements) * idle
    name = f"{work.kind}.{work.style or 'plain'}"
    if work.kind in ("pointwise", "copy"):
        terms.compute[name] = steps
        if work.access == "transposed":
            terms.compute[f"{work.kind}.transposed"] = steps
    else:
        terms.compute[name if work.access == "dense" else f"{name}.{work.access}"] = steps
    if work.kind == "pool":
        terms.compute[f"windows.{work.access}"] = work.elements
    if work.row and work.kind != "sort" and (work.kind != "norm" or work.style.startswith("layer")):
        terms.compute[f"rows.{work.kind}"] = steps / work.row
    if work.dtype in ("bfloat16", "float16") and work.kind != "copy":
        terms.compute["halves"] = steps


def workspace_bytes(work: Work, threads: int) -> list[int]:
    """Buffers that a kernel holds while it runs, on top of its operands and results."""
    shape, size = work.geometry, item_bytes(work.dtype)
    if isinstance(shape, Convolution):
        inputs, outputs = (
            shape.in_pixels * shape.in_channels * size,
            shape.out_pixels * shape.out_channels * size,
        )
        if not uses_onednn(work, threads):
            return [
                shape.out_pixels * shape.in_channels * shape.taps * size * (shape.taps > 1 or shape.strided)
            ]
        weights = shape.weights * size
        if work.access == "channels_last":
            return [weights]
        blocked = inputs * (shape.in_channels > 4)
        if shape.passes == ("forward",):
            # The blocked input is freed before the result is copied out of its blocks.
            return [max(blocked + weights, outputs)]
        return [blocked, outputs] if blocked + outputs > weights else [weights]
    if work.style == "gelu_backward" and work.access != "dense":
        return [round(work.written_bytes)]  # oneDNN takes a dense gradient
    if work.kind == "recurrent" and isinstance(shape, Product):
        # oneDNN reorders the weights, and holds the gates of every time step.
        weights = round(work.flops / (2 * shape.m * shape.repeats)) * size
        return [weights, round(work.elements) * size]
    return []


_MODELS: dict[str, Callable[[Work, Device, Terms], None]] = {
    "matmul": _matmul,
    "convolution": _convolution,
    "attention": _attention,
    "recurrent": _recurrent,
    "declared": _declared,
}
