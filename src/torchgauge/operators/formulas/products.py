"""Matrix products, convolutions and recurrent layers."""

import math
from typing import Any

from torchgauge.operators.formulas.calls import image_access, short_name, spread, total_bytes, written
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import Convolution, Product, Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes, specs_in


def _leading(matrix: TensorSpec) -> int:
    """The distance between a matrix's rows, or between its columns if it is stored transposed."""
    return max(matrix.steps[-2:]) if len(matrix.shape) > 1 else matrix.numel


def _product(call: Call, left: TensorSpec, right: TensorSpec, batch: int, m: int, n: int, k: int) -> Work:
    if not batch * m * n * k:
        return Work("copy", 0.0, 0, written(call, 0), left.dtype, batch * m * n, "fill")
    transposed = short_name(call) == "linear"
    along_k = left.steps[-1] == 1, transposed or len(right.shape) < 2 or right.steps[-2] == 1
    shape = Product(batch, m, n, k, leading=(_leading(left), _leading(right), n), along_k=along_k)
    output = written(call, batch * m * n * item_bytes(left.dtype))
    return Work(
        "matmul", shape.flops, total_bytes(call.inputs), output, left.dtype, batch * m * n, geometry=shape
    )


def _multiply(call: Call, left: TensorSpec, right: TensorSpec) -> Work:
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    if len(right.shape) <= 2:
        return _product(call, left, right, 1, m * math.prod(left.shape[:-2]), n, k)
    pairs = zip(
        (1,) * len(right.shape) + left.shape[:-2], (1,) * len(left.shape) + right.shape[:-2], strict=True
    )
    return _product(call, left, right, math.prod(map(max, pairs)), m, n, k)


@prices(Class.MATMUL, "mm bmm mv dot vdot matmul _int_mm _scaled_mm _scaled_mm_v2")
def matmul(call: Call) -> Work:
    return _multiply(call, call.args[0], call.args[1])


@prices(Class.MATMUL, "addmm baddbmm addbmm addmv _addmm_activation")
def matmul_and_add(call: Call) -> Work:
    return _multiply(call, call.args[1], call.args[2])


@prices(Class.MATMUL, "linear")
def linear(call: Call) -> Work:
    rows, weight = call.args[:2]
    k = weight.shape[-1]
    return _product(call, rows, weight, 1, rows.numel // k, weight.numel // k, k)


@prices(Class.MATMUL, "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
def packed_linear(call: Call) -> Work:
    rows, scales = call.args[0], call.inputs[-1]
    return _product(call, rows, rows, 1, rows.shape[0], scales.shape[len(scales.shape) > 1], rows.shape[1])


@prices(Class.MATMUL, "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped_matmul(call: Call) -> Work:
    """The groups share out a dimension of a two-dimensional operand; they are taken to be equal."""
    left, right = call.args[:2]
    (m, k), n = left.shape[-2:], right.shape[-1]
    if len(left.shape) == len(right.shape) == 3:
        return _product(call, left, right, left.shape[0], m, n, k)
    if len(right.shape) == 3:
        return _product(call, left, right, right.shape[0], math.ceil(m / right.shape[0]), n, k)
    if len(left.shape) == 3:
        return _product(call, left, right, left.shape[0], m, math.ceil(n / left.shape[0]), k)
    groups = next(spec for spec in call.inputs[2:] if spec.dtype == "int32").numel
    return _product(call, left, right, groups, m, n, math.ceil(k / groups))


@prices(Class.MATMUL, "_euclidean_dist")
def distances(call: Call) -> Work:
    left, right = call.args[:2]
    return _product(call, left, right, math.prod(left.shape[:-2]), left.shape[-2], *right.shape[-2:])


def _convolution(
    image: TensorSpec,
    weight: TensorSpec,
    result: tuple[int, ...],
    stride: tuple[int, ...],
    transposed: bool,
    bias: bool,
    passes: tuple[str, ...],
) -> Work:
    wide, narrow = (result, image.shape) if transposed else (image.shape, result)
    if transposed:
        passes = tuple({"forward": "input", "input": "forward"}.get(name, name) for name in passes)
    shape = Convolution(
        batch=wide[0],
        in_channels=wide[1],
        out_channels=narrow[1],
        groups=wide[1] // weight.shape[1],
        taps=math.prod(weight.shape[2:]),
        in_pixels=wide[0] * math.prod(wide[2:]),
        out_pixels=narrow[0] * math.prod(narrow[2:]),
        width=narrow[-1],
        strided=math.prod(stride) > 1,
        bias=bias,
        passes=passes,  # type: ignore[arg-type]
    )
    # Every pass reads two of the three tensors and writes the third.
    size = item_bytes(image.dtype)
    results = {"forward": math.prod(narrow), "input": math.prod(wide), "weight": weight.numel}
    output = size * sum(results[name] for name in passes)
    return Work(
        "convolution",
        shape.pass_flops * len(passes),
        size * sum(results.values()) * len(passes) - output,
        output,
        image.dtype,
        math.prod(result),
        access=image_access(image, weight),
        kernels=len(passes) + bias,
        geometry=shape,
    )


# name -> where its schema has the bias, stride, padding, dilation and the flag for transposition
_CONVOLUTION_ARGS = {
    "convolution": (2, 3, 4, 5, 6),
    "_convolution": (2, 3, 4, 5, 6),
    "convolution_overrideable": (2, 3, 4, 5, 6),
    "conv1d": (2, 3, 4, 5, None),
    "conv2d": (2, 3, 4, 5, None),
    "conv3d": (2, 3, 4, 5, None),
    "mkldnn_convolution": (2, 4, 3, 5, None),
    "miopen_convolution": (2, 4, 3, 5, None),
    "cudnn_convolution": (None, 3, 2, 4, None),
    "_conv_depthwise2d": (3, 4, 5, 6, None),
}


@prices(Class.CONVOLUTION, " ".join(_CONVOLUTION_ARGS))
def convolution(call: Call) -> Work:
    image, weight = call.args[:2]
    given: list[Any] = [None if at is None else call.args[at] for at in _CONVOLUTION_ARGS[short_name(call)]]
    bias, stride, padding, dilation, transposed = given
    dims = len(weight.shape) - 2
    stride = spread(stride, dims)
    if call.outputs:
        result = call.outputs[0].shape
    else:
        spans = [
            gap * (taps - 1) + 1 - 2 * pad
            for taps, gap, pad in zip(
                weight.shape[2:], spread(dilation, dims), spread(padding, dims), strict=True
            )
        ]
        sides = zip(image.shape[2:], spans, stride, strict=True)
        if transposed:
            grown = zip(sides, spread(call.args[7], dims), strict=True)
            sizes = [(side - 1) * step + span + extra for (side, span, step), extra in grown]
            result = (image.shape[0], weight.shape[1] * call.args[8], *sizes)
        else:
            result = (
                image.shape[0],
                weight.shape[0],
                *((side - span) // step + 1 for side, span, step in sides),
            )
    has_bias = isinstance(bias, TensorSpec) and bool(bias.shape)
    return _convolution(image, weight, result, stride, bool(transposed), has_bias, ("forward",))


@prices(Class.CONVOLUTION, "convolution_backward")
def convolution_backward(call: Call) -> Work:
    grad, image, weight = call.args[:3]
    wanted = call.arg(10, (True, True, False))
    passes = tuple(name for name, want in zip(("input", "weight"), wanted, strict=False) if want)
    stride = spread(call.arg(4, 1), len(weight.shape) - 2)
    return _convolution(image, weight, grad.shape, stride, bool(call.arg(7)), bool(wanted[2]), passes)


def _recurrent(call: Call, weights: list[TensorSpec], state: TensorSpec, cells: int) -> Work:
    """Each weight matrix multiplies every time step's rows once, and backward twice more."""
    sequence = call.args[0]
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    tokens, batch = sequence.numel // sequence.shape[-1], state.shape[-2]
    backward = call.name.endswith("backward")
    frozen = call.name == "aten::_cudnn_rnn_backward" and not call.arg(21, (True,) * 4)[3]
    passes = 2 if backward and not frozen else 1
    gates, steps = matrices[0].shape[0], math.ceil(tokens / batch) * cells
    flops = 2.0 * tokens * sum(matrix.numel for matrix in matrices) * passes
    return Work(
        "recurrent",
        flops,
        total_bytes(call.inputs),
        written(call, tokens * state.shape[-1] * item_bytes(sequence.dtype)),
        sequence.dtype,
        tokens * gates * cells,
        style="backward" if backward else "",
        kernels=2 * steps,
        geometry=Product(1, batch, gates, state.shape[-1], repeats=steps),
    )


@prices(Class.MATMUL, "mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def recurrent_layer(call: Call) -> Work:
    return _recurrent(call, list(call.args[1:3]), call.args[5], 1)


@prices(Class.MATMUL, "_cudnn_rnn _cudnn_rnn_backward miopen_rnn")
def recurrent_stack(call: Call) -> Work:
    state = call.args[3 if short_name(call) == "miopen_rnn" else 4]
    return _recurrent(call, specs_in(call.args[1]), state, state.shape[0])
