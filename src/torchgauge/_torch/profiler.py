"""The profiler's private switches, and the places where torch's own code can be given a range."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
import torch.autograd.profiler_legacy
import torch.utils.checkpoint

# `record_function` goes through the dispatcher, and costs about five times as much as these.
open_range: Callable[[str], Any] = torch.autograd._record_function_with_args_enter
close_range: Callable[[Any], None] = torch.autograd._record_function_with_args_exit

_MISSING = object()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hide this thread's operators from a running profiler."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def durations_us(profiler: torch.profiler.profile) -> list[tuple[str, float]]:
    """The name and length of each event of a finished capture, without building torch's slow tree."""
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    return [(event.name(), event.duration_ns() / 1000) for event in events]


def argument_count(operator: str, tensors: list[bool]) -> int:
    """How many values on top of TorchScript's stack an operator takes, given which are tensors."""

    def fits(schema: Any) -> bool:
        arguments = schema.arguments
        return len(arguments) <= len(tensors) and all(
            not each.is_out
            and (str(each.type) == "Optional[Tensor]" or (str(each.type) == "Tensor") == given)
            for each, given in zip(reversed(arguments), reversed(tensors), strict=False)
        )

    schemas = torch._C._jit_get_schemas_for_operator(operator)
    return max((len(each.arguments) for each in schemas if fits(each)), default=len(tensors))


def legacy_profiler() -> Any:
    return torch.autograd.profiler_legacy.profile()


def parse_events(profiler: Any) -> None:
    """Build the Python events. The legacy back end has already done so in stopping."""
    if isinstance(profiler, torch.profiler.profile):
        profiler.events()


def hide_from_compiler(function: Callable[..., Any], with_callees: bool) -> None:
    """Keep Dynamo from compiling a function of ours that runs between two of the user's graphs."""
    frames: Any = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    )


def without_compiler_wrapper(module: torch.nn.Module) -> torch.nn.Module:
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else without_compiler_wrapper(inner)


def is_initialised(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run, without which a module cannot list its parts."""
    return {"_modules", "_parameters"} <= vars(module).keys()


def is_exported(module: torch.nn.Module) -> bool:
    """Whether this is what `ExportedProgram.module()` gives."""
    return any(each.__name__ == "_StatefulGraphModule" for each in type(module).__mro__)


def path_without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class or module for a while, whether it was its own or inherited."""
    original = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class _ForInstances:
    """A method that instances get, while their class goes on showing the original."""

    def __init__(self, method: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._method, self._original = method, original

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self._original if instance is None else MethodType(self._method, instance)


@contextmanager
def module_calls_through(method: Callable[..., Any]) -> Iterator[None]:
    """Replace `Module.__call__` where Dynamo does not see it, neither in its guards nor while it compiles."""
    original = torch.nn.Module.__call__
    ours = _ForInstances(method, original)

    def step_aside(*_: object) -> None:
        torch.nn.Module.__call__ = original  # type: ignore[method-assign]

    def step_in(*_: object) -> None:
        torch.nn.Module.__call__ = ours  # type: ignore[assignment, method-assign]

    with replaced(torch.nn.Module, "__call__", ours), ExitStack() as stack:
        if dynamo := sys.modules.get("torch._dynamo.callback"):
            handler = dynamo.callback_handler
            for callbacks, each in ((handler.start_callbacks, step_aside), (handler.end_callbacks, step_in)):
                callbacks.append(each)
                stack.callback(_discard, callbacks, each)
        yield


def _discard(items: list[Any], item: object) -> None:
    if item in items:  # `torch.compiler.reset` empties these lists
        items.remove(item)


@contextmanager
def noting_profilers(started: list[str]) -> Iterator[None]:
    """Append to `started` whenever other code creates a profiler."""

    def noting(original: Callable[..., None]) -> Callable[..., None]:
        def initialise(self: object, *args: Any, **kwargs: Any) -> None:
            started.append(type(self).__module__)
            original(self, *args, **kwargs)

        return initialise

    with ExitStack() as stack:
        for kind in (torch.autograd.profiler.profile, torch.autograd.profiler_legacy.profile):
            stack.enter_context(replaced(kind, "__init__", noting(kind.__init__)))
        yield


@contextmanager
def marking_recomputation(name: str) -> Iterator[None]:
    """Put a range around the forward pass that a non-reentrant checkpoint runs again."""
    hook = getattr(torch.utils.checkpoint, "_recomputation_hook", None)
    if hook is None:
        yield
        return
    enter, leave = hook.__enter__, hook.__exit__

    def entering(self: Any) -> Any:
        self.range = open_range(name)
        return enter(self)

    def leaving(self: Any, *details: Any) -> Any:
        close_range(self.range)
        return leave(self, *details)

    for function in (entering, leaving):
        hide_from_compiler(function, with_callees=False)
    with replaced(hook, "__enter__", entering), replaced(hook, "__exit__", leaving):
        yield


@contextmanager
def recording_custom_operators() -> Iterator[None]:
    """Send `torch.library.custom_op`s through the dispatcher. Torch 2.14's short cut records no event."""
    with ExitStack() as stack:
        for definition in list(torch._library.custom_ops.OPDEFS.values()):
            operator = definition._opoverload
            if getattr(operator, "_pyobj_dispatcher", None) is not None:
                operator._enable_pyobj_dispatch(False)
                stack.callback(operator._enable_pyobj_dispatch, True)
        yield


@contextmanager
def marking_fused_kernels(shapes: bool) -> Iterator[None]:
    """Record each C++ kernel that Inductor has loaded as an operator of its own name.

    `cpp.enable_kernel_profile` would do that too, by compiling other kernels than the ones that were timed.
    """
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    with ExitStack() as stack:
        for module in dict.fromkeys(getattr(cache, "modules", ())):
            for name, kernel in list(vars(module).items()):
                if name.startswith("cpp_") and callable(kernel):
                    marked = functools.partial(_run_kernel, name, kernel, shapes)
                    stack.enter_context(replaced(module, name, marked))
        yield


def _run_kernel(name: str, kernel: Callable[..., Any], shapes: bool, *args: Any) -> Any:
    with torch._C._profiler._RecordFunctionFast(*((name, args) if shapes else (name,))):
        return kernel(*args)


hide_from_compiler(_run_kernel, with_callees=True)
hide_from_compiler(_ForInstances.__get__, with_callees=True)
