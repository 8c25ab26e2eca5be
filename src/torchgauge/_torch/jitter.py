"""Running code with other rounding errors, to see how much its outputs depend on them."""

import random
from typing import Any

import torch

from torchgauge._torch import nests
from torchgauge._torch.modes import OperatorMode
from torchgauge._torch.settings import uses_tf32

# The most that a value moves, as a share of itself. Sums in single and double precision collect several
# roundings; half precision accumulates in single.
_OWN_ERRORS = {torch.float64: 2**-49.5, torch.float32: 2**-20.5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
# The same in imitation of a coarser precision. "kinks" is enough to tip the ReLUs and maxima that any two
# float32 runs may see differently.
_IMITATED_ERRORS = {
    "float32": 2**-20.5,
    "kinks": 2**-16,
    "tf32": 2**-11,
    "float16": 2**-11,
    "bfloat16": 2**-8,
}


class OtherRounding(OperatorMode):
    """Moves the inputs of each operator by a rounding error: their own, or that of `precision` if larger.

    This is Monte Carlo arithmetic. Unlike a float64 rerun, it needs no change to the workload and follows
    autocast. The nudge is a function of the value, so equal values stay equal, and whole
    numbers stay whole.
    """

    def __init__(self, seed: int, precision: str) -> None:
        super().__init__()
        self._salt, self._least = (
            random.Random(seed).getrandbits(31) | 1,
            _IMITATED_ERRORS.get(precision, 0.0),
        )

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
        if x.dtype not in _OWN_ERRORS:
            return x
        error = max(_OWN_ERRORS[x.dtype], self._least, _IMITATED_ERRORS["tf32"] * uses_tf32(operator, x))
        wide = x.resolve_neg() if x.dtype == torch.float64 else x.resolve_neg().float()
        # The product of the bits and an odd number wraps around, and lands anywhere in the integers' range.
        bits = wide.view(torch.int64 if x.dtype == torch.float64 else torch.int32)
        mixed = bits * (self._salt * (2**32 + 1) if x.dtype == torch.float64 else self._salt)
        shares = mixed.to(wide.dtype).mul_(wide.frac().ne_(0)).mul_(error / torch.iinfo(bits.dtype).max)
        return torch.mul(wide, shares.add_(1), out=torch.empty_like(x))
