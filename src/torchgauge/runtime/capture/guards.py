"""Telling a check on values, which a working step passes, from a branch that it may take either way."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import FrameType

_Place = tuple[int, int]


def passing_answer(frame: FrameType) -> bool | None:
    """The truth value that avoids an error, if the frame is testing an `assert` or an `if ...: raise`."""
    path = frame.f_code.co_filename
    line = frame.f_lineno
    if not (guards := [each for each in _guards(path) if each[0].lineno <= line <= _end(each[1])[0]]):
        return None
    found = inspect.getframeinfo(frame, 0).positions
    here = (found.lineno or line, found.col_offset or 0) if found else (line, 0)
    for statement, test, passes in guards:
        if _start(statement) <= here <= _end(test):
            parts = list(_conditions(test, passes))
            answers = {each for part, each in parts if _start(part) <= here <= _end(part)}
            answers = answers or {each for _, each in parts}
            return answers.pop() if len(answers) == 1 else None
    return None


@functools.cache
def _guards(path: str) -> list[tuple[ast.stmt, ast.expr, bool]]:
    """Each check in a file, with its test and the value at which that passes."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return [
        (node, node.test, isinstance(node, ast.Assert))
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    ]


def _conditions(test: ast.expr, passes: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _conditions(test.operand, not passes)
    elif isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value, passes)
    else:
        yield test, passes


def _start(node: ast.stmt | ast.expr) -> _Place:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> _Place:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
