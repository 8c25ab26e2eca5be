"""Fused attention: over a dense batch, over packed sequences, and over the blocks that a mask keeps."""

import math
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchgauge.operators.attention import PREFERRED_CUDNN
from torchgauge.operators.formulas.calls import short_name, total_bytes
from torchgauge.operators.table import Class, prices
from torchgauge.operators.work import AttentionShape, Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes


class _At(NamedTuple):
    """Where a kernel's schema has each argument. `offsets` and `longest` are followed by those of the keys.

    `rows` is the dimension of a dense batch's queries; the other one of -2 and -3 is that of its heads.
    """

    query: int
    mask: int | None = None
    dropout: int | None = None
    causal: int | None = None
    offsets: int | None = None
    longest: int = 0
    window: int | None = None
    rows: int = -2


PLACES = {
    "scaled_dot_product_attention": _At(0, 3, 4, 5),
    "_scaled_dot_product_flash_attention": _At(0, None, 3, 4),
    "_scaled_dot_product_flash_attention_backward": _At(1, None, 10, 11),
    "_scaled_dot_product_flash_attention_for_cpu": _At(0, 5, 3, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _At(1, 8, 6, 7),
    "_scaled_dot_product_efficient_attention": _At(0, 3, 5, 6),
    "_scaled_dot_product_efficient_attention_backward": _At(1, 4, 9, 11),
    "_scaled_dot_product_cudnn_attention": _At(0, 3, 5, 6),
    "_scaled_dot_product_cudnn_attention_backward": _At(1, 8, 13, 14),
    "_flash_attention_forward": _At(0, None, 7, 8, 3, 5, 11, -3),
    "_flash_attention_backward": _At(1, None, 10, 11, 6, 8, 15, -3),
    "_efficient_attention_forward": _At(0, 3, 8, 9, 4, 6, None, -3),
    "_efficient_attention_backward": _At(1, 4, 11, 14, 6, 8, None, -3),
    "_cudnn_attention_forward": _At(0, 3, 9, 10, 4, 6),
    "_cudnn_attention_backward": _At(1, 8, 13, 14, 9, 11),
    "_varlen_attn": _At(0, None, None, 7, 3, 5, 9),
    "_varlen_attn_out": _At(1, None, None, 8, 4, 6, 10),
    "_varlen_attn_backward": _At(1, None, None, 10, 6, 8, 13),
    "_flex_attention": _At(0),
    "_flex_attention_backward": _At(1),
}


def _arg(call: Call, at: int | None) -> Any:
    return None if at is None else call.arg(at)


def _given(tensor: Any) -> bool:
    return isinstance(tensor, TensorSpec) and bool(tensor.shape) and bool(tensor.numel)


def _backends(call: Call, masked: bool, dtype: str) -> tuple[str, ...]:
    """What the capture allowed. Failing that, what torch allows a call that this kernel took."""
    if "flex" in call.name:
        return ("flex",)
    if call.backends:
        return call.backends
    if "scaled_dot_product" not in call.name:
        return (
            "cudnn" if "cudnn" in call.name else "efficient" if "efficient" in call.name else "flash",
            "efficient",
        )
    if item_bytes(dtype) != 2:
        return ("efficient",)
    return PREFERRED_CUDNN, *(() if masked or "efficient" in call.name else ("flash",)), "efficient"


def _packed_sizes(call: Call, at: _At, query: TensorSpec, key: TensorSpec) -> tuple[int, float, float]:
    """The number of sequences, and the queries and keys that would give equal ones as much work."""
    count = _arg(call, at.offsets).numel - 1
    queries, most_queries, most_keys = query.shape[-3] / count, *call.args[at.longest : at.longest + 2]
    if call.density is None:
        return count, queries, min(most_keys, math.prod(key.shape[:-2]) / count)
    return count, queries, call.density * most_queries * most_keys / queries


def _window(call: Call, at: _At) -> float:
    """How many keys a query sees through a sliding window."""
    if (first := _arg(call, at.window)) is None or at.window is None:
        return math.inf
    left, right = first if isinstance(first, tuple) else (first, call.arg(at.window + 1, -1))
    return math.inf if min(left, right) < 0 else left + right + 1


@prices(Class.ATTENTION, " ".join(PLACES))
def attention(call: Call) -> Work:
    """FLOPs as torch's own counter has them: no mask saves any, and backward recomputes the scores."""
    at, backward = PLACES[short_name(call)], call.name.endswith("backward")
    query, key, value = call.args[at.query : at.query + 3]
    heads = -5 - at.rows
    queries: float
    keys: float
    if _given(_arg(call, at.offsets)):
        (count, queries, keys), heads = _packed_sizes(call, at, query, key), -2
    else:
        count, queries, keys = math.prod(query.shape[:-3]), query.shape[at.rows], key.shape[at.rows]
    query_heads, key_heads = ((1, *each.shape)[heads] for each in (query, key))
    seen = keys * call.args[-1] if "flex" in call.name else min(keys, _window(call, at))
    masked = _given(_arg(call, at.mask))
    shape = AttentionShape(
        heads=count * query_heads,
        queries=math.ceil(queries),
        keys=math.ceil(seen),
        width=query.shape[-1],
        value_width=value.shape[-1],
        causal=bool(_arg(call, at.causal)) and seen == keys,
        masked=masked,
        dropout=bool(_arg(call, at.dropout)),
        grouped=query_heads != key_heads,
        backward=backward,
        backends=_backends(call, masked, query.dtype),
        density=seen / keys if keys else 1.0,
    )
    widths = 3 * shape.width + 2 * shape.value_width if backward else shape.width + shape.value_width
    result = replace(query, shape=(*query.shape[:-1], shape.value_width), strides=None)
    return Work(
        "attention", float(round(2 * shape.heads * queries * keys * widths)), total_bytes(call.inputs),
        total_bytes((query, key, value)) if backward else result.nbytes, query.dtype, shape.scores,
        style="efficient" if "efficient" in call.name or call.name.endswith("product_attention") else "flash",
        kernels=3 if backward else 1, geometry=shape,
    )  # fmt: skip
