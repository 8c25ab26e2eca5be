"""The terms of kernels that pass over their operands once or a few times."""

import math

from torchgauge.estimates.gpu_rates import add_traffic, issue_rate
from torchgauge.estimates.terms import Terms, prefixes
from torchgauge.operators.work import Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import item_bytes

# Rows up to this long stay in a warp's registers, and longer ones are read again for each pass.
_WARP_ROW = 1024
_COSTLY_STYLES = ("gelu", "sigmoid", "tanh", "erf", "exp", "trig", "pow")
_LAUNCHES = {
    "norm.batch.nchw": 1, "norm.batch.nchw.native": 3, "norm.batch.nhwc": 3, "norm.batch.nhwc.native": 4,
    "norm.batch_backward.nhwc.native": 3, "norm.batch_backward.nchw": 1,
    "norm.affine.nchw.native": 2, "norm.affine.nhwc.native": 2, "norm.group": 3, "norm.group_backward": 5,
}  # fmt: skip


def streaming(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    name = _kernel(work)
    moved = work.bytes * (2.5 if work.style == "safe" else 1.0)
    if name.startswith("index.gradient"):
        # The whole table is cleared first, by a plain fill.
        moved = 1.5 * work.read_bytes
        terms.serial["memory.stream.fill"] = max(0.0, work.bytes - moved) / device.bytes_per_s
    if work.tensors > 1:
        add_traffic(terms, name, device, 0.0, moved)
    else:
        add_traffic(terms, name, device, moved)
    steps = max(work.elements, work.flops / 2) if work.kind == "pool" else work.elements
    if name.startswith("softmax.warp"):
        steps *= 2 ** math.ceil(math.log2(max(work.row, 1))) / max(work.row, 1)
    half = ".half" * (item_bytes(work.dtype) <= 2)
    terms.compute[f"issue.{name}{half}"] = steps / issue_rate(device)
    terms.launches = next((_LAUNCHES[each] for each in prefixes(name) if each in _LAUNCHES), work.kernels)
    terms.serial[f"fixed.{name}"] = terms.launches * 1e-6
    if name.startswith("transposed"):
        # The longer a row of the result, the fewer of a block's loads share a sector.
        terms.compute[f"issue.sectors.{work.kind}"] = min(work.row / 256, 1.0) * steps / issue_rate(device)
    elif work.kind == "norm":
        _norm_blocks(work, name + half, device, terms)
    elif name.startswith("reduction"):
        _reduction_blocks(work, name, device, terms)


def _kernel(work: Work) -> str:
    """The family of kernels, from its most telling trait to its least."""
    if work.style == "generated":
        return f"generated.{work.kind}" + ".transposed" * (work.access == "transposed")
    if work.tensors > 1:
        return "lists" + ".fused" * (work.flops >= 10 * work.elements)
    if work.kind in ("pointwise", "copy"):
        return _loop(work)
    if work.kind in ("norm", "pool"):
        layout = ".nhwc" if work.access == "channels_last" else ".nchw"
        # cuDNN takes no bfloat16 batch norm, and ATen's own kernels are slower.
        native = work.dtype == "bfloat16" and work.style.startswith(("batch", "affine"))
        return f"{work.kind}.{work.style}" + layout * ("layer" not in work.style) + ".native" * native
    if work.kind == "softmax":
        rows = "strided" if work.access != "dense" else "warp" if work.row <= _WARP_ROW else "long"
        huge = rows == "long" and work.row > 16 * _WARP_ROW
        return f"softmax.{rows}" + ".backward" * (work.style == "backward") + ".huge" * huge
    if work.kind == "reduction":
        return "reduction." + (
            "scan" if work.style == "scan" else "inner" if work.access == "dense" else "outer"
        )
    if work.style == "rows" and work.kernels > 1:
        return "index.gradient" + ".sorted" * (work.kernels > 2)
    if work.kind in ("index", "resample") and work.style:
        return f"{work.kind}.{work.style}"
    return "stream" if work.kind == "unknown" else work.kind


def _loop(work: Work) -> str:
    """Only dense operands of one dtype get a vectorised loop, and so do casts from float32 to 16 bits."""
    if work.style == "join":
        return "join" + ".strided" * (work.access != "dense")
    if work.access != "dense":
        return work.access + ".copy" * (work.kind == "copy")
    narrows = item_bytes(work.dtype) == 2 and work.read_bytes == 2 * work.written_bytes
    if work.style == "mixed" or (work.style == "cast" and not narrows):
        return f"unrolled.{work.style}"
    if work.style.startswith(_COSTLY_STYLES):
        return f"stream.costly.{work.style}"
    return "stream.fill" if work.style == "fill" else "stream"


def _norm_blocks(work: Work, name: str, device: Device, terms: Terms) -> None:
    """A block of threads takes each row of a layer norm, and in NCHW each channel or group."""
    rate = issue_rate(device)
    if work.row and work.access != "channels_last":
        terms.compute[f"issue.rows.{name}"] = work.elements / work.row / rate
    if work.style.startswith("layer"):
        terms.serial[f"fixed.depth.{name}"] = _depth(work.row / 8)
        rows = work.elements / max(work.row, 1)
        if work.style == "layer_backward" and rows <= 2**16:
            # Up to here the weight's gradient is summed by a block per 32 columns, down all the rows.
            terms.compute[f"issue.rows.{name}.columns"] = rows / rate
    elif work.statistics and work.access != "channels_last" and work.style != "affine":
        idle = max(0.0, 2 * device.units / work.statistics - 1)
        terms.compute[f"issue.idle.{name}"] = idle * work.elements / rate
    elif work.statistics and work.access == "channels_last":
        if work.style != "affine":
            terms.serial[f"fixed.depth.{name}"] = _depth(work.elements / work.statistics)
        if ".native" in name:
            # ATen starts at most 128 blocks for each 32 channels, and a unit has room for four.
            idle = max(0.0, 4 * device.units / (128 * math.ceil(work.statistics / 32)) - 1)
            terms.compute[f"issue.idle.{name}"] = idle * work.elements / rate


def _reduction_blocks(work: Work, name: str, device: Device, terms: Terms) -> None:
    outputs = max(1.0, work.written_bytes / item_bytes(work.dtype))
    length = work.elements / outputs
    if name == "reduction.scan":
        return
    terms.compute[f"issue.rows.{name}"] = outputs / issue_rate(device)
    # With few results, a thread's chain of loads takes longer than the bytes do.
    terms.serial[f"fixed.depth.{name}"] = _depth(length if name == "reduction.outer" else length / 32)
    # Blocks that share a result count themselves in a buffer, which is cleared first.
    terms.launches += length >= 1024 if name == "reduction.outer" else length >= 2**17


def _depth(length: float) -> float:
    """Microseconds that grow with a sum's length, until it is long enough to be split among blocks."""
    return min(length / 512, 1.0) * 1e-6
