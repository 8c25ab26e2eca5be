"""Formulas that users register for operators that torchgauge does not know."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

from torchgauge.errors import InputError
from torchgauge.operators.formulas import by_bytes
from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call

Declaration = TypeVar("Declaration", bound=Callable[..., Any])

_DECLARED: dict[str, Callable[..., Any]] = {}


def formula(operator: object) -> Callable[[Declaration], Declaration]:
    """Register the cost of an operator, given as `"mylib::scan"` or as `torch.ops.mylib.scan`.

    The function receives the operator's arguments in the order of its schema, with each tensor replaced by
    an object that has `shape`, `dtype`, `numel` and `nbytes`. It returns the FLOPs, or `(flops, bytes)`.
    """
    text = str(operator)
    parts = text.removeprefix("torch.ops.").replace("::", ".").split(".")
    if not 2 <= len(parts) <= 3 or not all(part.isidentifier() for part in parts):
        raise InputError(f"a formula needs an operator's full name, such as 'mylib::scan', not {text!r}")

    def register(function: Declaration) -> Declaration:
        _DECLARED["::".join(parts[:2])] = function
        return function

    return register


def declared_cost(call: Call) -> tuple[float, float] | None:
    """The FLOPs and bytes by a formula registered in this process, if there is one."""
    if call.name not in _DECLARED:
        return None
    cost = _DECLARED[call.name](*call.args)
    pair = cost if isinstance(cost, tuple | list) else (cost, by_bytes(call).bytes)
    if len(pair) != 2 or not all(isinstance(part, Real) and 0 <= float(part) < math.inf for part in pair):
        raise InputError(f"the formula for {call.name} gave {cost!r}; it must give FLOPs, or (flops, bytes)")
    return float(pair[0]), float(pair[1])


def declared_work(call: Call, flops: float, nbytes: float) -> Work:
    return Work("declared", flops, nbytes, 0, by_bytes(call).dtype)
