"""`self.positions[:, : x.size(1)]` in a model, with no `ragged_slices` block around it.

torch makes integers of a slice's bounds unless the sliced tensor's class steps in. So when a method reads
a ragged shape, the tensors of `self` that it slices get such a class, until the method returns.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from torch import Tensor, nn

from torchgauge._torch.tracing import never_traced

from . import dispatch
from .sizes import RaggedSize

_Path = tuple[str, ...]

_GETTERS = frozenset(["shape", "size", "method"])
_KEPT_AS = "<tables that take ragged slices>"
_MOST_METHODS = 4096
# By `id`, since hashing code takes microseconds. Holding the code keeps its `id` from being reused.
_paths: dict[int, tuple[CodeType, list[_Path]]] = {}
_loans: dict[int, int] = {}  # For each table, how many running calls slice it.
_lock = threading.RLock()


def expect_slices() -> None:
    """Prepare the tables of the method that is reading a ragged shape, if it slices any."""
    frame = sys._getframe(2)
    while frame.f_code.co_name in _GETTERS and frame.f_back is not None:
        frame = frame.f_back
    paths = _paths_in(frame.f_code)
    if paths and _KEPT_AS not in (names := frame.f_locals):
        names[_KEPT_AS] = [_Loan(table) for path in paths if (table := _table(names, path)) is not None]


def slices_tables(calls: Iterable[tuple[CodeType, Any]]) -> bool:
    """Whether the method that is reading a shape may slice a table. The innermost call comes first."""
    for code, owner in calls:
        if code.co_name not in _GETTERS:
            return any(_table({"self": owner}, path) is not None for path in _paths_in(code))
    return False


def _paths_in(code: CodeType) -> list[_Path]:
    known = _paths.get(id(code))
    if known is None:
        if len(_paths) >= _MOST_METHODS:
            _paths.clear()
        known = _paths[id(code)] = code, list(_sliced_attributes(code))
    return known[1]


def _sliced_attributes(code: CodeType) -> Iterator[_Path]:
    """The `("a", "b")` of each `self.a.b[...]` in a function that has a slice between the brackets."""
    if "self" not in code.co_varnames or Path(code.co_filename).parent == Path(__file__).parent:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        # From Python 3.13 one instruction may load two names.
        name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        if ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and name == "self":
            end = at + 1
            while steps[end].opname == "LOAD_ATTR":
                end += 1
            if end > at + 1 and _is_sliced(steps[end:]):
                yield tuple(one.argval for one in steps[at + 1 : end])


def _is_sliced(steps: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions slice what is on top of the stack, and not just by constants."""
    above, has_slice, varies = 0, False, False
    for step in steps:
        has_slice = has_slice or step.opname == "BUILD_SLICE"
        varies = varies or any(kind in step.opname for kind in ("FAST", "DEREF", "GLOBAL"))
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above <= 0:
            subscript = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
            return varies and (step.opname == "BINARY_SLICE" or (subscript and has_slice))
    return False


def _table(names: Any, path: _Path) -> Tensor | None:
    """The plain tensor or parameter at this path. A property is left alone, since it would run twice."""
    found = names.get("self")
    for name in path:
        found = None if hasattr(type(found), name) else getattr(found, name, None)
    return found if type(found) in _SLICEABLE or type(found) in _PLAIN else None


@never_traced
def _getitem(table: Tensor, index: Any) -> Any:
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice) and any(isinstance(k, RaggedSize) for k in (part.start, part.stop)):
            return dispatch.call(Tensor.__getitem__, (table, index), {})
    return Tensor.__getitem__(table, index)


def _as_plain(name: str) -> Callable[[Any, Any], Any]:
    """A kept traceback keeps the loans of its calls, and no copy of a table may inherit one."""

    def method(table: Any, argument: Any) -> Any:
        table.__class__ = _PLAIN[type(table)]
        return getattr(table, name)(argument)

    return method


_MEMBERS = {
    "__getitem__": _getitem,
    "__torch_function__": nn.Parameter.__torch_function__,  # With this one, torch overlooks a subclass.
    **{name: _as_plain(name) for name in ("__deepcopy__", "__reduce_ex__")},
}
_SLICEABLE: dict[type, type] = {
    plain: type(plain.__name__, (plain,), dict(_MEMBERS)) for plain in (Tensor, nn.Parameter)
}
_PLAIN = {sliceable: plain for plain, sliceable in _SLICEABLE.items()}


class _Loan:
    """While one of these lives, among the local variables of a call, a table takes ragged slices."""

    def __init__(self, table: Any) -> None:
        self.table = table
        with _lock:
            _loans[id(table)] = _loans.get(id(table), 0) + 1
            table.__class__ = _SLICEABLE.get(type(table), type(table))

    @never_traced
    def __del__(self) -> None:
        with _lock:
            if others := _loans.pop(id(self.table)) - 1:
                _loans[id(self.table)] = others
            else:
                self.table.__class__ = _PLAIN.get(type(self.table), type(self.table))
