"""The one table of operators. Importing `operators.formulas` adds those that have a formula."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call

Formula = Callable[[Call], Work]


class Class(IntEnum):
    """The kind of work that an event does."""

    OTHER = 0
    MATMUL = 1
    CONVOLUTION = 2
    ATTENTION = 3
    POINTWISE = 4
    REDUCTION = 5
    """Also normalisation, softmax, pooling, sorting and losses."""
    COPY = 6
    COMMUNICATION = 7
    OPTIMIZER = 8
    INDEXING = 9
    VIEW = 10
    """Views and allocations: operators that touch no data."""
    AUTOGRAD = 11
    """The engine and its nodes, apart from the operators that they call."""
    INPUT = 12
    COMPILATION = 13
    RUNTIME = 14
    PYTHON = 15
    """Time inside an annotation and outside every operator."""

    @property
    def label(self) -> str:
        """The name used in records."""
        return self.name.lower()


class Known(NamedTuple):
    op_class: Class
    formula: Formula | None = None


# These only call other operators, or are priced by a tag of their schema, or are not priced.
_WITHOUT_FORMULA = {
    Class.MATMUL: """bilinear _trilinear einsum tensordot outer ger inner mkldnn_linear _linear_pointwise
        _mkl_linear""",
    Class.POINTWISE: """acosh angle asinh atanh copysign deg2rad divide dropout float_power fmax fmin frexp
        gcd heaviside hypot i0 igamma igammac lcm ldexp log_sigmoid logaddexp2 multiply mvlgamma nextafter
        polygamma prelu rad2deg rrelu selu sinc subtract __ilshift__ __irshift__ __ixor__""",
    Class.REDUCTION: "argsort nanmean linalg__powsum",
    Class.COPY: """concat contiguous _copy_from item is_nonzero pad pin_memory tile to _to_cpu type_as
        flatten_dense_tensors to_padded_tensor pad_sequence _nested_from_padded
        _nested_tensor_from_tensor_list _jagged_to_padded_dense _padded_dense_to_jagged""",
    Class.INDEXING: "one_hot",
    Class.VIEW: """broadcast_tensors broadcast_to flatten movedim mT numpy_T reshape reshape_as result_type
        size stride unflatten _reinterpret_tensor""",
}
OPERATORS = {name: Known(found) for found, names in _WITHOUT_FORMULA.items() for name in names.split()}
"""By the name after `aten::`. An in-place operator goes by the name without its underscore."""


def prices(op_class: Class, names: str) -> Callable[[Formula], Formula]:
    """Enter operators in the table, with the decorated function as their formula."""

    def register(formula: Formula) -> Formula:
        OPERATORS.update(dict.fromkeys(names.split(), Known(op_class, formula)))
        return formula

    return register
