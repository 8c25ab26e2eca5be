"""Reading from the source what a value is wanted for: a check that a working step passes, or a branch."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType

_Place = tuple[int, int]
_Tester = ast.Assert | ast.If | ast.IfExp | ast.While


def passing_answer(frame: FrameType) -> bool | None:
    """The truth value that avoids an error, if the frame is testing an `assert` or an `if ...: raise`."""
    node = _testing(frame)
    if node is None or not _is_check(node):
        return None
    parts, here = list(_conditions(node.test, isinstance(node, ast.Assert))), _place(frame)
    answers = {each for part, each in parts if _start(part) <= here <= _end(part)}
    answers = answers or {each for _, each in parts}
    return answers.pop() if len(answers) == 1 else None


def is_branching(frame: FrameType) -> bool:
    """Whether the frame is working out the condition of a branch or a loop."""
    node = _testing(frame)
    return node is not None and not _is_check(node)


def _is_check(node: _Tester) -> bool:
    return isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))


def _testing(frame: FrameType) -> _Tester | None:
    """The innermost statement or expression whose condition the frame is in."""
    if not (nodes := _testers(frame.f_code.co_filename).get(frame.f_lineno)):
        return None
    here = _place(frame)
    # Python 3.11 places the taking of a truth value at the start of the whole statement.
    around = [each for each in nodes if here == _start(each) or _start(each.test) <= here <= _end(each.test)]
    return max(around, key=_start, default=None)


@functools.cache
def _testers(path: str) -> dict[int, list[_Tester]]:
    """By line, what has a condition there."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return {}
    found: dict[int, list[_Tester]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Tester):
            for line in range(node.lineno, _end(node.test)[0] + 1):
                found.setdefault(line, []).append(node)
    return found


def _conditions(test: ast.expr, passes: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _conditions(test.operand, not passes)
    elif isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value, passes)
    else:
        yield test, passes


def _place(frame: FrameType) -> _Place:
    found = inspect.getframeinfo(frame, 0).positions
    return frame.f_lineno, (found and found.col_offset) or 0


def _start(node: ast.stmt | ast.expr) -> _Place:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> _Place:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
