"""The time of a GPU's kernels, as terms.

Each amount is the seconds that the work would take at the device's nominal rate, so a coefficient is a
slowdown. A term's name starts with the resource that it uses: `tensor` (matrix units), `fp32`, `memory`,
`cache`, `issue` (instructions other than a product's arithmetic) or `fixed` (microseconds). `gap` is the
microseconds for which a busy GPU idles between two kernels.
"""

import math
from collections.abc import Callable

from torchgauge.estimates import gpu_products
from torchgauge.estimates.gpu_rates import (
    add_kernel,
    add_traffic,
    ampere_share,
    issue_rate,
    matrix_unit,
    round_up,
)
from torchgauge.estimates.gpu_streams import streaming
from torchgauge.estimates.terms import Terms
from torchgauge.operators.attention import kernel_on
from torchgauge.operators.work import AttentionShape, Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import item_bytes


def gpu_terms(work: Work, device: Device, tf32: bool) -> Terms:
    terms = Terms(launches=work.kernels)
    _MODELS.get(work.kind, streaming)(work, device, tf32, terms)
    if work.staged_bytes:
        elements = work.staged_bytes / item_bytes(work.dtype)
        add_kernel(terms, "transposed.staged", elements, 2 * work.staged_bytes, device)
    terms.serial["fixed.kernel"] = terms.serial["gap"] = terms.launches * 1e-6
    return terms


def attention_kernel(work: Work, device: Device) -> str:
    """The kernel that `scaled_dot_product_attention` picks on the device."""
    return kernel_on(work, device.architecture)


def unfused_attention_bytes(shape: AttentionShape) -> int:
    """One float32 matrix of scores, as the math kernel holds it."""
    return 4 * shape.scores


def _attention(work: Work, device: Device, tf32: bool, terms: Terms) -> None:
    shape = work.geometry
    assert isinstance(shape, AttentionShape)
    kernel = attention_kernel(work, device).replace("flex", "flash")
    if kernel == "math":
        terms.compute["fp32.matmul.batched"] = work.flops / device.flops_per_s["fp32"]
        terms.serial["memory.stream"] = (work.bytes + 8 * unfused_attention_bytes(shape)) / device.bytes_per_s
        return
    unit, peak = matrix_unit(work.dtype, device, True)
    wide = item_bytes(work.dtype) > 2
    if unit == "tensor":
        # The float32 kernel keeps its precision with three TF32 products for each one.
        peak *= (1.0 if kernel == "cudnn" else ampere_share(device)) / (3 if wide else 1)
    rows = 128 if kernel != "efficient" and shape.queries > 64 else 64
    if kernel != "efficient" and shape.queries <= 16:
        rows = 16
    blocks = max(1, shape.heads * math.ceil(shape.queries / rows))
    keys = round_up(shape.keys, 64)
    if shape.causal and work.flops:
        keys = min(keys, round_up(shape.keys * work.executed_flops / work.flops + rows / 2, 32))
    # With few blocks of queries, as in decoding, the keys are split among the idle units.
    split = max(1, min(device.units // blocks, keys // 256))
    scores = round_up(blocks * split, device.units) * rows * keys / split
    widths = round_up(shape.width, 32) + round_up(shape.value_width, 32)
    name = kernel + ".fp32" * wide + ".backward" * shape.backward
    passes = 2.5 if shape.backward else 1.0
    terms.compute[f"{unit}.attention.{name}"] = passes * 2 * scores * widths / peak
    terms.compute[f"{unit}.attention.tiles.{name}"] = passes * 128 * blocks * rows * widths / peak
    for step, taken in (("scores", True), ("mask", shape.masked), ("dropout", shape.dropout)):
        if taken:
            terms.compute[f"issue.attention.{step}.{name}"] = passes * scores / issue_rate(device)
    add_traffic(terms, "attention" + ".backward" * shape.backward, device, work.bytes)
    terms.serial[f"fixed.attention.{name}"] = 1e-6
    if kernel == "cudnn":
        # It clears a buffer, draws a seed for dropout, and sums the gradients of keys that heads share.
        terms.launches = 4 + 2 * shape.grouped if shape.backward else 2 + shape.dropout


_MODELS: dict[str, Callable[[Work, Device, bool, Terms], None]] = {
    "matmul": gpu_products.matmul,
    "convolution": gpu_products.convolution,
    "attention": _attention,
    "recurrent": gpu_products.recurrent,
    "declared": gpu_products.declared,
}
