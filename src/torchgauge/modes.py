"""Ways to run a module or function. A mode is any function from a callable to a callable."""

import functools
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from torchgauge._torch import compiler, nests, settings

Function = Callable[..., Any]


def eager(function: Function) -> Function:
    """Run the code as it is."""
    return function


def compile(function: Function | None = None, /, *, autograd: bool | None = None, **options: Any) -> Function:
    """`torch.compile`. Given only options, it returns a mode: `tg.compile(mode="max-autotune")`.

    Args:
        autograd: Compile through `torch.autograd.grad`, where torch would break the graph. The results
            come back detached. By default this is on for a function that calls it.
        options: Passed to `torch.compile`.
    """
    if function is None:
        inspect.signature(torch.compile).bind(None, **options)
        return functools.partial(compile, **options, **({} if autograd is None else {"autograd": autograd}))
    compiler.note_request()
    if _calls_grad(function, set()) if autograd is None else autograd:
        return compiler.compile_through_grad(function, options)
    return torch.compile(function, **options)


def jit_script(function: Function, *, inline_autodiff: bool = True) -> Function:
    """`torch.jit.script`.

    `inline_autodiff=False` keeps small differentiable subgraphs whole, so that their backward can be
    fused. torch has one such switch per process, which under `bench` is this variant's own.
    """
    if not inline_autodiff:
        settings.keep_autodiff_subgraphs()
    return torch.jit.script(function)


def jit_trace(function: Function) -> Function:
    """`torch.jit.trace`, with the arguments of the first call as the example."""
    return _Traced(function)


class _Traced:
    """Traces on the first call, and otherwise stands in for the original (`.parameters()`, `.eval()`)."""

    def __init__(self, original: Function) -> None:
        self._original = original
        self._traced: Function | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._original, name)
        if not inspect.ismethod(value):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            # `.eval()` and `.to()` return the module, which would quietly put eager code under this label.
            result = value(*args, **kwargs)
            return self if result is self._original else result

        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._traced is not None:
            return self._traced(*args, **kwargs)
        if not nests.tensors((args, kwargs)):
            raise TypeError(
                "jit_trace needs tensor arguments: a trace takes every other tensor for a constant, "
                "and would fold the work away. Trace the network, and call it from the step"
            )
        if isinstance(self._original, torch.nn.Module):
            target: Any = self._original
            outputs: list[Any] = []
            hook = target.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
            with hook:
                self._traced = _trace(target, target.forward, args, kwargs)
        else:
            outputs = []

            @functools.wraps(self._original)
            def target(*args: Any, **kwargs: Any) -> Any:
                outputs.append(self._original(*args, **kwargs))
                return outputs[-1]

            self._traced = _trace(target, self._original, args, kwargs)
        # Tracing was the call. A second one would leave a stateful step one update ahead of the baseline.
        return outputs.pop()


def _trace(target: Any, call: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    if not kwargs:
        return torch.jit.trace(target, args, check_trace=False, strict=False)
    named = dict(inspect.signature(call).bind_partial(*args).arguments) | kwargs
    return torch.jit.trace(target, example_kwarg_inputs=named, check_trace=False, strict=False)


def _calls_grad(function: Any, seen: set[int]) -> bool:
    """Whether a function, or one of the user's that it names, calls `torch.autograd.grad`."""
    if function is torch.autograd.grad:
        return True
    if isinstance(function, functools.partial):
        return _calls_grad(function.func, seen)
    function = getattr(function, "__func__", function) if inspect.ismethod(function) else function
    if not inspect.isfunction(function) or id(function) in seen:
        return False
    seen.add(id(function))
    if str(function.__module__).partition(".")[0] == "torch":
        return False
    names = _names(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a cell is empty until the enclosing function assigns it
            named.append(cell.cell_contents)
    if "grad" in names and ("autograd" in names or any(each is torch.autograd for each in named)):
        return True
    return any(_calls_grad(each, seen) for each in named)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
