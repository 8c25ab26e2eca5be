"""Running code with other rounding errors, to see how much its outputs depend on them."""

from typing import Any

import torch

from torchgauge._torch import nests
from torchgauge._torch.modes import OperatorMode
from torchgauge._torch.settings import uses_tf32

# The integer type of the same width, and how many units in the last place a value may move. Sums in
# single and double precision collect several roundings; half precision accumulates in single.
_NUDGES = {
    torch.float64: (torch.int64, 8),
    torch.float32: (torch.int32, 8),
    torch.float16: (torch.int16, 1),
    torch.bfloat16: (torch.int16, 1),
}
_TF32_UNITS = 2**12


class OtherRounding(OperatorMode):
    """Moves the inputs of each operator by about a rounding error (Monte Carlo arithmetic).

    Unlike a float64 rerun, this needs no change to the workload, follows autocast, and works on devices
    that have no float64. The nudge is a function of the value, so equal values stay equal, and whole
    numbers stay whole.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._salt = 2 * seed + 1

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view or "_scalar" in name or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        nudged = []
        for value, formal in zip(args, func._schema.arguments, strict=False):
            # Batch norm updates its running statistics without its schema saying so.
            written = formal.alias_info is not None or formal.name.startswith("running_")
            nudged.append(value if written else nests.map_tensors(lambda x: self._nudge(x, name), value))
        return func(*nudged, **kwargs)

    def _nudge(self, x: torch.Tensor, operator: str) -> torch.Tensor:
        plain = (
            type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
        )
        if not plain or x.is_meta:
            return x
        if x.dtype in (torch.complex64, torch.complex128):
            return torch.view_as_complex(self._nudge(torch.view_as_real(x.resolve_conj()), operator))
        if x.dtype not in _NUDGES:
            return x
        integer, units = _NUDGES[x.dtype]
        units = _TF32_UNITS if uses_tf32(operator, x) else units
        bits = x.resolve_neg().view(integer)
        mixed = (bits.long() ^ (self._salt * 0x2545F491)) * 0x5851F42D4C957F2D
        moves = (((mixed ^ (mixed >> 29)) * 0x14057B7EF767814F >> 40) % (2 * units + 1) - units).to(integer)
        moved = (bits + moves).view(x.dtype)
        return torch.empty_like(x).copy_(
            torch.where((x == x.round()) | ~moved.isfinite() | x.isnan(), x, moved)
        )
