"""Finding the precision that a step computes in, and imitating it in a step that has a finer one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchgauge._torch import jitter

# The relative size of a rounding error. Sums in single precision collect several; the others sum in single.
_ERRORS = {"float32": 2**-21, "tf32": 2**-12, "float16": 2**-12, "bfloat16": 2**-9}


def autocast_dtype(kind: str) -> str | None:
    """What autocast computes in on this kind of device just now."""
    enabled = torch.is_autocast_enabled(kind)
    return str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if enabled else None


class Autocasts(TorchFunctionMode):
    """Collects the dtypes of the autocast regions in which anything runs."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind
        self.dtypes: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if dtype := autocast_dtype(self._kind):
            self.dtypes.add(dtype)
        return func(*args, **(kwargs or {}))


class CoarserRounding(jitter.OtherRounding):
    """Moves the inputs of each operator by a rounding error of `precision`, where theirs is finer."""

    def __init__(self, seed: int, precision: str) -> None:
        super().__init__(seed)
        self._error = _ERRORS[precision]

    def _nudge(self, x: torch.Tensor, operator: str) -> torch.Tensor:
        moved = super()._nudge(x, operator)
        if moved is x or not x.is_floating_point() or torch.finfo(x.dtype).eps >= self._error:
            return moved
        return moved.mul_(1 + self._error * ((moved > x).to(x.dtype) - (moved < x).to(x.dtype)))
