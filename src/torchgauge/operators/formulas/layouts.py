"""The copies that kernels make of operands whose layout they cannot read. No operator shows them."""

from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes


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


def staged_bytes(call: Call, work: Work) -> int:
    known = [spec for spec in call.inputs[:3] if spec.strides is not None and len(spec.shape) > 1]
    if work.kind == "matmul":
        copied = [spec for spec in known[-2:] if not _suits_blas(spec)]
    elif work.kind == "softmax" or (work.kind == "norm" and work.style.startswith("layer")):
        copied = [spec for spec in known if not _dense(spec)]
    elif work.kind in ("convolution", "pool", "norm"):
        copied = [
            spec for spec in known if len(spec.shape) > 3 and not _dense(spec, work.access == "channels_last")
        ]
    else:
        return 0
    return sum(spec.numel * item_bytes(spec.dtype) for spec in copied)
