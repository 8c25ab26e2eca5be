"""How Inductor changes products and convolutions: padding, layouts, biases and dtypes."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from torchgauge.estimates.compiled.loops import Maker, ViewedValue
from torchgauge.estimates.compiled.values import Value
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, TensorSpec, item_bytes

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_ALIGNED_BYTES = 16
_OPERATORS_PER_CONVOLUTION = 300
# What channels last does to the time of each kind of convolution, by Inductor's own figures.
_LAYOUT_FACTORS = {"grouped": 1.358, "small": 0.783, "narrowing": 0.725, "other": 0.823}


def product(
    maker: Maker, call: Call, operands: Sequence[ViewedValue], device: Device, cast: str | None
) -> Value:
    """`cast` is the dtype that autocast gives a float32 product."""
    assert call.outputs
    result = call.outputs[0]
    if cast and result.dtype == "float32":
        halves = [_cast(maker, each, cast) for each in operands]
        lower = _with(replace(call, tf32=False), halves, replace(result, dtype=cast))
        return maker.pointwise(
            "_to_copy", result, [ViewedValue.of(product(maker, lower, halves, device, None))]
        )
    *biases, left, right = operands
    (m, k), n = left.spec.shape[-2:], right.spec.shape[-1]
    unit = _ALIGNED_BYTES // item_bytes(result.dtype)
    wide_k, wide_n = (-(-size // unit) * unit for size in (k, n))
    if (wide_k, wide_n) == (k, n) or not _pays_to_pad(call, m, k, n, device):
        return maker.library(call, operands).results[0]
    padded = [
        *(_padded(maker, each, (wide_n,)) if each.spec.shape[-1:] == (n,) else each for each in biases),
        _padded(maker, left, (wide_k,)),
        _padded(maker, right, (wide_k, wide_n)),
    ]
    wide = TensorSpec((*result.shape[:-1], wide_n), result.dtype)
    value = maker.library(_with(call, padded, wide), padded).results[0]
    return maker.alias(result, ViewedValue(value, replace(result, strides=wide.steps)))


def _cast(maker: Maker, operand: ViewedValue, dtype: str) -> ViewedValue:
    value = maker.pointwise(
        "_to_copy", replace(operand.value.spec, dtype=dtype), [ViewedValue.of(operand.value)]
    )
    return ViewedValue(value, replace(operand.spec, dtype=dtype), operand.offset)


def _pays_to_pad(call: Call, m: int, k: int, n: int, device: Device) -> bool:
    """Inductor times both ways where arithmetic bounds a product. Only tensor cores gain from alignment."""
    dtype = call.inputs[-1].dtype
    if device.backend != "gpu" or not (
        dtype in ("float16", "bfloat16") or (dtype == "float32" and call.tf32)
    ):
        return False
    balance = (device.peak_flops_per_s(dtype, call.tf32) or math.inf) / device.bytes_per_s
    return m * n * k > balance / 2 * (m * k + n * k + m * n)


def _padded(maker: Maker, operand: ViewedValue, sides: tuple[int, ...]) -> ViewedValue:
    shape = (*operand.spec.shape[: -len(sides)], *sides)
    if shape == operand.spec.shape:
        return operand
    return ViewedValue.of(maker.gather("constant_pad_nd", TensorSpec(shape, operand.spec.dtype), [operand]))


def _with(call: Call, operands: Sequence[ViewedValue], *outputs: TensorSpec) -> Call:
    specs = (each.spec for each in operands)
    args = tuple(next(specs, None) if isinstance(each, TensorSpec) else each for each in call.args)
    return replace(call, args=args, outputs=outputs)


def prefers_channels_last(convolutions: Sequence[Call], operators: int, trains: bool, gpu: bool) -> bool:
    """Whether Inductor runs all of a graph's convolutions in channels last."""
    if not convolutions or not gpu:
        return bool(convolutions)
    if operators >= _OPERATORS_PER_CONVOLUTION * len(convolutions):
        return False
    found = [_layout_kind(each) for each in convolutions]
    if trains:
        return not any(_is_grouped(each) or _narrows(each) for each in convolutions) and set(found) != {
            "small"
        }
    flops = [each.args[1].numel * math.prod(each.args[0].shape[2:]) for each in convolutions]
    return sum(each * _LAYOUT_FACTORS[kind] for each, kind in zip(flops, found, strict=True)) <= sum(flops)


def _layout_kind(call: Call) -> str:
    if _is_grouped(call):
        return "grouped"
    return "small" if max(call.args[1].shape[:2]) <= 64 else "narrowing" if _narrows(call) else "other"


def _is_grouped(call: Call) -> bool:
    return call.args[8] > 1 and call.args[1].shape[1] > 1


def _narrows(call: Call) -> bool:
    out_channels, in_channels, height = call.args[1].shape[:3]
    return 2 * out_channels <= in_channels and height > 1


def convolution(
    maker: Maker, call: Call, operands: Sequence[ViewedValue], last: bool, gpu: bool
) -> list[Value]:
    """On a GPU the bias is added, and its gradient summed, by generated code."""
    outputs, backward = list(call.outputs or ()), call.name.endswith("backward")
    images = list(operands[: 2 + backward] if gpu else operands)
    last = last and len(images[0].spec.shape) == 4
    if last or (not backward and any(each.spec.channels_last for each in images)):
        images = [_in_channels_last(maker, each, last) for each in images]
    sums = gpu and backward and call.args[10][2]
    kept = [each for each in outputs if not (gpu and backward and len(each.shape) == 1)]
    bare = _with(call, images, *(_channels_last(each) if last else each for each in kept))
    if sums:
        bare = replace(bare, args=(*bare.args[:10], (*call.args[10][:2], False)))
    values = maker.library(bare, images).results[:]
    for value, spec in zip(values, kept, strict=True):
        value.spec = spec  # Code around it is generated for whichever layout the image has.
    dims = tuple(dim for dim in range(len(images[0].spec.shape)) if dim != 1)
    if len(kept) < len(outputs):
        values.append(maker.reduction("sum", outputs[-1], operands[0], dims))
    elif len(images) < len(operands):
        bias = operands[2]._replace(
            spec=TensorSpec((*operands[2].spec.shape, *[1] * len(dims[1:])), kept[0].dtype)
        )
        values = [maker.pointwise("add", kept[0], [ViewedValue.of(values[0]), bias])]
    return values


def _channels_last(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) != 4:
        return spec
    _, channels, height, width = spec.shape
    return replace(spec, strides=(channels * height * width, 1, width * channels, channels))


def _in_channels_last(maker: Maker, operand: ViewedValue, throughout: bool) -> ViewedValue:
    """In a graph that is in channels last `throughout`, only what comes from outside needs a copy."""
    spec, wanted = operand.spec, _channels_last(operand.spec)
    alike = all(size == 1 or a == b for size, a, b in zip(spec.shape, spec.steps, wanted.steps, strict=True))
    if not alike and (not throughout or operand.value.behind_aliases().kind == "input"):
        return ViewedValue(maker.pointwise("clone", wanted, [operand]), wanted)
    return operand._replace(spec=wanted)
