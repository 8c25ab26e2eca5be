"""Operators that treat every element alike: arithmetic, casts, fills, random numbers and optimizers."""

import itertools
import math
from collections.abc import Callable

from msgspec.structs import replace

from torchgauge.operators.formulas.calls import broadcast, in_place, short_name, total_bytes, written
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import Access, Work
from torchgauge.records.oplog import Call, Constant, TensorSpec, item_bytes, specs_in

_COMPARISONS = "eq ne lt le gt ge isnan isinf isfinite isneginf isposinf signbit logical_and logical_or \
    logical_not logical_xor"
# style -> nominal FLOPs per element, operators. A style groups operators that a CPU runs at about one speed.
_STYLES = {
    "": (
        1,
        "add sub rsub mul div true_divide neg abs sign sgn relu clamp clamp_min clamp_max clip \
        maximum minimum floor ceil round trunc frac reciprocal square addcmul addcdiv lerp \
        threshold threshold_backward \
        hardtanh hardtanh_backward relu6 leaky_relu leaky_relu_backward _prelu_kernel _prelu_kernel_backward \
        hardswish hardswish_backward hardsigmoid hardsigmoid_backward sigmoid_backward tanh_backward \
        bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__ __iand__ __ior__ __lshift__ \
        __rshift__ nan_to_num complex native_dropout_backward conj_physical _conj_physical hardshrink \
        hardshrink_backward softshrink softshrink_backward rrelu_with_noise rrelu_with_noise_backward \
        _masked_scale linalg_cross addr",
    ),
    "compare": (1, _COMPARISONS),
    "select": (1, "where masked_fill tril triu"),
    "sqrt": (1, "sqrt rsqrt"),
    "exp": (1, "exp exp2 expm1 log log2 log10 log1p"),
    "sigmoid": (4, "sigmoid silu silu_backward elu elu_backward celu softplus_backward log_sigmoid_backward"),
    "tanh": (1, "tanh sinh cosh"),
    "erf": (1, "erf erfc"),
    "trig": (1, "sin cos tan asin acos atan"),
    "gelu": (8, "gelu"),
    "gelu_backward": (12, "gelu_backward"),
    "pow": (
        1,
        "pow remainder fmod floor_divide atan2 softplus mish mish_backward erfinv lgamma digamma xlogy logit \
        logaddexp log_sigmoid_forward polar",
    ),
}
_STYLE_OF = {name.strip("_"): style for style, (_, names) in _STYLES.items() for name in names.split()}
# A `foreach` kernel takes so many tensors, by the number of its lists, and so many chunks of them.
_TENSORS_PER_LAUNCH, _CHUNKS_PER_LAUNCH, _CHUNK = (110, 64, 48, 36, 30), 320, 65536


def access_pattern(result: TensorSpec, operands: list[TensorSpec]) -> tuple[Access, int]:
    """How a loop over `result` in memory order meets the operands, and the length of its inner run."""
    rank = len(result.shape)
    dims = sorted((dim for dim in range(rank) if result.shape[dim] > 1), key=result.steps.__getitem__)
    if not dims:
        return "dense", 1
    walks = []
    for spec in (result, *operands):
        if spec.shape and len(spec.shape) <= rank:
            steps = (step if size > 1 else 0 for size, step in zip(spec.shape, spec.steps, strict=True))
            walks.append((0,) * (rank - len(spec.shape)) + tuple(steps))
    run = result.shape[dims[0]]
    for inner, outer in itertools.pairwise(dims):
        if any(walk[outer] != walk[inner] * result.shape[inner] for walk in walks):
            break
        run *= result.shape[outer]
    if any(walk[dims[0]] > 1 for walk in walks):
        return "transposed", run
    whole = run == result.numel and all(walk[dims[0]] == 1 for walk in walks)
    return ("dense" if whole else "strided"), run


def _result(call: Call) -> TensorSpec:
    if call.outputs:
        return call.outputs[0]
    if in_place(call):
        return call.args[0]
    widest = max(
        call.inputs, key=lambda spec: (bool(spec.shape), "float" in spec.dtype, item_bytes(spec.dtype))
    )
    shape = broadcast(call.inputs)
    dtype = "bool" if _STYLE_OF.get(short_name(call)) == "compare" else widest.dtype
    return TensorSpec(shape, dtype)


@prices(Class.POINTWISE, " ".join(names for _, names in _STYLES.values()))
@prices(
    Class.REDUCTION,
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward \
    soft_margin_loss_backward",
)
def pointwise(call: Call) -> Work:
    name, result = short_name(call).strip("_"), _result(call)
    style = _STYLE_OF.get(name, "pow" if "entropy" in name else "")
    if name == "pow" and call.arg(1) in (2, 3, -1, -2, 0.5, -0.5, 1):
        style = ""  # torch turns these into multiplications and roots.
    elif name.startswith("gelu") and "tanh" in call.args:
        style = "gelu_tanh"
    operands = call.inputs[:-1] if call.overload.endswith("out") else call.inputs
    access, row = access_pattern(result, operands)
    if len({spec.dtype for spec in operands if spec.shape and spec.dtype != "bool"}) > 1:
        style = style or "mixed"
    flops = float(result.numel * _STYLES.get(style, _STYLES[""])[0])
    output = written(call, result.nbytes) or result.nbytes
    read = total_bytes(operands)
    return Work(
        "pointwise",
        flops,
        read,
        output,
        result.dtype,
        result.numel,
        style,
        access,
        row,
        in_place=in_place(call),
    )


def generated(call: Call) -> Work:
    """A kernel that a compiler has fused: it reads its arguments, and writes its outputs, once."""
    largest = max((*call.inputs, *(call.outputs or ())), key=lambda spec: spec.numel)
    # A reduction over broadcast operands, as of pairwise distances, loops over more than any tensor holds.
    count = max(largest.numel, math.prod(each for each in call.args if type(each) is int))
    return Work(
        "reduction" if call.name.endswith("reduction") else "pointwise", float(count),
        total_bytes(call.inputs), written(call, 0), largest.dtype, count, "generated",
    )  # fmt: skip


@prices(Class.POINTWISE, "glu glu_backward")
def gated(call: Call) -> Work:
    halves = call.inputs[-1]
    output = written(call, halves.nbytes // (1 if "backward" in call.name else 2))
    count = halves.numel // 2
    return Work("pointwise", 5.0 * count, total_bytes(call.inputs), output, halves.dtype, count, "sigmoid")


@prices(
    Class.POINTWISE,
    "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell \
    _thnn_fused_gru_cell_backward",
)
def recurrent_gates(call: Call) -> Work:
    gates = max(call.inputs, key=lambda spec: spec.numel)
    read, output = total_bytes(call.inputs), written(call, gates.nbytes)
    kernels = 1 + ("backward" in call.name)  # The second sums the biases' gradients.
    return Work(
        "pointwise", 5.0 * gates.numel, read, output, gates.dtype, gates.numel, "sigmoid", kernels=kernels
    )


def _copy(source: TensorSpec, target: TensorSpec) -> Work:
    access, row = access_pattern(target, [source])
    style = "cast" if source.dtype != target.dtype else ""
    return Work("copy", 0.0, source.nbytes, target.nbytes, target.dtype, target.numel, style, access, row)


@prices(Class.COPY, "copy")
def copy_into(call: Call) -> Work:
    return _copy(call.args[1], call.args[0])


@prices(Class.COPY, "clone _to_copy lift_fresh_copy")
def copy_out(call: Call) -> Work:
    source, dtype = call.args[0], call.arg(1)
    if call.outputs:
        return _copy(source, call.outputs[0])
    casts = short_name(call) == "_to_copy" and isinstance(dtype, Constant)
    return _copy(source, TensorSpec(source.shape, dtype.name if casts else source.dtype))


def _made(call: Call) -> TensorSpec:
    """The tensor that a factory returns, or that a fill overwrites."""
    if call.outputs:
        return call.outputs[0]
    if call.inputs and not short_name(call).startswith("new_"):
        return call.inputs[0]
    return TensorSpec(next(arg for arg in call.args if isinstance(arg, tuple)), "float32")


@prices(
    Class.POINTWISE,
    "fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full arange linspace \
    eye logspace tril_indices triu_indices",
)
@prices(Class.VIEW, "scalar_tensor")
def fill(call: Call) -> Work:
    made = _made(call)
    return Work("copy", 0.0, 0, made.nbytes, made.dtype, made.numel, "fill")


@prices(
    Class.POINTWISE,
    "bernoulli uniform rand rand_like random randint randint_like normal randn randn_like exponential \
    randperm cauchy geometric log_normal poisson binomial _standard_gamma _sample_dirichlet",
)
def random(call: Call) -> Work:
    made, name = _made(call), short_name(call)
    style = (
        "bernoulli"
        if name == "bernoulli"
        else "normal"
        if name.startswith(("normal", "randn"))
        else "uniform"
    )
    return Work("random", 0.0, 0, made.nbytes, made.dtype, made.numel, style)


@prices(Class.POINTWISE, "native_dropout _fused_dropout")
def dropout(call: Call) -> Work:
    x = call.args[0]
    return Work("random", float(x.numel), x.nbytes, x.nbytes + x.numel, x.dtype, x.numel, "bernoulli")


def _launches(tensors: list[TensorSpec], lists: int) -> int:
    """A launch goes out whenever its table of tensors, or of chunks, is full."""
    most = _TENSORS_PER_LAUNCH[min(lists, len(_TENSORS_PER_LAUNCH)) - 1]
    launches = held = chunks = 0
    for spec in tensors:
        full, chunks = divmod(chunks + math.ceil(spec.numel / _CHUNK), _CHUNKS_PER_LAUNCH)
        launches, held = launches + full, bool(chunks) if full else held + 1
        if held == most:
            launches, held, chunks = launches + 1, 0, 0
    return launches + bool(chunks)


def foreach(call: Call, single: Callable[[Call], Work | None]) -> Work | None:
    """The sum of the plain operator over the lists' items."""
    name = call.name.replace("_foreach_", "")
    lists = [isinstance(arg, tuple) for arg in call.args]
    count = len(next(arg for arg in call.args if isinstance(arg, tuple)))
    parts = []
    for item in range(count):
        args = tuple(arg[item] if many else arg for arg, many in zip(call.args, lists, strict=True))
        if (part := single(Call(name, args))) is None:
            return None
        parts.append(part)
    elements = sum(part.elements for part in parts)
    depth = sum(bool(specs_in(arg)) for arg in call.args if isinstance(arg, tuple)) + (not in_place(call))
    return replace(
        parts[0],
        flops=sum(part.flops for part in parts),
        read_bytes=sum(part.read_bytes for part in parts),
        written_bytes=sum(part.written_bytes for part in parts),
        elements=elements,
        access="dense",
        row=0,
        kernels=_launches(call.inputs[:count], depth),
        tensors=count,
    )


@prices(Class.OPTIMIZER, "_fused_adam _fused_adamw _fused_sgd _fused_adagrad")
@prices(Class.POINTWISE, "_amp_foreach_non_finite_check_and_unscale")
def fused_update(call: Call) -> Work:
    """Reads every list, and writes all but the gradients."""
    updated = specs_in(call.args[0])
    read, elements = total_bytes(call.inputs), sum(spec.numel for spec in updated)
    optimizer = "_fused" in call.name
    lists = sum(bool(arg) for arg in call.args[:5] if isinstance(arg, tuple))
    return Work(
        "pointwise", (10.0 if "adam" in call.name else 2.0) * elements, read,
        read - total_bytes(specs_in(call.args[1])) if optimizer else read, updated[0].dtype, elements,
        "sqrt" if optimizer else "", kernels=_launches(updated, lists), tensors=len(updated),
    )  # fmt: skip


@prices(Class.POINTWISE, "_amp_update_scale")
def update_scale(call: Call) -> Work:
    return Work("pointwise", 1.0, 12, 8, elements=1)
