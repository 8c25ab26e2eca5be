"""FLOPs and bytes per operator, as functions of shapes.

A formula needs only what a profiler trace holds (name, input shapes, dtypes, scalars). It uses strides and
output shapes where the call has them.
"""

from msgspec.structs import replace

from torchgauge.operators.formulas import attention, elementwise, linalg, movement, products, rows
from torchgauge.operators.formulas.calls import written
from torchgauge.operators.formulas.layouts import staged_bytes
from torchgauge.operators.table import OPERATORS
from torchgauge.operators.work import NO_WORK, Work
from torchgauge.records.oplog import Call

__all__ = [
    "OPERATORS", "attention", "by_bytes", "elementwise", "linalg", "movement", "products", "rows", "work_of",
]  # fmt: skip


def work_of(call: Call) -> Work | None:
    """The call's work. None if no formula knows the operator, or the call lacks what its formula needs."""
    if call.tag == "view":
        return NO_WORK
    try:
        work = _apply(call)
        return work and replace(work, staged_bytes=staged_bytes(call, work))
    except (AttributeError, IndexError, StopIteration, TypeError, ValueError, ZeroDivisionError):
        # A trace can lack any shape or scalar, and another torch may order the arguments differently.
        return None


def by_bytes(call: Call) -> Work:
    """The least that an operator with no formula can do: read its inputs and write its outputs."""
    read = sum(spec.nbytes for spec in call.inputs)
    dtype = next((spec.dtype for spec in (*call.inputs, *(call.outputs or ()))), "float32")
    return Work("unknown", 0.0, read, written(call, 0), dtype)


def _apply(call: Call) -> Work | None:
    namespace, _, name = call.name.rpartition("::")
    if namespace in ("profiler", "prim", "nccl", "stream") or call.name == "inductor::region":
        return NO_WORK
    if call.name in ("inductor::pointwise", "inductor::reduction"):
        return elementwise.generated(call)
    if namespace in ("aten", "torch_attn", "torchgauge"):
        known = OPERATORS.get(name) or OPERATORS.get(name.removesuffix("_"))
        if known and known.formula:
            return known.formula(call)
        if name.startswith("_foreach_"):
            return elementwise.foreach(call, _apply)
    if call.tag == "pointwise":
        return elementwise.pointwise(call)
    return rows.reduction(call) if call.tag == "reduction" else None
