"""Where Dynamo would break a graph, judged from the Python stack of an eager run."""

import contextlib
import dis
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch

from torchgauge._torch.compile_rules import disabling_code, on_graph_break

# Each running function and the instruction that it has reached, outermost first.
Trail = list[tuple[CodeType, int]]

DISTRIBUTED_HOOK = "a hook of a distributed wrapper"

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_CAPTURE = (f"{_PACKAGE}estimates{os.sep}", f"{_PACKAGE}_torch{os.sep}")
_HANDLERS = ("__torch_function__", "__torch_dispatch__")
_WRAPPERS = tuple(
    _TORCH + os.path.join(*parts)
    for parts in (("distributed", "fsdp"), ("distributed", "_composable"), ("nn", "parallel"))
)
_RECURRENT = ("LSTM.forward", "GRU.forward", "RNN.forward")
_SIDE_EFFECTS = (
    (sys.modules["builtins"], ("print",), "print"),
    (logging.Logger, ("debug", "info", "warning", "error"), "logging"),
    (time, ("time", "perf_counter", "monotonic"), "reading the clock"),
)


def trail_from(root: FrameType | None) -> tuple[Trail, bool]:
    """The calls from `root` down to the first that is a torch function, and whether there is such a one."""
    trail: Trail = []
    frame: FrameType | None = sys._getframe()
    handled = False
    while frame is not None and frame is not root:
        code = frame.f_code
        if code.co_name in _HANDLERS:
            trail, handled = [], True
        elif not code.co_filename.startswith(_CAPTURE):
            trail.append((code, frame.f_lasti))
        frame = frame.f_back
    return trail[::-1], handled


def trail_from_engine() -> Trail:
    """The calls that the running backward pass has made."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return trail_from(frame)[0]


def torch_asks(frame: FrameType) -> bool:
    """Whether it is torch that asks whether it is being compiled, rather than passing the question on."""
    while frame.f_back and frame.f_code.co_name == "is_compiling":
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_TORCH)


def is_traced_call(trail: Trail, reason: str) -> bool:
    """Whether Dynamo would meet a call with a side effect. It does not follow imports, nor torch's logs."""
    if untraced(trail) or any(code.co_filename.startswith("<frozen") for code, _ in trail):
        return False
    if trail and trail[-1][0].co_filename == logging.__file__:
        return False
    return reason == "graph_break()" or not in_torch(trail)


def place_of(trail: Trail) -> str:
    """The innermost line outside torch, as `file.py:12`."""
    for code, at in reversed(trail):
        if not code.co_filename.startswith(_TORCH) and not code.co_filename.endswith("logging.py"):
            line = next(line for start, end, line in code.co_lines() if start <= at < end)
            return f"{os.path.basename(code.co_filename)}:{line}"
    return ""


def in_torch(trail: Trail) -> bool:
    """Whether the innermost call is torch's own code."""
    return bool(trail) and trail[-1][0].co_filename.startswith(_TORCH)


def untraced(trail: Trail) -> tuple[int, str] | None:
    """The depth at which the trail enters code that Dynamo leaves alone, and what that code is."""
    disabling, disabled = disabling_code(), False
    for depth, (code, _) in enumerate(trail):
        ours = code.co_filename.startswith(_TORCH)
        # torch also disables functions that Dynamo has rules of its own for, such as `checkpoint`.
        if disabled and (not ours or code.co_filename.startswith(_WRAPPERS)):
            return depth - 1, DISTRIBUTED_HOOK if ours else "torch.compiler.disable"
        if ours and code.co_qualname in _RECURRENT:
            return depth, "a recurrent layer"
        disabled = code in disabling
    if trail and trail[-1][0].co_filename.startswith(_WRAPPERS):
        return len(trail) - 1, DISTRIBUTED_HOOK
    return None


def is_hook(trail: Trail) -> bool:
    """Whether a trail from the autograd engine runs a hook, and not the derivative of an operator."""
    files = (code.co_filename for code, _ in trail if code not in disabling_code())
    first = next((each for each in files if each != f"{_TORCH}_compile.py"), _TORCH)
    return not first.startswith(_TORCH) or first.startswith(_WRAPPERS)


class BreakSites:
    """The breaks under one compiled function, as a tree of the calls that lead to them.

    A break splits every function on its trail: each is compiled up to the call, and again after it. A
    function with a break in a loop is not compiled at all, though the functions that it calls are.
    """

    def __init__(self) -> None:
        self._calls: dict[CodeType, dict[int, BreakSites]] = {}

    def add(self, trail: Trail) -> None:
        sites = self
        for code, at in _splitting(trail):
            sites = sites._calls.setdefault(code, {}).setdefault(at, BreakSites())

    def stretch(self, trail: Trail) -> tuple[int, ...] | None:
        """A name for the stretch between breaks that the trail is in. None if that runs eagerly."""
        sites, name = self, list[int]()
        calls = _splitting(trail) if self._calls else []
        for depth, (code, at) in enumerate(calls):
            if not (known := sites._calls.get(code)):
                break
            if any(_in_loop(code, site) for site in known):
                if depth == len(calls) - 1:
                    return None
                name.append(at)
            else:
                name.append(sum(site < at for site in known))
            if at not in known:
                break
            sites = known[at]
        return tuple(name)


def _splitting(trail: Trail) -> Trail:
    return [
        (code, at)
        for code, at in trail
        if not code.co_filename.startswith(_TORCH) or code.co_qualname == "Sequential.forward"
    ]


@functools.cache
def _in_loop(code: CodeType, at: int) -> bool:
    jumps = (each for each in dis.get_instructions(code) if "BACKWARD" in each.opname)
    # The handlers of exceptions also jump back, without checking for interrupts, and are no loops.
    return any(each.argval <= at <= each.offset for each in jumps if "NO_INTERRUPT" not in each.opname)


@contextlib.contextmanager
def noting_side_effects(note: Callable[[str], None]) -> Iterator[None]:
    """Tell `note` of the calls that break a graph without running any operator."""

    def noted(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            note(reason)
            return function(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        for owner, names, reason in _SIDE_EFFECTS:
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, noted(getattr(owner, name), reason)))
        stack.enter_context(on_graph_break(lambda *_, **__: note("graph_break()")))
        yield
