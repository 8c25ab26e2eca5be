"""Being told when a script calls an optimizer, a module or a data loader.

torch's own hooks run inside its profiler ranges, which a step's end would then cut in two. These wrap the
calls from outside. They last as long as the process, which belongs to the script.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader, dataloader

from torchgauge._torch import compiler, profiler

Positional = tuple[Any, ...]
Entering = Callable[[Positional], object]
Leaving = Callable[[Positional, Any], object]

RAISED = object()
"""What a `Leaving` gets in place of a result."""

_compiling = torch.compiler.is_dynamo_compiling


def around(function: Callable[..., Any], entering: Entering, leaving: Leaving) -> Callable[..., Any]:
    """`function` between two calls of ours. Compiled code that calls it has a graph break there."""
    entering, leaving = compiler.never_compiled(entering), compiler.never_compiled(leaving)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        entering(args or tuple(kwargs.values()))
        result = RAISED
        try:
            result = function(*args, **kwargs)
        finally:
            leaving(args or tuple(kwargs.values()), result)
        return result

    profiler.hide_from_compiler(watched, with_callees=False)
    return watched


def watch(owner: Any, name: str, entering: Entering, leaving: Leaving = lambda *_: None) -> None:
    setattr(owner, name, around(getattr(owner, name), entering, leaving))


def watch_optimizers(made: Callable[[Any], None], entering: Entering, leaving: Leaving) -> None:
    """Every optimizer that is made or unpickled from now on."""
    patch = torch.optim.Optimizer._patch_step_function

    def patch_too(optimizer: Any) -> None:
        patch(optimizer)
        kind = type(optimizer)
        if not getattr(kind.step, "watched", False):
            watch(kind, "step", entering, leaving)
            kind.step.watched = True
        made(optimizer)

    torch.optim.Optimizer._patch_step_function = patch_too  # type: ignore[assignment, method-assign]


@contextmanager
def watching_modules(entering: Entering, leaving: Leaving) -> Iterator[None]:
    """Every call of a module, but not those inside compiled code."""
    call = nn.Module.__call__
    with profiler.module_calls_through(_unless_compiled(around(call, entering, leaving), call)):
        yield


def watch_module(module: nn.Module, entering: Entering, leaving: Leaving) -> None:
    """Calls of one module. This is set on its class, so it lies outside whatever wraps `Module.__call__`."""
    kind = type(module)
    own = vars(kind).get("__call__")

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if own:
            return own(self, *args, **kwargs)
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[misc]

    watched = around(call, entering, leaving)

    def choose(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _compiling() or self is not module:
            return call(self, *args, **kwargs)
        return watched(self, *args, **kwargs)

    for each in (call, choose):
        profiler.hide_from_compiler(each, with_callees=False)
    kind.__call__ = choose  # type: ignore[method-assign]


def watch_interludes(evaluating: Entering, starting_epoch: Entering) -> None:
    for owner, name, entering in ((nn.Module, "eval", evaluating), (DataLoader, "__iter__", starting_epoch)):
        plain = getattr(owner, name)
        setattr(owner, name, _unless_compiled(around(plain, entering, lambda *_: None), plain))


def watch_loader_workers(fetching: Callable[[int, int, bool], None]) -> None:
    """Before each batch from worker processes: their number, the batches that they may have ready, and
    whether the loop will have to wait."""

    def entering(args: Positional) -> None:
        batches = args[0]
        ready = len(batches._task_info.get(batches._rcvd_idx, ())) == 2 or not batches._data_queue.empty()
        fetching(batches._num_workers, batches._num_workers * batches._prefetch_factor, not ready)

    watch(dataloader._MultiProcessingDataLoaderIter, "_next_data", entering)


def dispatch_modes() -> list[Any]:
    return _get_current_dispatch_mode_stack()


def load_in_this_process(as_worker: Callable[[Callable[[], Any]], Any]) -> None:
    """Data loaders start no workers and no pinning thread. `as_worker` runs what workers would have."""

    def iterator(loader: DataLoader[Any]) -> Any:
        given = vars(loader).copy()
        vars(loader).update(num_workers=0, timeout=0, pin_memory=False)
        try:
            batches: Any = dataloader._SingleProcessDataLoaderIter(loader)
        finally:
            vars(loader).update(given)
        if loader.num_workers:
            batches._next_data = functools.partial(as_worker, batches._next_data)
        return batches

    DataLoader._get_iterator = iterator  # type: ignore[assignment, method-assign]


@contextmanager
def without_autocast() -> Iterator[None]:
    """Switch it off and on again, without emptying its cache of weights as leaving a context would."""
    kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
    for kind in kinds:
        torch.set_autocast_enabled(kind, False)
    yield
    for kind in kinds:
        torch.set_autocast_enabled(kind, True)


def record_operators(on: bool) -> None:
    torch.autograd._enable_record_function(on)


def _unless_compiled(watched: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return plain(*args, **kwargs) if _compiling() else watched(*args, **kwargs)

    profiler.hide_from_compiler(choose, with_callees=False)
    return choose
