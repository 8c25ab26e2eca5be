"""Operators that combine the elements of a row or a window: reductions, norms, softmax and pooling."""

import math

from torchgauge.operators.formulas.calls import image_access, short_name, spread, total_bytes, written
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes


def _largest(call: Call) -> TensorSpec:
    return max(call.inputs, key=lambda spec: spec.numel)


def _reduced_dims(call: Call, x: TensorSpec) -> list[int]:
    """The dimensions named by the call, or all of them."""
    dims = call.arg(2 if "norm" in call.name else 1)
    dims = (dims,) if type(dims) is int else dims
    named = isinstance(dims, tuple) and dims and x.shape
    return [dim % len(x.shape) for dim in dims] if named else list(range(len(x.shape)))


@prices(
    Class.REDUCTION,
    "sum mean nansum prod amax amin aminmax max min argmax argmin any all count_nonzero norm \
    linalg_vector_norm var std var_mean std_mean logsumexp equal allclose _is_all_true _is_any_true trace",
)
def reduction(call: Call) -> Work:
    x, name = call.args[0], short_name(call)
    dims = _reduced_dims(call, x)
    length = math.prod(x.shape[dim] for dim in dims)
    output = written(call, x.numel // max(length, 1) * item_bytes(x.dtype))
    style = ""
    if name.startswith(("var", "std", "logsumexp")):
        style = "moments"
    elif name.startswith("arg") or (name in ("max", "min") and type(call.arg(1)) is int):
        style = "argument"
    elif "norm" in name:
        style = "norm"
    inner = min((dim for dim, size in enumerate(x.shape) if size > 1), key=x.steps.__getitem__, default=0)
    along = inner in dims or not x.shape
    return Work(
        "reduction", float(x.numel), total_bytes(call.inputs), output, x.dtype, x.numel, style,
        "dense" if along else "strided", length if along else x.shape[inner],
    )  # fmt: skip


@prices(
    Class.REDUCTION,
    "cumsum cumprod cummax cummin logcumsumexp renorm segment_reduce _segment_reduce_backward",
)
def scan(call: Call) -> Work:
    x = call.args[0]
    return Work("reduction", float(x.numel), x.nbytes, written(call, x.nbytes), x.dtype, x.numel, "scan")


@prices(
    Class.REDUCTION,
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits \
    soft_margin_loss",
)
def loss(call: Call) -> Work:
    """Computes the loss of every element, then reduces those."""
    x = call.args[0]
    style = "pow" if "entropy" in call.name or "margin" in call.name else ""
    read = total_bytes(call.inputs) + x.nbytes
    return Work("pointwise", 3.0 * x.numel, read, x.nbytes, x.dtype, x.numel, style, kernels=2)


@prices(
    Class.REDUCTION,
    "multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward \
    multilabel_margin_loss_backward",
)
def margin_loss(call: Call) -> Work:
    """Compares each row's target with every class. Rows with several targets take a multiple of that."""
    x = call.args["backward" in call.name]
    return Work(
        "reduction", 3.0 * x.numel, total_bytes(call.inputs), written(call, x.nbytes), x.dtype, x.numel,
        row=x.shape[-1] if x.shape else 1, kernels=2,
    )  # fmt: skip


@prices(Class.REDUCTION, "_ctc_loss _ctc_loss_backward")
def alignment_loss(call: Call) -> Work:
    """Sums three exponentials for each frame and each position in the target, blanks included."""
    backward = "backward" in call.name
    scores, table = call.args[backward], call.args[6] if backward else (call.outputs or ())[1]
    elements = 4 * table.numel + scores.numel * backward
    return Work(
        "softmax", 3.0 * elements, total_bytes(call.inputs), written(call, 0), scores.dtype, elements, "",
        "strided", kernels=2 + 3 * backward, scratch_bytes=table.nbytes * backward,
    )  # fmt: skip


@prices(Class.REDUCTION, "_cdist_forward _cdist_backward _pdist_forward _pdist_backward")
def distances(call: Call) -> Work:
    """Visits every coordinate of every pair, with no matrix product."""
    backward = "backward" in call.name
    points, pairs = call.args[backward], call.args[0] if backward else (call.outputs or ())[0]
    steps = pairs.numel * points.shape[-1]
    return Work(
        "reduction", 3.0 * steps, total_bytes(call.inputs), written(call, 0), points.dtype, steps, "norm",
        row=points.shape[-1],
    )  # fmt: skip


@prices(
    Class.REDUCTION,
    "_softmax _log_softmax _safe_softmax _masked_softmax _softmax_backward_data _log_softmax_backward_data",
)
def softmax(call: Call) -> Work:
    x, backward = call.args[0], "backward" in call.name
    dim = call.arg(2 if backward or "masked" in call.name else 1, -1) % max(len(x.shape), 1)
    style = "backward" if backward else "safe" if "safe" in call.name else ""
    return Work(
        "softmax", 5.0 * x.numel, total_bytes(call.inputs), written(call, x.nbytes), x.dtype, x.numel, style,
        "dense" if math.prod(x.shape[dim + 1 :]) == 1 else "strided", x.shape[dim] if x.shape else 1,
        scratch_bytes=x.numel * (style == "safe"),  # which scores are masked
    )  # fmt: skip


def _norm(call: Call, style: str, row: int, statistics: int = 0) -> Work:
    x, backward = _largest(call), "backward" in call.name
    return Work(
        "norm",
        (8.0 if backward else 2.0 if style == "affine" else 5.0) * x.numel,
        total_bytes(call.inputs),
        written(call, x.nbytes),
        x.dtype,
        x.numel,
        f"{style}_backward" if backward else style,
        "dense" if style == "layer" else image_access(x),
        row,
        kernels=1 + (backward or style in ("batch", "group")),
        statistics=statistics,
    )


@prices(
    Class.REDUCTION,
    "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward",
)
def layer_norm(call: Call) -> Work:
    normalized = call.arg(2 if "backward" in call.name else 1, call.args[0].shape[-1:])
    return _norm(call, "layer", math.prod(normalized))


@prices(Class.REDUCTION, "native_group_norm native_group_norm_backward")
def group_norm(call: Call) -> Work:
    x, groups = call.args[0], call.arg(8 if "backward" in call.name else 6, 1)
    return _norm(call, "group", math.prod(x.shape[2:]), x.shape[0] * groups)


@prices(
    Class.REDUCTION,
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update \
    _native_batch_norm_legit_no_training _batch_norm_no_update native_batch_norm_backward \
    cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward",
)
def batch_norm(call: Call) -> Work:
    """With stored statistics, batch norm is one multiply-add per element."""
    training = next((arg for arg in call.args if isinstance(arg, bool)), "_no_" not in call.name)
    x, style = call.args[0], "batch" if training or "backward" in call.name else "affine"
    return _norm(call, style, math.prod(x.shape[2:]), x.shape[1])


@prices(Class.REDUCTION, "_weight_norm_interface _weight_norm_interface_backward")
def weight_norm(call: Call) -> Work:
    weight = _largest(call)
    return _norm(call, "layer", weight.numel // weight.shape[0])


def _window(call: Call, image: TensorSpec, pooled: int, taps: float) -> Work:
    backward, maximum = "backward" in call.name, "max" in call.name
    size = item_bytes(image.dtype)
    # A backward pass needs the input only for its shape.
    read = pooled * (size + 8 * maximum) if backward else image.nbytes
    output = written(call, image.nbytes if backward else pooled * (size + 8 * maximum))
    style = ("max" if maximum else "average") + ("_backward" if backward else "")
    return Work(
        "pool", pooled * taps, read, output, image.dtype, image.numel if backward else pooled, style,
        image_access(image), kernels=1 + backward,
    )  # fmt: skip


@prices(
    Class.REDUCTION,
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d max_pool2d_with_indices_backward \
    max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward",
)
def pool(call: Call) -> Work:
    backward, dims = "backward" in call.name, 3 if "3d" in call.name else 2
    image, kernel = call.args[backward], spread(call.args[backward + 1], dims)
    if backward or call.outputs:
        pooled = (call.args if backward else call.outputs or ())[0].numel
    else:
        stride, padding = spread(call.arg(2) or kernel, dims), spread(call.arg(3, 0), dims)
        sides = zip(image.shape[-dims:], kernel, stride, padding, strict=True)
        pooled = math.prod(image.shape[:-dims]) * math.prod((n + 2 * p - k) // s + 1 for n, k, s, p in sides)
    return _window(call, image, pooled, math.prod(kernel))


@prices(
    Class.REDUCTION,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d \
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward \
    adaptive_max_pool3d_backward fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_backward \
    fractional_max_pool3d_backward",
)
def adaptive_pool(call: Call) -> Work:
    backward = "backward" in call.name
    image = call.args[backward]
    sides = call.args[2 if "fractional" in call.name else 1]
    pooled = call.args[0].numel if backward else math.prod(image.shape[: -len(sides)]) * math.prod(sides)
    return _window(call, image, pooled, max(image.numel / pooled, 1.0))


_UPSAMPLERS = "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d \
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d \
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa \
    grid_sampler_2d grid_sampler_3d"


@prices(Class.INDEXING, " ".join(f"{name} {name}_backward" for name in _UPSAMPLERS.split()))
def resample(call: Call) -> Work:
    x, backward = call.args[0], "backward" in call.name
    if backward:
        points = x.numel
    elif call.outputs:
        points = call.outputs[0].numel
    else:
        sides = call.args[1].shape[1:-1] if "grid" in call.name else call.args[1]
        points = math.prod(x.shape[:2]) * math.prod(sides)
    made = points
    if backward and not call.outputs:
        made = call.args[1].numel if "grid" in call.name else math.prod(call.args[2])
    taps = 1 if "nearest" in call.name else (4 if "cubic" in call.name else 2) ** (len(x.shape) - 2)
    return Work(
        "resample",
        2.0 * points * taps,
        total_bytes(call.inputs),
        written(call, made * item_bytes(x.dtype)),
        x.dtype,
        points * taps,
        "backward" if backward else "",
        image_access(x),
        kernels=1 + backward,
    )


def _sorted_length(call: Call) -> int:
    x, name = call.args[0], short_name(call)
    dims = [
        arg
        for arg in call.args[2 if name in ("topk", "kthvalue", "multinomial") else 1 :]
        if type(arg) is int
    ]
    if dims and x.shape:
        return x.shape[dims[0]]
    return x.numel if "median" in name or "unique" in name or not x.shape else x.shape[-1]


@prices(
    Class.REDUCTION,
    "sort topk kthvalue median nanmedian mode multinomial _unique _unique2 unique_dim unique_consecutive",
)
def sort(call: Call) -> Work:
    """`elements` counts comparisons."""
    x, name, row = call.args[0], short_name(call), max(_sorted_length(call), 1)
    kept = (
        call.arg(1, 1) if name in ("topk", "multinomial") else 1 if "median" in name or "kth" in name else row
    )
    depth = 1 + math.log2(max(kept, 1)) * kept / row
    output = written(call, x.numel * kept / row * (item_bytes(x.dtype) + 8))
    return Work(
        "sort", 0.0, total_bytes(call.inputs), output, x.dtype, x.numel * depth, row=row, kernels=3,
        scratch_bytes=8 * row * (name == "sort"),  # the positions that each row's indices start from
    )  # fmt: skip


@prices(Class.INDEXING, "searchsorted bucketize")
def bisect(call: Call) -> Work:
    edges, sought = call.args[:2] if "search" in call.name else call.args[1::-1]
    count, row = sought.numel if isinstance(sought, TensorSpec) else 1, edges.shape[-1]
    steps = count * (1 + math.log2(max(row, 1)))
    return Work("sort", 0.0, total_bytes(call.inputs), written(call, 8 * count), edges.dtype, steps, row=row)


@prices(Class.REDUCTION, "_fft_r2c _fft_c2r _fft_c2c")
def fourier(call: Call) -> Work:
    x, dims = call.args[:2]
    length = math.prod(x.shape[dim] for dim in dims)
    steps = x.numel * math.log2(max(length, 2))
    flops = (2.5 if "r2c" in call.name else 5.0) * steps
    # Only the last dimension goes back to real numbers. The others are transformed first, into a copy.
    copies = 2 if "c2r" in call.name and len(dims) > 1 else 0
    return Work(
        "resample", flops, x.nbytes, written(call, x.nbytes), x.dtype, steps, "fourier", kernels=len(dims),
        scratch_bytes=copies * x.nbytes,
    )  # fmt: skip
