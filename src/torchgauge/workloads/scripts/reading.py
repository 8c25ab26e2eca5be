"""What a running program's source says: which loop a call is in, and what is still to come."""

import ast
import functools
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXITS = ("exit", "quit", "sys.exit")


class Instruction(NamedTuple):
    """Where a frame was. The frame itself would keep its tensors alive."""

    code: CodeType
    offset: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def span(self) -> tuple[int | None, ...]:
        """First line, last line, first column and last column."""
        return next(itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None))

    @property
    def line(self) -> int:
        return self.span[0] or 0


def frames() -> Iterator[FrameType]:
    """The script's stack, innermost first. It ends at the script, which has a greenlet to itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def stack() -> list[Instruction]:
    return [Instruction(frame.f_code, frame.f_lasti) for frame in frames()]


def is_library(file: str) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(file.split(os.sep))
    return bool(installed) or file.startswith(sysconfig.get_path("stdlib"))


def is_users(file: str) -> bool:
    main = getattr(sys.modules["__main__"], "__file__", None)
    return file == main or not (is_library(file) or file.startswith((_OURS, "<")))


def users_line(instructions: list[Instruction]) -> str:
    found = (f"{os.path.basename(each.file)}:{each.line}" for each in instructions if is_users(each.file))
    return next(found, "")


def loop_around(at: Instruction) -> range | None:
    """The lines of the outermost loop, in the same function, that holds the instruction."""
    if at.file.startswith(_OURS):
        return None
    for node in _path(at):
        if isinstance(node, _LOOPS):
            last = node.body[-1] if isinstance(node, ast.stmt) else node  # an `else` comes after the loop
            return range(node.lineno, (last.end_lineno or last.lineno) + 1)
    return None


def called_at(at: Instruction) -> str | None:
    """The text of what the instruction calls, such as `optimizer.step`."""
    _, line, _, column = at.span
    calls = (node for root in _path(at)[-1:] for node in ast.walk(root) if isinstance(node, ast.Call))
    return next(
        (ast.unparse(c.func) for c in calls if (c.end_lineno, c.end_col_offset) == (line, column)), None
    )


def calls_to_come(instructions: list[Instruction], surely: bool) -> set[str]:
    """What the user's frames will call once their present statements are done, also through functions of the
    same file. `surely` leaves out what lies under an `if`."""
    found: set[str] = set()
    for at in (each for each in instructions if is_users(each.file)):
        statements, exits = _following(_path(at), at.line)
        functions = {node.name: node for node in ast.walk(tree(at.file)) if isinstance(node, _FUNCTIONS)}
        while statements:
            names = set(_calls(statements, surely))
            called = (functions.pop(name.rpartition(".")[2], None) for name in names)
            found, statements = found | names, [each for node in called if node for each in node.body]
        if exits:
            break
    return found


@functools.cache
def tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line)


def _path(at: Instruction) -> list[ast.AST]:
    """From the instruction's function, or its module, down to its statement and any comprehension in it."""
    line = at.line
    path: list[ast.AST] = [tree(at.file)]
    while inner := [
        child
        for child in ast.iter_child_nodes(path[-1])
        if (isinstance(child, ast.stmt | ast.ExceptHandler) and _holds(child, line))
        or (isinstance(child, ast.match_case) and any(_holds(each, line) for each in child.body))
    ]:
        path = [inner[0]] if isinstance(inner[0], _FUNCTIONS) else [*path, inner[0]]
    if at.code.co_name.endswith("comp>") or at.code.co_name == "<genexpr>" or not hasattr(path[-1], "body"):
        path += [node for node in ast.walk(path[-1]) if isinstance(node, _LOOPS[3:]) and _holds(node, line)][
            :1
        ]
    return path


def _following(path: list[ast.AST], line: int) -> tuple[list[ast.stmt], bool]:
    """The statements after the one at `line`, up to a `return`; and whether they end the program."""
    found: list[ast.stmt] = []
    for node in reversed(path):
        for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and any(_holds(each, line) for each in block):
                for statement in (each for each in block if (each.end_lineno or 0) >= line):
                    found += [statement] if statement.lineno > line else []
                    exits = isinstance(statement, ast.Raise) or (
                        isinstance(statement, ast.Expr)
                        and statement.lineno > line
                        and not set(_calls([statement], False)).isdisjoint(_EXITS)
                    )
                    if exits or isinstance(statement, ast.Return):
                        return found, exits
    return found, False


def _calls(nodes: Iterable[ast.AST], surely: bool) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Call):
            yield ast.unparse(node.func)
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and not (surely and isinstance(node, ast.If)):
            yield from _calls(ast.iter_child_nodes(node), surely)


def users_modules() -> list[ModuleType]:
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    return [each for each in modules if is_users(vars(each).get("__file__") or "<none>")]
