"""The buffers that a GPU's kernels hold while they run.

ATen's follow its source. cuDNN publishes no rules, so its follow the kernels that it ran on an H100.
"""

import math

from torchgauge.estimates import gpu
from torchgauge.operators.work import AttentionShape, Convolution, Product, Work
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, item_bytes

_SUMS = ("aten::sum", "aten::mean", "aten::nansum")
# Where each has the indices and the number of rows in its table.
_TABLE_GRADIENTS = {
    "aten::embedding_dense_backward": (1, 2),
    "aten::_embedding_bag_backward": (1, 6),
    "aten::_embedding_bag_dense_backward": (1, 5),
}
_MOST_UNSORTED_INDICES = 3072


def gpu_scratch(call: Call, work: Work, device: Device) -> list[int]:
    shape = work.geometry
    if isinstance(shape, AttentionShape):
        return _attention(call, work, shape, device)
    if isinstance(shape, Convolution):
        return [_convolution(work, shape)]
    if work.kind == "recurrent" and isinstance(shape, Product):
        return [_recurrent(call, work, shape)]
    if call.name in _SUMS:
        return [_column_sums(call, device)]
    if call.name in _TABLE_GRADIENTS:
        return _table_gradient(call)
    return []


def _attention(call: Call, work: Work, shape: AttentionShape, device: Device) -> list[int]:
    if gpu.attention_kernel(work, device) == "math":
        return [gpu.unfused_attention_bytes(shape)] * 2
    if not shape.backward:
        return []
    # The queries' gradient is summed in float32, and shared heads' are made for each query head first.
    size, rows = item_bytes(work.dtype), shape.heads * shape.queries
    shared = shape.heads * shape.keys * (shape.width + shape.value_width) * size * shape.grouped
    return [4 * rows * (shape.width * (size < 4) + 1) + shared]


def _convolution(work: Work, shape: Convolution) -> int:
    """cuDNN's kernels want channels last and in eights, so it asks for room to rearrange other operands."""
    if shape.depthwise:
        return 0
    size = item_bytes(work.dtype)
    inputs, outputs = shape.in_pixels * shape.in_channels, shape.out_pixels * shape.out_channels
    if shape.groups > 1:
        rearranged = True
    elif work.access == "channels_last":
        return (
            size
            * shape.in_pixels
            * (shape.in_channels + -shape.in_channels % 4)
            * bool(shape.in_channels % 8)
        )
    elif shape.passes != ("forward",) and (size > 2 or shape.in_channels <= 4):
        rearranged = True
    else:
        # A kernel that sees each pixel once is a plain product in either layout.
        rearranged = shape.in_channels > 4 and shape.taps * shape.out_pixels != shape.in_pixels
    return size * (inputs + outputs + shape.weights) * rearranged


def _recurrent(call: Call, work: Work, step: Product) -> int:
    """The weights again and one matrix more, and for every token one layer's gates and each one's output."""
    sequence, size = call.args[0], item_bytes(work.dtype)
    tokens = sequence.numel // sequence.shape[-1]
    cells = work.elements / (tokens * step.n)
    weights = work.flops / (2 * tokens * (1 + (work.style == "backward")))
    return round(size * (weights + step.n * step.k + tokens * (step.n + cells * step.k)))


def _column_sums(call: Call, device: Device) -> int:
    """A long sum across rows, such as a bias's gradient, is split among blocks that each stage a result."""
    source, outputs = call.args[0], call.outputs[0].numel if call.outputs else 0
    summed = {dim % len(source.shape) for dim in call.args[1]} if outputs > 1 and call.args[1] else set()
    sides = [dim for dim, size in enumerate(source.shape) if size > 1]
    if not summed or min(sides, key=source.steps.__getitem__) in summed:
        return 0
    vector = math.gcd(outputs, 4)
    threads = 512 // vector
    width = min(2 ** ((outputs // vector).bit_length() - 1), 32)
    each = source.numel // outputs // (threads // width)
    blocks, wanted = math.ceil(outputs / vector / width), device.units * 2048 // threads
    if each < 256 or blocks > wanted:
        return 0
    splits = max(min(math.ceil(wanted / blocks), math.ceil(each / 16)), math.ceil(each / 256))
    return max(item_bytes(source.dtype), 4) * outputs * splits * width * vector * (splits > 1)


def _table_gradient(call: Call) -> list[int]:
    """The indices are sorted, and the gradients of each ten that are equal are summed apart."""
    indices, rows = (call.args[at] for at in _TABLE_GRADIENTS[call.name])
    if indices.numel <= _MOST_UNSORTED_INDICES and "bag" not in call.name:
        return []
    parts = indices.numel // 10 + min(indices.numel, rows)
    return [*[indices.nbytes] * 4, parts * call.args[0].shape[-1] * max(item_bytes(call.args[0].dtype), 4)]
