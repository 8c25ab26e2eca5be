"""The parts that every kind of record shares."""

import os
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from torchgauge.records.atomic import write_atomically
from torchgauge.records.findings import Code, Finding

if TYPE_CHECKING:
    import polars

# Raise this only together with a migration in `records.files`. A new field with a default needs neither.
SCHEMA = 1

Label = str | int | float | bool | None
Labels = dict[str, Label]
Row = dict[str, Label]


class Failure(msgspec.Struct):
    """Why a case gave no result. `traceback` holds the user's frames, where there are any."""

    cause: Literal["exception", "exit", "signal", "out_of_memory", "timeout"]
    message: str
    traceback: str = ""
    advice: str = ""

    def finding(self) -> Finding:
        advice = {
            "exception": "Fix the error, or raise tg.Skip in setup if this case cannot run.",
            "exit": "A workload must return to its caller; remove the call that exits.",
            "signal": "The interpreter crashed, usually inside torch or an extension.",
            "out_of_memory": "Use a smaller size, or a machine with more memory.",
            "timeout": "Raise --timeout if the case is slow rather than stuck.",
        }[self.cause]
        evidence = {"cause": self.cause, "traceback": self.traceback}
        return Code.FAILED.error(self.message, self.advice or advice, evidence)


class Cause(msgspec.Struct):
    """One part of a change in step time."""

    kind: str
    name: str
    delta_us: float
    detail: str = ""
    beyond_noise: bool | None = None


class Explanation(msgspec.Struct):
    """After minus before, per step. The causes sum to `delta_us`, largest first by absolute size."""

    delta_us: float
    causes: list[Cause]
    summary: str = ""


class Record(msgspec.Struct, tag_field="kind", kw_only=True):
    """The result of a command. Subclasses set `tag` to the command's name.

    `complete` is false while a sweep is under way, and in what an interrupted one leaves.
    """

    schema: int = SCHEMA
    complete: bool = True
    findings: list[Finding] = []

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def rows(self) -> list[Row]:
        """The main table, flat and with units in the column names: what CSV and `to_polars` hold."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The record as its JSON would load."""
        return msgspec.json.decode(self.to_json())

    def to_json(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    def to_polars(self) -> "polars.DataFrame":
        import polars

        rows = self.rows()
        columns = {name: [row.get(name) for row in rows] for name in column_names(rows)}
        return polars.DataFrame(columns, strict=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json())

    def __repr__(self) -> str:
        return _display().brief(self)

    def __str__(self) -> str:
        """The report as the command prints it."""
        return _display().plain(self)

    def _repr_html_(self) -> str:
        return _display().fragment(self)


def _display() -> ModuleType:
    """The one import that runs upwards: Python and notebooks ask a record itself how to show it."""
    from torchgauge.reports import display

    return display


def column_names(rows: list[Row]) -> list[str]:
    """Every key of the rows. One that only later rows have goes before the key that follows it there."""
    names: list[str] = []
    for keys in dict.fromkeys(map(tuple, rows)):
        place = len(names)
        for name in reversed(keys):
            if name in names:
                place = names.index(name)
            else:
                names.insert(place, name)
    return names


def case_row(workload: str, point: Labels, variant: Labels, values: Row) -> Row:
    """A case's labels followed by `values`. An axis named like another column gets the prefix `axis_`."""
    taken = {"workload", *values}
    labels = {f"axis_{axis}" if axis in taken else axis: label for axis, label in (point | variant).items()}
    return {"workload": workload, **labels, **values}


def name_labels(labels: Labels) -> str:
    """Labels as `--set` would take them: `batch=64, mode=eager`."""
    return ", ".join(f"{axis}={label}" for axis, label in labels.items())


def name_variant(variant: Labels) -> str:
    """A variant's short name: its one text label, or else every axis with its label."""
    labels = list(variant.values())
    if labels and all(isinstance(label, str) for label in labels):
        return ", ".join(map(str, labels))
    return name_labels(variant)
