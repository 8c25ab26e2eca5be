"""Hooks into the dispatcher and the autograd engine, for the length of a capture."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.utils._device
import torch.utils.checkpoint

_AUTOCAST = torch._C.DispatchKey.AutocastCUDA
_AUTOCAST_KEYS = torch._C.DispatchKeySet(_AUTOCAST) | torch._C.DispatchKeySet(
    torch._C.DispatchKey.AutocastCPU
)
# The torch functions that only build a device.
DEVICE_PARSERS = ("device", "_parse_to")


@contextlib.contextmanager
def kernels(key: str, functions: Mapping[torch._ops.OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Put Python functions in the place of ATen's kernels under one dispatch key."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for operator, function in functions.items():
                library.impl(operator, function, key)
        yield


def cuda_autocasts(operator: torch._ops.OpOverload) -> bool:
    """Whether this torch has the operator on any of CUDA autocast's lists."""
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "AutocastCUDA"
    )


@contextlib.contextmanager
def cuda_autocast_for_all_tensors() -> Iterator[None]:
    """Send CPU tensors through CUDA's autocast kernels too, while CUDA autocast is on."""
    with torch._C._IncludeDispatchKeyGuard(_AUTOCAST):
        yield


def below_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return torch._C._AutoDispatchBelowAutograd()


@contextlib.contextmanager
def around_backward(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Run every backward pass, whichever function starts it, inside a fresh `context()`."""
    run = torch.autograd._engine_run_backward

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", wrapped):
        yield


@contextlib.contextmanager
def on_gradients(note: Callable[[Any], None]) -> Iterator[None]:
    """Tell `note` what each backward pass returns, which is something only for `autograd.grad`."""
    run = torch.autograd._engine_run_backward

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        note(gradients := run(*args, **kwargs))
        return gradients

    with mock.patch.object(torch.autograd, "_engine_run_backward", wrapped):
        yield


@contextlib.contextmanager
def around_saving_hooks(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Run each hook that packs a saved tensor, as offloading does, inside a fresh `context()`."""
    push = torch._C._autograd._push_saved_tensors_default_hooks

    def wrapped(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> None:
        @functools.wraps(pack)
        def packing(tensor: torch.Tensor) -> Any:
            with context():
                return pack(tensor)

        push(packing, unpack)

    with mock.patch.object(torch._C._autograd, "_push_saved_tensors_default_hooks", wrapped):
        yield


def next_node_number() -> int:
    """The sequence number that the next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_node() -> tuple[int, torch.Tensor | None] | None:
    """The number of the autograd node that is running, and the leaf it accumulates into if it does that."""
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return None
    return node._sequence_nr(), node.variable if type(node).__name__ == "AccumulateGrad" else None


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `with torch.device(...)` or `set_default_device` would give a factory function."""
    device = torch.utils._device.CURRENT_DEVICE
    return device if device is not None and function in torch.utils._device._device_constructors() else None


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextlib.contextmanager
def no_script_fusion() -> Iterator[None]:
    """TorchScript's fused kernels bypass the dispatcher, so a capture would not see their work."""
    with torch.jit.optimized_execution(False):
        yield


@contextlib.contextmanager
def devices_as_python_sees_them() -> Iterator[None]:
    """Keep torch's helpers from mixing a tensor's real device with the one that a function mode reports."""
    group: Any = torch._C._group_tensors_by_device_and_dtype

    def regroup(*args: Any) -> Any:
        return {(lists[0][0].device, dtype): (lists, at) for (_, dtype), (lists, at) in group(*args).items()}

    wrap = torch.Tensor._make_wrapper_subclass

    def off_cuda(value: Any) -> Any:
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "cuda" else value

    def wrap_on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        return wrap(*map(off_cuda, args), **{name: off_cuda(value) for name, value in kwargs.items()})

    checks = {"default": lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}}
    with (
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", regroup),
        mock.patch.object(torch.Tensor, "_make_wrapper_subclass", staticmethod(wrap_on_cpu)),
        mock.patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, checks),
    ):
        yield
