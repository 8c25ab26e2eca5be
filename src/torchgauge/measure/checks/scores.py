"""Finding the scores behind a step's integer outputs, so that a near tie can be told from an error."""

from collections import deque
from typing import Any, NamedTuple

import torch

from torchgauge._torch.modes import OperatorMode
from torchgauge.measure.checks import snapshots
from torchgauge.measure.checks.witnessed import Output, Scores

# For each operator that gives indices: the place of `dim` among its arguments, and its default.
_PICKS = {
    "argmax": (1, None), "argmin": (1, None), "max": (1, None), "min": (1, None), "median": (1, None),
    "sort": (1, -1), "topk": (2, -1), "kthvalue": (2, -1),
}  # fmt: skip
_COMPARES = {"gt", "ge", "lt", "le"}
_ROUNDS = {"round": 0.5, "floor": 0.0, "ceil": 0.0, "trunc": 0.0}
_MOST_KEPT = 16


class _Decision(NamedTuple):
    result: torch.Tensor
    values: torch.Tensor
    dim: int | None = None
    margins: torch.Tensor | None = None


class Decisions(OperatorMode):
    """Keeps the last few operators that turned scores into indices, flags or whole numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: deque[_Decision] = deque(maxlen=_MOST_KEPT)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        x = args[0] if args else None
        if type(x) is not torch.Tensor or not x.is_floating_point() or x.is_nested or not x.dim():
            return result
        if (
            name in _PICKS
            and not (picked := result[1] if isinstance(result, tuple) else result).is_floating_point()
        ):
            place, default = _PICKS[name]
            dim = args[place] if args[place:] else kwargs.get("dim", default)
            values = x.flatten().clone() if dim is None else x.clone()
            self._kept.append(_Decision(picked.clone(), values, (dim or 0) % values.dim()))
        elif name in _COMPARES:
            self._kept.append(_Decision(result.clone(), x.expand_as(result).clone(), None, x - args[1]))
        elif name in _ROUNDS and not kwargs:
            shifted = x - _ROUNDS[name]
            self._kept.append(_Decision(result.clone(), x.clone(), None, shifted - shifted.round()))
        return result

    def behind(self, outputs: list[Output], folder: str) -> dict[str, Scores]:
        """By name, the scores of each output that holds what one of those operators gave."""
        found = {}
        for output in outputs:
            dtype = getattr(torch, output.dtype, None)
            if not isinstance(dtype, torch.dtype) or dtype.is_floating_point or dtype.is_complex:
                continue
            for each in self._kept:
                if snapshots.store(each.result.to(dtype), folder)[0][0].digest == output.digest:
                    values, *margins = snapshots.store((each.values, each.margins), folder)[0]
                    found[output.name] = Scores(values, each.dim, *margins)
        return found
