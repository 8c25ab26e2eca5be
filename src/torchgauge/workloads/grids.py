"""Axes and their labels: what the decorator was given, narrowed by a preset and `--set`.

Only labels cross a process boundary. A worker imports the workload again and looks its values up.
"""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from torchgauge.errors import InputError, unknown
from torchgauge.records.base import Label, Labels, name_labels

MOST_CASES = 10_000

GridSpec = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Choice(NamedTuple):
    """One value of an axis."""

    label: Label
    value: Any


Combination = dict[str, Choice]


@dataclass(frozen=True)
class Crossed:
    """Every combination of the axes' values."""

    choices: dict[str, list[Choice]]

    @property
    def axes(self) -> list[str]:
        return list(self.choices)

    def count(self) -> int:
        return math.prod(map(len, self.choices.values()))

    def __iter__(self) -> Iterator[Combination]:
        for combination in itertools.product(*self.choices.values()):
            yield dict(zip(self.choices, combination, strict=True))

    def replace(self, values: Mapping[str, Any]) -> "Crossed":
        """The grid with a preset's values in place of its own."""
        changed = {axis: _preset(axis, each, self.choices[axis]) for axis, each in values.items()}
        return Crossed(self.choices | changed)

    def select(self, axis: str, labels: Sequence[Label]) -> "Crossed":
        chosen = [self._choose(axis, label) for label in labels]
        _refuse_twins(axis, chosen)
        return Crossed(self.choices | {axis: chosen})

    def values(self, labels: Labels) -> dict[str, Any]:
        return {axis: self._choose(axis, label).value for axis, label in labels.items()}

    def _choose(self, axis: str, label: Label) -> Choice:
        known = self.choices[axis]
        if found := _find(known, label):
            return found
        if _all_plain(known):
            if isinstance(label, str) and all(type(choice.value) in (int, float) for choice in known):
                raise InputError(f"axis {axis!r} takes numbers, and {label!r} is not one")
            return Choice(label, label)
        raise unknown(f"{axis} label", label, (choice.label for choice in known))


@dataclass(frozen=True)
class Listed:
    """An irregular grid: only the combinations that were written down."""

    combinations: list[Combination]

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for combination in self.combinations for axis in combination))

    def count(self) -> int:
        return len(self.combinations)

    def __iter__(self) -> Iterator[Combination]:
        return iter(self.combinations)

    def replace(self, values: Mapping[str, Any]) -> "Listed":
        """Cross the preset's values with what is left of each combination."""
        given = Crossed({axis: _preset(axis, each, self._known(axis)) for axis, each in values.items()})
        crossed = (combination | new for combination in self.combinations for new in given)
        return Listed(list({_key(combination): combination for combination in crossed}.values()))

    def select(self, axis: str, labels: Sequence[Label]) -> "Listed":
        having = [combination for combination in self.combinations if axis in combination]
        known, chosen = self._known(axis), []
        for label in labels:
            if not (found := _find(known, label)):
                raise unknown(f"{axis} label", label, dict.fromkeys(choice.label for choice in known))
            chosen.append(found)
        _refuse_twins(axis, chosen)
        return Listed([each for choice in chosen for each in having if _same(each[axis].label, choice.label)])

    def values(self, labels: Labels) -> dict[str, Any]:
        wanted = json.dumps(labels, sort_keys=True)
        for combination in self.combinations:
            if _key(combination) == wanted:
                return {axis: choice.value for axis, choice in combination.items()}
        raise InputError(f"the workload no longer has {name_labels(labels)}; was its file edited?")

    def _known(self, axis: str) -> list[Choice]:
        return [combination[axis] for combination in self.combinations if axis in combination]


Grid = Crossed | Listed


def parse(role: str, spec: GridSpec | None) -> Grid:
    """The grid that `compare=` or `sweep=` describes."""
    if spec is None or isinstance(spec, Mapping):
        return Crossed({axis: _axis(axis, values) for axis, values in (spec or {}).items()})
    if isinstance(spec, str) or not isinstance(spec, Iterable):
        raise InputError(f"`{role}` must be a dict of lists or a list of dicts, not {spec!r}")
    rows = list(spec)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"`{role}` must be a dict of lists or a list of one or more dicts")
    combinations = [{axis: Choice(_label(value), value) for axis, value in row.items()} for row in rows]
    seen: set[str] = set()
    for combination in combinations:
        if _key(combination) in seen:
            raise InputError(f"`{role}` lists {name_labels(labels_of(combination))} twice")
        seen.add(_key(combination))
    return Listed(combinations)


def selection(given: Mapping[str, Any]) -> dict[str, list[Label]]:
    """The labels that `set={"batch": [1, 8], "mode": tg.eager}` asks for."""
    lists = {axis: each if isinstance(each, list | tuple | range) else [each] for axis, each in given.items()}
    return {axis: [choice.label for choice in _axis(axis, values)] for axis, values in lists.items()}


def check_count(target: str, cases: int) -> None:
    if cases > MOST_CASES:
        raise InputError(f"{target} has {cases:,} cases, past the limit of {MOST_CASES:,}; use --set")


def labels_of(combination: Combination) -> Labels:
    return {axis: choice.label for axis, choice in combination.items()}


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _axis(axis: str, values: Any) -> list[Choice]:
    if isinstance(values, Mapping):
        choices = [Choice(_label(label), value) for label, value in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | set | frozenset):
        choices = [Choice(_label(value), value) for value in values]
    else:
        raise InputError(f"axis {axis!r} needs a list of values, or a dict of label: value, not {values!r}")
    if not choices:
        raise InputError(f"axis {axis!r} has no values")
    _refuse_twins(axis, choices)
    return choices


def _preset(axis: str, values: Any, known: list[Choice]) -> list[Choice]:
    """A preset's values for an axis. One that is a label of the axis stands for that label's value."""
    return [
        (_all_plain([choice]) and _find(known, choice.label)) or choice
        for choice in _axis(axis, [values] if is_scalar(values) else values)
    ]


def _all_plain(choices: list[Choice]) -> bool:
    """Whether each is a scalar that is its own label."""
    return all(is_scalar(choice.value) and _label(choice.value) == choice.label for choice in choices)


def _refuse_twins(axis: str, choices: list[Choice]) -> None:
    seen: set[str] = set()
    for choice in choices:
        if repr(choice.label) in seen:
            raise InputError(
                f"axis {axis!r} has two values labelled {choice.label!r}; "
                "drop one, or name them with a dict of label: value"
            )
        seen.add(repr(choice.label))


def _label(value: Any) -> Label:
    """A name for the value that is the same in every process."""
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, functools.partial):
        given = [*map(_label, value.args), *(f"{key}={_label(each)}" for key, each in value.keywords.items())]
        return f"{_label(value.func)}({', '.join(map(str, given))})"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    if type(value) in (tuple, list) and value:
        return ("x" if all(type(each) is int for each in value) else "+").join(str(_label(x)) for x in value)
    text = str(value).removeprefix("torch.")
    return type(value).__name__ if " at 0x" in text or "\n" in text or len(text) > 60 else text


def _same(one: Label, other: Label) -> bool:
    return one == other and type(one) is type(other)


def _find(choices: list[Choice], label: Label) -> Choice | None:
    """The choice with this label. A shell cannot tell 8 from "8", or `True` from true, so neither do we."""
    exact = (choice for choice in choices if _same(choice.label, label))
    spellings = {str(label), json.dumps(label)}
    alike = (choice for choice in choices if str(choice.label) in spellings)
    equal = (choice for choice in choices if _number(choice.label) == label and type(label) in (int, float))
    return next(itertools.chain(exact, alike, equal), None)


def _number(label: Label) -> float | None:
    """The number that a label spells, so that `--set` finds "1e-3" by 0.001, and 1000 by 1e3."""
    with suppress(ValueError):
        number = json.loads(label) if isinstance(label, str) else label
        return number if type(number) in (int, float) else None
    return None


def _key(combination: Combination) -> str:
    return json.dumps(labels_of(combination), sort_keys=True)
