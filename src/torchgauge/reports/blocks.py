"""The tables and charts that several reports share. Column titles are in sentence case."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from torchgauge.records.rows import KernelRow, MemoryCurve, ModuleRow, OperatorRow, PeakTensor, ShapeRow
from torchgauge.reports.document import Areas, Bars, Block, Cell, Column, Icicle, Named, Table, Unit, View

Fields = list[tuple[str, Unit, Cell]]
"""A row, as each cell with the title and the unit of its column."""

_LONGEST_NAME, _MOST_BARS = 100, 12


def table(title: str, rows: Iterable[Fields], limit: int | None = None, note: str = "") -> Table:
    """A table of the columns that say anything."""
    rows = list(rows)
    columns = [Column(name, unit) for row in rows[:1] for name, unit, _ in row]
    cells = [[cell for *_, cell in row] for row in rows]
    return without_empty_columns(Table(title, columns, cells, limit, note=note))


def without_empty_columns(table: Table) -> Table:
    """Drop the columns after the first that hold only blanks and zeros."""
    kept = [at for at in range(len(table.columns)) if not at or any(row[at] for row in table.rows)]
    table.columns = [table.columns[at] for at in kept]
    table.rows = [[row[at] for at in kept] for row in table.rows]
    return table


def operator_fields(row: OperatorRow) -> Fields:
    return [
        ("Operator", "text", _clipped(row.name)),
        ("Shapes", "text", _clipped(row.shapes)),
        ("Class", "text", row.op_class),
        ("Calls", "count", row.calls),
        ("Self", "us", row.self_us),
        ("Total", "us", row.total_us),
        ("Device", "us", row.device_us),
        ("Device total", "us", row.device_total_us),
    ]


def kernel_fields(row: KernelRow) -> Fields:
    return [
        ("Kernel", "text", Named(row.short_name or row.name, row.name)),
        ("Class", "text", row.op_class),
        ("Calls", "count", row.calls),
        ("Total", "us", row.total_us),
        ("Mean", "us", row.total_us / (row.calls or 1)),
        ("Operator", "text", _clipped(row.operator)),
    ]


def shape_fields(row: ShapeRow) -> Fields:
    shapes = row.shapes if row.dtype == "float32" else f"{row.shapes} {row.dtype}".strip()
    return [("Operator", "text", row.name), ("Shapes", "text", shapes), ("Calls", "count", row.calls)]


def module_fields(row: ModuleRow) -> Fields:
    return [
        ("Calls", "count", row.calls or None),
        ("Forward", "us", row.forward_us),
        ("Backward", "us", row.backward_us or None),
        ("Device forward", "us", row.device_forward_us),
        ("Device backward", "us", row.device_backward_us),
    ]


def module_times(rows: Iterable[ModuleRow], on_device: bool) -> dict[str, float]:
    return {row.name: row.device_us if on_device else row.forward_us + row.backward_us for row in rows}


def module_tree(
    title: str,
    times: Mapping[str, float],
    unit: Unit,
    fields: Callable[[str], Fields],
    view: View,
    *,
    classes: Mapping[str, str | None] | None = None,
    most: int | None = None,
    note: str = "",
    on: str = "",
) -> list[Block]:
    """A chart of the modules' `times`, which are those `on` a device, and a table of the `most` largest."""
    if not (names := [name for name in times if view.shows(name)]):
        return []
    if most is not None and len(names) > most:
        # A parent has at least its children's time and sorts before them, so the tree stays whole.
        largest = set(sorted(names, key=lambda name: -times[name])[:most])
        note = f"The {most} largest of {len(names):,} modules. {note}".strip()
        names = [name for name in names if name in largest]

    def row(name: str) -> Fields:
        kind = classes.get(name) if classes and "." in name else None  # A root is named by its class.
        return [
            ("Module", "text", Named(name.rpartition(".")[2], name)),
            ("Class", "text", kind),
            *fields(name),
        ]

    tree = table(title, map(row, names), note=note)
    tree.indents = [name.count(".") for name in names]
    return [Icicle("Time by module" + f" on {on}" * bool(on), unit, list(times.items())), tree]


def memory_chart(title: str, curve: MemoryCurve) -> Areas:
    return Areas(
        title, "Time", "us", curve.time_us, "bytes", [("allocated", [*map(float, curve.allocated_bytes)])]
    )


def peak_tensors(
    tensors: Sequence[PeakTensor], view: View, title: str = "Alive at the peak", peak_bytes: int | None = None
) -> list[Block]:
    """A chart and a table of what fills the memory. The like tensors of repeated layers share a row.

    Shares are of `peak_bytes`, or else of the tensors' sum.
    """
    alike: dict[tuple[str | None, ...], list[PeakTensor]] = defaultdict(list)
    for each in tensors:
        alike[_tensor_name(each), each.role, _any_layer(each.module), each.line, each.made_by].append(each)
    groups = [(sum(each.bytes for each in group), group) for group in alike.values()]
    groups.sort(key=lambda pair: -pair[0])
    if not (total := peak_bytes or sum(size for size, _ in groups)) or not groups:
        return []

    def row(size: int, group: list[PeakTensor]) -> Fields:
        return [
            ("Tensor", "text", _tensor_name(group[0])),
            ("Count", "count", len(group)),
            ("Size", "bytes", size),
            ("Share", "share", size / total),
            ("Role", "text", (group[0].role or "").replace("_", " ")),
            ("Module", "text", _clipped(_modules_of(group))),
            ("Line", "text", _clipped(group[0].line)),
            ("Made by", "text", group[0].made_by if group[0].shape is not None else None),
        ]

    shown, rest = groups[:_MOST_BARS], groups[_MOST_BARS:]
    # Numbered, since a chart would merge the bars of one name.
    names = [
        f"{number}. {_tensor_name(group[0])} {_modules_of(group) or group[0].line or ''}".strip()
        for number, (_, group) in enumerate(shown, 1)
    ] + ["all the others"] * bool(rest)
    layers: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(names))
    for at, (size, group) in enumerate(groups):
        layers[(group[0].role or "other").replace("_", " ")][min(at, _MOST_BARS)] += size
    return [
        Bars(title, "bytes", names, list(layers.items())),
        table(title, (row(*each) for each in groups), view.limit),
    ]


def _tensor_name(tensor: PeakTensor) -> str:
    if tensor.shape is None:
        return tensor.made_by or "unknown shape"
    return f"{'x'.join(map(str, tensor.shape)) or 'scalar'} {tensor.dtype or ''}".strip()


def _any_layer(module: str | None) -> str | None:
    return module and re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


def _modules_of(group: list[PeakTensor]) -> str | None:
    return _any_layer(group[0].module) if len({each.module for each in group}) > 1 else group[0].module


def _clipped(name: str | None) -> Cell:
    if name is None or len(name) <= _LONGEST_NAME:
        return name
    return Named(name[: _LONGEST_NAME - 1] + "…", name)
