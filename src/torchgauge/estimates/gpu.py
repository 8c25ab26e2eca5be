"""The time of a GPU's kernels, as terms.

Each amount is the seconds that the work would take at the device's nominal rate, so a coefficient is a
slowdown. A term's name starts with the resource that it uses: `tensor` (matrix units), `fp32`, `memory`,
`issue` (instructions of kernels that do little arithmetic) or `fixed` (microseconds).
"""

import math
from collections.abc import Callable

from torchgauge.estimates.terms import Terms
from torchgauge.operators.work import AttentionShape, Convolution, Product, Work
from torchgauge.records.device import Device, precision_of
from torchgauge.records.oplog import item_bytes

# Output tiles that GEMM libraries offer, and the share of the largest's rate that each reaches.
_TILES = ((128, 128, 1.0), (128, 64, 0.9), (64, 128, 0.9), (64, 64, 0.75), (128, 32, 0.65), (32, 128, 0.65),
          (32, 32, 0.4), (16, 64, 0.35), (64, 16, 0.35))  # fmt: skip
# No public table has fused attention with dropout or its backward pass; these factors are assumed.
_DROPOUT, _FLASH_BACKWARD, _EFFICIENT_BACKWARD = 1.15, 1.2, 1.5
_NO_FLASH = ("pascal", "volta", "turing", "cdna1")


def gpu_terms(work: Work, device: Device, tf32: bool) -> Terms:
    terms = Terms(serial={"fixed.kernel": work.kernels * 1e-6})
    _MODELS.get(work.kind, _streaming)(work, device, tf32, terms)
    if work.staged_bytes:
        terms.serial["memory.transposed"] = 2 * work.staged_bytes / device.bytes_per_s
    return terms


def attention_kernel(work: Work, device: Device) -> str:
    """The kernel that `scaled_dot_product_attention` picks on the device: flash, cudnn, efficient or math."""
    shape = work.geometry
    assert isinstance(shape, AttentionShape)
    if device.architecture in _NO_FLASH:
        return "math" if shape.grouped or work.dtype == "bfloat16" else "efficient"
    if device.architecture in ("hopper", "blackwell") and item_bytes(work.dtype) == 2 and shape.width <= 128:
        return "cudnn"
    return work.style


def _up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def _unit(work: Work, device: Device, tf32: bool) -> tuple[str, float]:
    """The resource that multiplies matrices of the work's dtype, and its peak rate."""
    peak = device.peak_flops_per_s(work.dtype, tf32) or device.flops_per_s["fp32"]
    wide = precision_of(work.dtype, tf32 and "tf32" in device.flops_per_s) in ("fp32", "fp64")
    vector = wide or device.architecture == "pascal" or (peak == device.flops_per_s["fp32"] and not tf32)
    return ("fp32" if vector else "tensor"), peak


def _issue_rate(device: Device) -> float:
    # Parts with 64 float lanes a unit issue integer instructions beside them, which their FLOP rate omits.
    return max(device.flops_per_s["vector"], device.units * 3.3e11)


def _tiled(batch: int, m: int, n: int, k: int, units: int) -> tuple[float, float]:
    """The FLOPs that the best tiling occupies the device for, and the outputs of its tiles.

    Tiles are padded, the last wave of them leaves units idle, and a long k is split if tiles are few.
    """
    best = (math.inf, 0.0)
    for rows, columns, rate in _TILES:
        tiles = batch * math.ceil(m / rows) * math.ceil(n / columns)
        for split in {1, max(1, min(units // tiles, k // 256)), *(n for n in (2, 3, 4, 8) if k >= 2048 * n)}:
            outputs = _up(tiles * split, units) * rows * columns
            flops = 2.0 * outputs * _up(k / split, 16) / rate * (1.1 if split > 1 else 1.0)
            best = min(best, (flops, outputs))
    return best


def _matmul(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, Product)
    unit, peak = _unit(work, device, tf32)
    flops, outputs = _tiled(shape.batch, shape.m, shape.n, shape.k, device.units)
    name = f"{unit}.matmul" + (".batched" if shape.batch > 1 else "")
    terms.compute[name] = flops / peak
    terms.compute[f"{name}.tiles"] = 64 * outputs / peak
    if unit == "tensor" and any(length * item_bytes(work.dtype) % 16 for length in shape.leading):
        # Only kernels written for Ampere and earlier take rows that are not aligned to 16 bytes.
        terms.compute["issue.matmul.unaligned"] = flops / _issue_rate(device) / 8
    terms.memory["memory.matmul"] = work.bytes / device.bytes_per_s
    terms.serial["fixed.matmul"] = 1e-6


def _declared(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    unit, peak = _unit(work, device, tf32)
    terms.compute[f"{unit}.matmul"] = work.flops / peak
    terms.memory["memory.stream"] = work.bytes / device.bytes_per_s


def _recurrent(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    """The inputs' products are one large GEMM; the state's are a small one per time step."""
    step = work.geometry
    assert isinstance(step, Product)
    unit, peak = _unit(work, device, tf32)
    stepped, _ = _tiled(1, step.m, step.n, step.k, device.units)
    terms.compute[f"{unit}.matmul"] = (work.flops - step.flops + stepped * step.repeats) / peak
    terms.memory["memory.stream"] = work.bytes / device.bytes_per_s
    terms.memory["memory.cached"] = (
        step.repeats * step.n * step.k * item_bytes(work.dtype) / device.bytes_per_s
    )
    terms.serial["fixed.matmul"] = step.repeats * 1e-6


def _convolution(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, Convolution)
    if shape.depthwise:
        _depthwise(work, shape, device, terms)
    else:
        _implicit_gemm(work, shape, device, tf32, terms)
    if shape.bias:
        # cuDNN is not given the bias: a kernel of its own adds it, or sums its gradient.
        passes = 2 if "forward" in shape.passes and len(shape.passes) == 1 else 1
        moved = passes * work.elements * item_bytes(work.dtype)
        terms.serial["memory.strided"] = moved / device.bytes_per_s


def _depthwise(work: Work, shape: Convolution, device: Device, terms: Terms) -> None:
    layout = "nhwc" if work.access == "channels_last" else "nchw"
    for name in shape.passes:
        pixels = shape.in_pixels if name == "input" else shape.out_pixels
        outputs = pixels * shape.out_channels / _issue_rate(device)
        term = f"issue.depthwise.{layout}" + ("" if name == "forward" else f".{name}")
        terms.compute[term] = outputs * shape.taps
    terms.compute[f"issue.depthwise.{layout}.outputs"] = (
        work.elements * len(shape.passes) / _issue_rate(device)
    )
    terms.memory[f"memory.depthwise.{layout}"] = work.bytes / device.bytes_per_s


def _implicit_gemm(work: Work, shape: Convolution, device: Device, tf32: bool, terms: Terms) -> None:
    unit, peak = _unit(work, device, tf32)
    step = 8 if unit == "tensor" else 1
    inner, outer = (_up(count / shape.groups, step) for count in (shape.in_channels, shape.out_channels))
    if shape.in_channels <= 4:
        inner = min(inner, 4)
    products = {
        "forward": (shape.out_pixels, outer, inner * shape.taps),
        "input": (shape.out_pixels, inner, outer * shape.taps),
        "weight": (outer, inner * shape.taps, shape.out_pixels),
    }
    if shape.groups > 1:
        style = "grouped"
    elif shape.in_channels <= 4:
        style = "stem"
    elif shape.taps == 1:
        style = "point"
    else:
        style = "strided" if shape.strided or shape.taps != 9 else "3x3"
    tiles = 0.0
    for name in shape.passes:
        flops, outputs = _tiled(shape.groups, *products[name], device.units)
        terms.compute[f"{unit}.conv.{style}" + ("" if name == "forward" else f".{name}")] = flops / peak
        tiles += 64 * outputs / peak
    terms.compute[f"{unit}.conv.tiles"] = tiles
    terms.memory["memory.conv"] = work.bytes / device.bytes_per_s
    terms.serial["fixed.conv"] = len(shape.passes) * 1e-6
    if unit == "tensor" and work.access != "channels_last":
        # Tensor cores want channels last, so cuDNN transposes the operands and the result.
        term = "memory.relayout" + (".point" if shape.taps == 1 else "")
        terms.serial[term + ("" if shape.passes == ("forward",) else ".backward")] = (
            work.bytes / device.bytes_per_s
        )
    elif unit == "tensor" and (shape.in_channels % 8 or shape.out_channels % 8):
        terms.serial["memory.conv.padding"] = work.bytes / device.bytes_per_s


def unfused_attention_bytes(shape: AttentionShape) -> int:
    """One float32 matrix of scores, as the math kernel holds it."""
    return 4 * shape.scores


def _attention(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, AttentionShape)
    kernel = attention_kernel(work, device)
    if kernel == "math":
        terms.compute["fp32.matmul.batched"] = work.flops / device.flops_per_s["fp32"]
        terms.serial["memory.stream"] = (work.bytes + 8 * unfused_attention_bytes(shape)) / device.bytes_per_s
        return
    unit, peak = _unit(work, device, False)
    rows = 128 if kernel != "efficient" and shape.queries > 64 else 64
    blocks = shape.heads * math.ceil(shape.queries / rows)
    keys = _up(shape.keys, 64)
    if shape.causal:
        keys = min(keys, _up(shape.keys * work.executed_flops / work.flops + rows / 2, 32))
    # With few blocks of queries, as in decoding, the keys are split among the idle units.
    split = max(1, min(device.units // blocks, keys // 256))
    scores = _up(blocks * split, device.units) * rows * keys / split
    factor = _DROPOUT if shape.dropout else 1.0
    if shape.backward:
        factor *= 2.5 * (_EFFICIENT_BACKWARD if kernel == "efficient" else _FLASH_BACKWARD)
    name = "attention.efficient" if kernel == "efficient" and unit == "tensor" else "attention"
    widths = _up(shape.width, 32) + _up(shape.value_width, 32)
    terms.compute[f"{unit}.{name}"] = factor * 2 * scores * widths / peak
    terms.compute["issue.attention.scores"] = factor * scores / _issue_rate(device)
    terms.compute[f"{unit}.attention.tiles"] = factor * 128 * blocks * rows * widths / peak
    terms.memory["memory.attention"] = work.bytes / device.bytes_per_s
    terms.serial["fixed.attention"] = 1e-6


def _stream_class(work: Work) -> str:
    if work.kind in ("norm", "pool"):
        layout = (
            "" if work.style.startswith("layer") else ".nhwc" if work.access == "channels_last" else ".nchw"
        )
        return f"{work.kind}.{work.style}{layout}"
    if work.kind == "softmax":
        if work.access != "dense":
            return "softmax.strided"
        # Rows of up to 1,024 stay in a warp's registers; longer ones are read more than once.
        return "softmax" if work.row <= 1024 or work.style == "backward" else "softmax.long"
    if work.kind in ("pointwise", "copy"):
        if work.style == "join":
            return "join"
        if work.access == "dense":
            return "strided" if work.style == "mixed" else "cast" if work.style == "cast" else "stream"
        return work.access
    return "stream" if work.kind == "unknown" else work.kind


def _streaming(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    """Kernels that pass over their operands once or a few times."""
    name = _stream_class(work)
    seconds = work.bytes / device.bytes_per_s * (2.5 if work.style == "safe" else 1.0)
    # What the previous kernel wrote is still in the L2 cache if it is small; parameters are not.
    cached = 0.0 if work.tensors > 1 else 1 / (1 + (work.bytes / (0.6 * device.cache_bytes)) ** 3)
    terms.memory[f"memory.{name}"] = seconds * (1 - cached)
    terms.memory["memory.cached"] = seconds * cached
    steps = max(work.elements, work.flops / 2) if work.kind == "pool" else work.elements
    terms.compute[f"issue.{name}"] = steps / _issue_rate(device)
    if work.style.startswith("layer"):
        # A block of threads per row, however short.
        terms.compute["issue.norm.rows"] = work.elements / max(work.row, 1) / _issue_rate(device)


_MODELS: dict[str, Callable[[Work, Device, bool, Terms], None]] = {
    "matmul": _matmul,
    "convolution": _convolution,
    "attention": _attention,
    "recurrent": _recurrent,
    "declared": _declared,
}


def workspace_bytes(work: Work, device: Device) -> list[int]:
    """Buffers that a kernel holds while it runs, on top of its operands and results."""
    shape = work.geometry
    if isinstance(shape, AttentionShape):
        if attention_kernel(work, device) == "math":
            return [2 * unfused_attention_bytes(shape)]
        # The backward kernels sum the queries' gradient in float32.
        return [4 * shape.heads * shape.queries * shape.width] if shape.backward else []
    if isinstance(shape, Convolution) and not shape.depthwise and work.access != "channels_last":
        transposes = _unit(work, device, True)[0] == "tensor" and shape.taps > 1
        return [round(work.bytes / len(shape.passes))] if transposes else []
    return []
