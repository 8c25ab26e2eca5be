"""The copies that kernels make of operands whose layout they cannot read. No operator shows them."""

from torchgauge.operators.formulas.calls import short_name
from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes

_READ_DENSE = ("embedding_dense_backward", "_embedding_bag_backward", "roll", "nll_loss_forward")


def _dense(spec: TensorSpec, channels_last: bool = False) -> bool:
    dims = list(range(len(spec.shape)))
    expected = 1
    for dim in reversed([0, *dims[2:], 1] if channels_last else dims):
        if spec.shape[dim] > 1 and spec.steps[dim] != expected:
            return False
        expected *= spec.shape[dim]
    return True


def _suits_blas(matrix: TensorSpec) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.steps[-2:]
    return min(rows, columns) == 1 or (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _time_major(sequence: TensorSpec) -> TensorSpec:
    shape, steps = sequence.shape, sequence.steps
    return TensorSpec((shape[1], shape[0], *shape[2:]), sequence.dtype, (steps[1], steps[0], *steps[2:]))


def staged(call: Call, work: Work) -> list[TensorSpec]:
    """The operands that are copied."""
    known = [spec for spec in call.inputs[:3] if spec.strides is not None and len(spec.shape) > 1]
    name = short_name(call)
    if work.kind == "matmul":
        return [spec for spec in known[-2:] if not _suits_blas(spec)]
    if work.kind == "softmax" or (work.kind == "norm" and work.style.startswith("layer")):
        return [spec for spec in known if not _dense(spec)]
    if name.startswith("_cudnn_rnn"):
        backward = name.endswith("backward")
        sequences = [call.args[at] for at in ((0, 7) if backward else (0,)) if call.args[at]]
        batch_first = call.args[14 if backward else 10]
        return [spec for spec in sequences if not _dense(_time_major(spec) if batch_first else spec)]
    if name in _READ_DENSE or (name == "native_group_norm_backward" and not call.args[1].channels_last):
        return [spec for spec in known[:1] if not _dense(spec)]
    if work.kind in ("convolution", "pool", "norm") or name.startswith("upsample"):
        return [
            spec for spec in known if len(spec.shape) > 3 and not _dense(spec, work.access == "channels_last")
        ]
    return []


def staged_bytes(call: Call, work: Work) -> int:
    return sum(spec.numel * item_bytes(spec.dtype) for spec in staged(call, work))
