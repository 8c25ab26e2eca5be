"""The terms of cuBLAS's and cuDNN's kernels: matrix products, convolutions and recurrent layers."""

import math

from torchgauge.estimates.gpu_rates import (
    add_kernel,
    add_traffic,
    ampere_share,
    cache_rate,
    issue_rate,
    matrix_unit,
    round_up,
    tiled,
)
from torchgauge.estimates.terms import Terms
from torchgauge.operators.work import Convolution, Product, Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import item_bytes

# Products with so few rows have kernels of their own, which only stream the other operand.
_FEW_ROWS = 4


def matmul(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape, size = work.geometry, item_bytes(work.dtype)
    assert isinstance(shape, Product)
    unit, peak = matrix_unit(work.dtype, device, tf32)
    tiling = tiled(shape.batch, shape.m, shape.n, shape.k, device.units)
    wide = ".tf32" * (unit == "tensor" and size == 4)
    name = f"{unit}.matmul{wide}" + ".batched" * (shape.batch > 1)
    alignment = math.gcd(16, *(length * size for length in shape.leading))
    if unit == "tensor" and alignment < 16:
        # Only kernels written for Ampere and earlier take such rows, and they load them in small pieces.
        peak *= ampere_share(device)
        loads = "issue.matmul.unaligned" + (
            ".batched" if shape.batch > 1 else ".turned" * (not all(shape.along_k))
        )
        terms.compute[loads] = tiling.flops * size / 16 * (4 / alignment) ** 1.5 / issue_rate(device)
    elif unit == "tensor" and size == 4 and ampere_share(device) < 1 and not all(shape.along_k):
        # These tensor cores read TF32 only along k, so other operands are turned on the way.
        terms.compute["tensor.turned" + ".both" * (not any(shape.along_k))] = work.flops / peak
    terms.compute[name] = work.flops / peak
    if unit == "tensor" or min(shape.m, shape.n) > _FEW_ROWS:
        terms.compute[f"{unit}.idle"] = max(0.0, tiling.flops - work.flops) / peak
        terms.compute[f"{name}.tiles"] = 64 * tiling.outputs / peak
    weights = min(work.bytes, shape.k * shape.n * size) if shape.batch == 1 else 0
    add_traffic(terms, "matmul", device, work.bytes - weights, weights)
    vector = min(shape.m, shape.n) <= _FEW_ROWS
    terms.serial[f"fixed.matmul.{'vector' if vector else unit}"] = 1e-6
    if not vector:
        # With too few tiles to hide it, each step along k waits for its loads.
        few = 1 / (1 + shape.batch * shape.m * shape.n / (128 * 128 * device.units))
        terms.serial[f"fixed.depth.matmul.{unit}{wide}"] = few * min(shape.k, 4096) / 2048 * 1e-6
    # Hopper's kernels mostly share out several waves of tiles by a counter, which is cleared first.
    waves = shape.batch * shape.m * shape.n / (128 * 256 * device.units)
    clears = unit == "tensor" and alignment == 16 and ampere_share(device) < 1 and waves > 1
    splits = tiling.split and shape.k >= 2048 and waves < 0.2
    terms.launches = work.kernels + (shape.batch == 1) * (0.7 * clears + splits)


def declared(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    if work.style == "factorization":
        terms.compute["fp32.matmul"] = work.elements / matrix_unit(work.dtype, device, False)[1]
    else:
        unit, peak = matrix_unit(work.dtype, device, tf32)
        terms.compute[f"{unit}.matmul"] = work.flops / peak
    terms.memory["memory.stream"] = work.bytes / device.bytes_per_s


def recurrent(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    """The inputs' products are large; the state's are a small one per time step, each with its gates."""
    step, size = work.geometry, item_bytes(work.dtype)
    assert isinstance(step, Product)
    unit, peak = matrix_unit(work.dtype, device, tf32)
    wide = ".tf32" * (unit == "tensor" and size == 4)
    name = f"recurrent{wide}" + ".backward" * (work.style == "backward")
    stepped = tiled(1, step.m, step.n, step.k, device.units).flops * step.repeats
    terms.compute[f"{unit}.{name}"] = (stepped if step.m > _FEW_ROWS else step.flops) / peak
    terms.memory["cache.recurrent"] = step.repeats * step.n * step.k * size / cache_rate(device)
    terms.serial[f"{unit}.recurrent{wide}.inputs"] = max(0.0, work.flops - step.flops) / peak
    terms.serial[f"memory.{name}"] = work.elements * size / device.bytes_per_s
    terms.serial[f"fixed.{name}"] = step.repeats * 1e-6
    terms.launches, terms.elapsed = step.repeats * (2.8 if work.style == "backward" else 2.2), 0.7


def convolution(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, Convolution)
    if shape.depthwise:
        _depthwise(work, shape, device, terms)
    else:
        _implicit_gemm(work, shape, device, tf32, terms)
    if shape.bias and not (shape.depthwise and work.access != "channels_last"):
        # cuDNN is not given the bias: a kernel of its own adds it, or sums its gradient.
        name, passes = ("strided", 2) if shape.passes == ("forward",) else ("reduction.outer", 1)
        add_kernel(terms, name, work.elements, passes * work.elements * item_bytes(work.dtype), device)


def _depthwise(work: Work, shape: Convolution, device: Device, terms: Terms) -> None:
    # ATen has its own kernels for NCHW, and leaves only float16 with a stride of 1 to cuDNN.
    if work.access == "channels_last":
        kernel = "nhwc"
    else:
        kernel = "nchw" if work.dtype == "float16" and not shape.strided else "native"
    wide = ".wide" * (kernel == "nhwc" and item_bytes(work.dtype) > 2)
    for name in shape.passes:
        pixels = shape.in_pixels if name == "input" else shape.out_pixels
        outputs = pixels * shape.out_channels / issue_rate(device)
        # The gradient of a strided convolution meets a quarter of its taps.
        taps = shape.taps / (4 if name == "input" and shape.strided else 1)
        terms.compute[f"issue.depthwise.{kernel}.{name}{wide}"] = outputs * taps
        if wide and name == "weight":
            # cuDNN has no float32 kernel for this, and runs a product of one row per channel.
            product = tiled(shape.groups, 1, shape.taps, shape.out_pixels, device.units)
            terms.compute["fp32.idle.depthwise"] = product.flops / device.flops_per_s["fp32"]
        terms.compute[f"issue.outputs.{kernel}.{name}" + ".strided" * shape.strided] = outputs
        terms.serial[f"fixed.depthwise.{kernel}.{name}"] = 1e-6
    add_traffic(terms, f"depthwise.{kernel}", device, work.bytes)
    terms.launches = len(shape.passes) + (kernel != "native" and "weight" in shape.passes)


def _style(shape: Convolution) -> str:
    if shape.groups > 1:
        # cuDNN has fast kernels only for groups whose width is a power of two.
        return "grouped" if (shape.in_channels // shape.groups).bit_count() == 1 else "odd_groups"
    if shape.in_channels <= 4 and shape.taps > 1:
        return "stem"
    if shape.strided:
        return "strided"
    return {1: "point", 9: "3x3"}.get(shape.taps, "window")


def _implicit_gemm(work: Work, shape: Convolution, device: Device, tf32: bool, terms: Terms) -> None:
    unit, peak = matrix_unit(work.dtype, device, tf32)
    style, size = _style(shape), item_bytes(work.dtype)
    step = 16 // size if unit == "tensor" else 1
    inner, outer = (round_up(each / shape.groups, step) for each in (shape.in_channels, shape.out_channels))
    if style == "stem":
        inner = min(inner, 4)
    elif style == "odd_groups" and unit == "tensor":
        inner, outer = (1 << (each - 1).bit_length() for each in (inner, outer))
    products = {
        "forward": (shape.out_pixels, outer, inner * shape.taps),
        # Only ungrouped kernels skip the zeros that a stride leaves in the gradient.
        "input": (shape.in_pixels if shape.groups > 1 else shape.out_pixels, inner, outer * shape.taps),
        "weight": (outer, inner * shape.taps, shape.out_pixels),
    }
    wide = ".tf32" * (unit == "tensor" and size == 4)
    idle = tiles = 0.0
    for name in shape.passes:
        tiling = tiled(shape.groups, *products[name], device.units)
        useful = 2.0 * shape.groups * math.prod(products[name])
        if unit == "tensor" and style in ("stem", "grouped", "odd_groups"):
            # Too thin to feed the tensor cores: the time goes on gathering the operands.
            terms.compute[f"issue.conv.{style}.{name}"] = useful / 16 / issue_rate(device)
        terms.compute[f"{unit}.conv.{style}.{name}{wide}"] = useful / peak
        terms.serial[f"fixed.conv.{unit}.{style}.{name}"] = 1e-6
        idle, tiles = idle + max(0.0, tiling.flops - useful), tiles + 64 * tiling.outputs
    # Rows of channels that end inside a cache line waste part of each load, and of each tile.
    narrow = ".narrow" * (style != "stem" and math.gcd(shape.in_channels, shape.out_channels) % 64 > 0)
    terms.compute[f"{unit}.idle.conv.{style}{narrow}"] = idle / peak
    terms.compute[f"{unit}.conv.tiles"] = tiles / peak
    terms.serial[f"fixed.conv.depth.{unit}"] = min(inner * shape.taps, 2048) / 1024 * 1e-6
    weights = min(work.bytes, shape.weights * size * len(shape.passes))
    add_traffic(terms, f"conv.{style}{narrow}", device, work.bytes - weights, weights)
    # These are means: some kernels clear a buffer first, or leave the weights' gradient to a second one.
    terms.launches = (1.0 if style in ("point", "stem") else 1.7) * len(shape.passes) + (
        "weight" in shape.passes
    ) / 2
    if style == "odd_groups":
        # Often each group gets a kernel, and without tensor cores those run side by side.
        terms.launches += min(shape.groups, 32) * len(shape.passes) * (0.15 if unit == "tensor" else 1.0)
        terms.elapsed = 1.0 if unit == "tensor" else 0.5
    if unit == "tensor":
        _relayout(work, shape, style, device, terms)


def _relayout(work: Work, shape: Convolution, style: str, device: Device, terms: Terms) -> None:
    """Tensor cores want channels last and in multiples of 16 bytes, so cuDNN copies other operands."""
    size, passes = item_bytes(work.dtype), len(shape.passes)
    if work.access == "channels_last" and style == "odd_groups":
        # Each operand is copied with its groups padded to a power of two.
        for _ in range(2 * passes):
            add_kernel(
                terms, "transposed.regroup", work.bytes / size / 2 / passes, work.bytes / passes, device
            )
        return
    if work.access == "channels_last":
        if not (shape.in_channels * size % 16 or shape.out_channels * size % 16):
            return
        name, copies = "padding", 0.0 if style == "point" else 2.0
    elif style == "point":
        # A batch of plain products does without, if the planes are aligned.
        aligned = shape.in_pixels // max(shape.batch, 1) * size % 16 == 0
        name, copies = ("point", 0.1) if aligned else ("point.odd", 0.35)
    else:
        name, copies = ("stem", 0.7) if style == "stem" else ("window", 2.4)
    name += ".backward" * (shape.passes != ("forward",))
    terms.serial[f"memory.relayout.{name}"] = work.bytes / device.bytes_per_s
    terms.serial["fixed.relayout"] = copies * passes * 1e-6
    terms.launches += copies * passes
