"""What lets `torch.compile` follow a `Ragged`. Nothing here imports the compiler, which takes seconds.

Dynamo takes a tensor subclass that has `__torch_dispatch__` and no flattening for an ordinary object: it
follows its methods, and the tensors among its attributes become inputs of the graph.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch

from torchgauge._torch.ragged import hollow_tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def only_inlined(function: _Function) -> _Function:
    """Dynamo may follow this from a caller. After a graph break it runs as it is, with all that it calls."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def never_traced(function: _Function) -> _Function:
    """`torch.compiler.disable`, at no cost per call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return only_inlined(function)


def constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`: this runs for real while Dynamo traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def opaque_property(getter: Callable[[Any], Any]) -> Any:
    """A property that Dynamo reads anew for each call, as it does a stored attribute, and does not look into.

    It treats a property so if the getter is written in C. A dictionary's is, and hands on what it lacks.
    """

    class Reader(dict[Any, Any]):
        __missing__ = staticmethod(only_inlined(getter))

    return property(Reader().__getitem__)


def with_varying_length(tensor: torch.Tensor) -> torch.Tensor:
    """`torch._dynamo.maybe_mark_dynamic(tensor, 0)`, which saves the compilation for the second length."""
    vars(tensor).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
    return tensor


class _Hollow:
    # No function, which Dynamo would follow.
    __new__: Any = functools.partial(only_inlined(hollow_tensor))


@constant
def _allow_hollow_tensors() -> bool:
    from torch._dynamo.variables import UserDefinedClassVariable

    UserDefinedClassVariable.supported_c_new_functions().add(_Hollow.__new__)
    return True


def traced_hollow_tensor(cls: type) -> Any:
    """`hollow_tensor` in traced code. Dynamo makes the object after the graph has run, if it is needed."""
    _allow_hollow_tensors()
    return _Hollow.__new__(cls)


def tracing_custom_function() -> bool:
    """For a `constant` function: whether Dynamo is inside the `apply` of a `torch.autograd.Function`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "call_apply" and frame.f_globals["__name__"].startswith("torch._dynamo"):
            return True
    return False


def traced_calls() -> Iterator[tuple[CodeType, Any]]:
    """For a `constant` function: the code and `self` of the calls that Dynamo is in, the innermost first."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    call: Any = InstructionTranslator.current_tx().output.current_tx
    while call is not None:
        yield call.f_code, getattr(call.symbolic_locals.get("self"), "value", None)
        call = getattr(call, "parent", None)


def run_eagerly(reason: str) -> NoReturn:
    """For a `constant` function: leave what is being compiled as it is, and compile what that calls."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)


@contextlib.contextmanager
def autograd_in_kernel() -> Iterator[None]:
    """Turn autograd on again inside the kernel of a custom operator."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
