"""Finding where the user's source decides something by its rank."""

import ast
import os
import re
from collections.abc import Iterator

from torchgauge.workloads.scripts import reading

# What torch, Accelerate, Lightning and `Trainer` call a rank, or a test of one.
_RANK = re.compile(r"rank|process_index|coordinate|is_(\w+_)?(main|master|zero)|_process\b", re.IGNORECASE)
_ONLY_REPORTS = re.compile(r"(^|\.)(print|info|debug|warning|log|write|add_scalar|set_description)$")
_CHOOSES_NO_CODE = re.compile(r"(seed|set_device|torch\.device)$")


def first_branch() -> str | None:
    """The first line that may make ranks run different programs, as `file.py:12`."""
    for file in sorted({str(each.__file__) for each in reading.users_modules()}):
        tree = reading.tree(file)
        aliases = set(_aliases(tree))
        for node in _decisions(tree):
            text = ast.unparse(node)
            if _RANK.search(text) or not aliases.isdisjoint(re.findall(r"\w+", text)):
                return f"{os.path.basename(file)}:{node.lineno}"
    return None


def _aliases(tree: ast.Module) -> Iterator[str]:
    """The names that are given a rank, as in `gpu = int(os.environ["LOCAL_RANK"])`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            text = ast.unparse(node.value)
            if "RANK'" in text or _RANK.search(re.sub(r"^int\(", "", text).partition("(")[0]):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from re.findall(r"(\w+)(?![\w.])", " ".join(map(ast.unparse, targets)))


def _decisions(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions by which a number can choose code, but for those that only choose who prints."""
    if isinstance(node, ast.If) and all(map(_only_reports, node.body + node.orelse)):
        return
    if isinstance(node, ast.Call) and _CHOOSES_NO_CODE.search(ast.unparse(node.func)):
        return
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        yield node.test
    elif isinstance(node, ast.Match):
        yield node.subject
    elif isinstance(node, ast.For | ast.comprehension):
        yield node.iter
    elif isinstance(node, ast.Compare | ast.BinOp | ast.BoolOp | ast.UnaryOp):
        yield node
    elif isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        yield node.slice
    for child in ast.iter_child_nodes(node):
        yield from _decisions(child)


def _only_reports(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and bool(_ONLY_REPORTS.search(ast.unparse(call.func)))
