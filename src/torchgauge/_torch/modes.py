"""Seeing each operator that a step runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torchgauge._torch import compiler


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which takes seconds, unless the step has."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})

    def __enter__(self) -> Any:
        self._run = compiler.never_compiled(self.run)
        return super().__enter__()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def suspended() -> AbstractContextManager[Any]:
    """Operators run inside are seen by no dispatch mode, and by no tensor subclass."""
    return torch._C._DisableTorchDispatch()  # type: ignore[attr-defined, return-value]


@contextmanager
def only_subclasses() -> Iterator[None]:
    """Inside `suspended`, tensor subclasses see their operators again."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with _disable_current_modes(), excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
        yield
