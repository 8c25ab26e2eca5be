"""Workloads as tests. They are found in a file's text, so collecting runs none of the user's code."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest


def workload_names(path: Path) -> dict[str, int]:
    """The workloads at the top level of a file, with their lines."""
    try:
        text = path.read_bytes()
        tree = ast.parse(text) if b"torchgauge" in text and b"workload" in text else ast.Module([], [])
    except (OSError, SyntaxError, ValueError):  # if it is a test file, pytest reports this
        return {}
    imports = (each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom))
    aliases = {each.asname or each.name for line in imports for each in line.names if each.name == "workload"}

    def makes_one(node: ast.expr) -> bool:
        match node:
            case ast.Call(function):
                return makes_one(function)
            case ast.Name(name):
                return name in aliases
        return isinstance(node, ast.Attribute) and node.attr == "workload"

    found = {}
    for node in tree.body:
        match node:
            case ast.FunctionDef(name, decorator_list=decorators) if any(map(makes_one, decorators)):
                found[name] = node.lineno
            case ast.Assign([ast.Name(name)], ast.Call(function, [_])) if makes_one(function):
                found[name] = node.lineno
    return found


class WorkloadFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        for name, line in workload_names(self.path).items():
            yield WorkloadItem.from_parent(self, name=name, line=line)


class WorkloadItem(pytest.Item):
    """`bench --strict` of one workload, in worker processes."""

    def __init__(self, *, line: int, **more: Any) -> None:
        super().__init__(**more)
        self._line = line
        self.add_marker("torchgauge")

    def runtest(self) -> None:
        from torchgauge.api.bench import bench
        from torchgauge.errors import InputError
        from torchgauge.testing import outcomes

        options = outcomes.options(self.config, {"preset": self.config.getoption("torchgauge_preset")})
        try:
            record = bench(f"{self.path}::{self.name}", **options)
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        outcomes.conclude(self, record)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"workload {self.name}"
