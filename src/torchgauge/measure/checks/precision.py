"""Finding the precision that a step computes in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchgauge._torch import compiler
from torchgauge._torch.modes import OperatorMode
from torchgauge._torch.settings import numeric_settings, uses_tf32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def hidden_precisions(kind: str) -> Iterator[set[str]]:
    """Collects what the code inside computes in on this kind of device, whatever its tensors' dtypes."""
    found: set[str] = set()
    with compiler.eagerly(), _Autocasts(kind, found), _Tf32(found) if kind == "cuda" else nullcontext():
        yield found
    if kind == "cpu" and (lowered := numeric_settings()["cpu_matmul_precision"]) in ("bf16", "tf32"):
        found.add("bfloat16" if lowered == "bf16" else "tf32")


class _Autocasts(TorchFunctionMode):
    def __init__(self, kind: str, found: set[str]) -> None:
        super().__init__()
        self._kind, self._found = kind, found
        self._note()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._note()
        return func(*args, **(kwargs or {}))

    def _note(self) -> None:
        if torch.is_autocast_enabled(self._kind):
            self._found.add(dtype_name(torch.get_autocast_dtype(self._kind)))


class _Tf32(OperatorMode):
    def __init__(self, found: set[str]) -> None:
        super().__init__()
        self._found = found

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(uses_tf32(func.overloadpacket.__name__, x) for x in args if isinstance(x, torch.Tensor)):
            self._found.add("tf32")
        return func(*args, **kwargs)
