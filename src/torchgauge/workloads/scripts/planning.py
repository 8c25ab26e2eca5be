"""A script's cases, and the arguments of each. Nothing is run to list them."""

import ast
import json
import re
from collections.abc import Mapping, Sequence

from torchgauge.errors import InputError
from torchgauge.records.base import Label
from torchgauge.workloads import grids
from torchgauge.workloads.sources import Case, Plan, Source

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def plan(source: Source, select: Mapping[str, Sequence[Label]], preset: str | None, seed: int = 0) -> Plan:
    """`--vary` gives the variants, and `--set` the points."""
    assert source.script
    if preset is not None:
        raise InputError("a script has no presets; give it arguments after --")
    vary = {axis: list(values) for axis, values in source.script.vary}
    named = {name for argument in source.script.arguments for name in _PLACEHOLDER.findall(argument)}
    for flag, axes in (("--vary", vary), ("--set", select)):
        for axis in axes:
            if axis in vary and axis in select:
                raise InputError(f"{axis} is given to both --vary and --set; keep one")
            if axis not in named:
                raise InputError(
                    f"{flag} {axis} would change nothing, since no argument of {source.label} has {{{axis}}} "
                    f"in it; end the command with something like: -- --{axis} {{{axis}}}"
                )
    compare, sweep = grids.parse("--vary", vary), grids.parse("--set", select)
    grids.check_count(source.label, compare.count() * sweep.count())
    name = source.label.removesuffix(".py")
    return Plan(
        [
            [
                Case(source, name, grids.labels_of(point), grids.labels_of(each), None, seed)
                for each in compare
            ]
            for point in sweep
        ],
        file=source.path or "",
    )


def arguments(case: Case) -> list[str]:
    """With each `{axis}` filled in. One that is left empty is dropped, so that a flag can be varied."""
    assert case.source.script
    values = {axis: _spelled(label) for axis, label in (case.point | case.variant).items()}
    given = case.source.script.arguments
    filled = (_PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), each) for each in given)
    return [new for old, new in zip(given, filled, strict=True) if new or not old]


def variables(text: str, given: Mapping[str, str]) -> dict[str, str]:
    """Environment variables that a script sets before it imports torch, which a worker already has."""
    found: dict[str, str] = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Import() | ast.ImportFrom() if re.search(r"\btorch\b", ast.unparse(statement)):
                return found
            case ast.Assign([ast.Subscript(target, ast.Constant(str(name)))], ast.Constant(str(value))):
                found |= {name: value} if ast.unparse(target) == "os.environ" else {}
            case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str(value))])):
                if ast.unparse(function) == "os.environ.setdefault" and name not in given:
                    found.setdefault(name, value)
    return found


def as_typed(text: str) -> Label:
    """A number, if the script would be given the very same text for it."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if type(value) is str:  # quotes keep a comma, or give an empty value
        return value
    return value if type(value) in (int, float) and str(value) == text else text


def _spelled(label: Label) -> str:
    return "" if label is None else str(label)
