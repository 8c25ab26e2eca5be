"""Turning the eager events of compiled code into values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchgauge.estimates.compiled import kinds, products, walks
from torchgauge.estimates.compiled.decomposing import Recipe, recipe_of
from torchgauge.estimates.compiled.loops import Maker, ViewedValue, scattered
from torchgauge.estimates.compiled.marks import GraphMarks, TracedGraph
from torchgauge.estimates.compiled.values import GraphPiece, Value
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Event, OpLog, TensorSpec, item_bytes

_OVERWRITERS = ("copy", "copy_to")
_FOREACH = "aten::_foreach_"
_FOREACH_REDUCTIONS = ("norm", "max", "powsum")


@dataclass(eq=False)
class _StorageCell:
    """A storage, with the value that compiled code last put there, and the input that each piece sees."""

    nbytes: int
    storage: int | None = None
    on_host: bool = False
    value: Value | None = None
    inputs: dict[GraphPiece, Value] = field(default_factory=dict)


class _CellView(NamedTuple):
    cell: _StorageCell
    spec: TensorSpec
    offset: int


class GraphBuilder:
    """Give it each event of the log in turn, to `add` to a piece or to `pass_by`. Then `finish`."""

    def __init__(self, log: OpLog, marks: GraphMarks, device: Device) -> None:
        self._log, self._marks, self._device = log, marks, device
        self._cells: dict[int, _StorageCell] = {}
        self._recipes: dict[int, Recipe | None] = {}
        # Only a graph with a backward pass is searched for repeated work.
        self._known: dict[TracedGraph, dict[object, Value]] = {
            mark.graph: {} for mark in marks.events.values() if mark.backward
        }
        self._channels_last = self._choose_layouts()

    def add(self, piece: GraphPiece, at: int) -> None:
        event, offsets = self._log.events[at], self._marks.events[at].offsets
        call = self._log.calls[event.call]
        if call.tag == "view" or call.place == "host":
            return
        specs = (*call.inputs, *(call.outputs or ()))
        views = [
            _CellView(self._cell(storage), spec, offset)
            for storage, spec, offset in zip(event.operands, specs, offsets, strict=True)
            if storage is not None
        ]
        # What checkpointing computes again is meant to be repeated.
        repeats = piece.backward and event.grad_enabled
        maker = Maker(piece, at, None if repeats else self._known.get(piece.graph))
        if event.call not in self._recipes:
            self._recipes[event.call] = None if event.call in self._log.declared else recipe_of(call)
        if call.place == "transfer":  # of a constant, which the compiler makes once
            self._write(maker, views[-1], maker.value("empty", "constant", views[-1].spec, []))
        elif recipe := self._recipes[event.call]:
            self._follow(maker, recipe, views[: len(call.inputs)], views[len(call.inputs) :])
        elif call.name.startswith(_FOREACH) and not any(each in call.name for each in _FOREACH_REDUCTIONS):
            self._foreach(maker, call, views)
        elif kinds.treatment_of(call) == "library":
            self._library(maker, call, views, event)
        else:
            self._simple(maker, call, views)

    def pass_by(self, event: Event) -> None:
        """An event that runs as it is, on what compiled code left in its operands."""
        for storage in event.operands:
            if storage is not None and (cell := self._cells.get(storage)):
                self._leave(cell)
        for storage in event.writes:
            self._cells.pop(storage, None)

    def finish(self, pieces: Sequence[GraphPiece]) -> None:
        """Leave behind what is returned, changed or kept, unless only a backward pass was waiting for it."""
        returned = self._marks.returned
        releasing = {at for piece in pieces if piece.backward for at in range(piece.start, piece.end)}
        for storage, cell in self._cells.items():
            if cell.value is not None:
                life, piece = self._log.storages[storage], cell.value.piece
                kept = life.died > piece.end and life.died - 1 not in releasing
                if kept or storage in returned or (life.born < piece.start and life.died > piece.end):
                    self._leave(cell)

    def _choose_layouts(self) -> set[TracedGraph]:
        calls: defaultdict[TracedGraph, list[Call]] = defaultdict(list)
        for at, mark in self._marks.events.items():
            if not mark.backward:
                calls[mark.graph].append(self._log.calls[self._log.events[at].call])
        gpu = self._device.backend == "gpu"
        return {
            graph
            for graph, found in calls.items()
            # An eager operator is about three of the compiler's.
            if products.prefers_channels_last(
                [each for each in found if each.name == "aten::convolution"],
                3 * len(found), graph in self._known, gpu,
            )
        }  # fmt: skip

    def _cell(self, storage: int) -> _StorageCell:
        if storage not in self._cells:
            allocation = self._log.storages[storage]
            self._cells[storage] = _StorageCell(allocation.nbytes, storage, allocation.on_host)
        return self._cells[storage]

    def _read(self, maker: Maker, view: _CellView) -> ViewedValue:
        cell, piece = view.cell, maker.piece
        if cell.value and (cell.value.piece is piece or piece.differentiates(cell.value.piece)):
            return ViewedValue(cell.value, view.spec, view.offset)
        value = cell.inputs.get(piece)
        if value is None and piece.backward:
            value = next(
                (each for by, each in reversed(cell.inputs.items()) if piece.differentiates(by)), None
            )
        if value is None:
            self._leave(cell)
            count, dtype = cell.nbytes // item_bytes(view.spec.dtype), view.spec.dtype
            spec = view.spec if view.spec.numel == count else TensorSpec((count,), dtype)
            # A recipe's own storage that nothing wrote holds a constant.
            value = maker.value("empty" if cell.storage is None else "input", "", spec, [])
            value.home, cell.inputs[piece] = cell.storage, value
        return ViewedValue(value, view.spec, view.offset)

    def _write(self, maker: Maker, view: _CellView, value: Value) -> None:
        if view.spec.nbytes < view.cell.nbytes and self._holds_values(maker, view.cell):
            into = maker.own_copy(self._read(maker, view).value)
            edge = ViewedValue.of(value).edge(walks.in_order(value.spec.numel))
            value = maker.scatter("copy", into, view.spec.numel, [edge], False)
        self._set(view.cell, value)

    def _holds_values(self, maker: Maker, cell: _StorageCell) -> bool:
        return bool(cell.value) or (
            cell.storage is not None and self._log.storages[cell.storage].born < maker.at
        )

    def _set(self, cell: _StorageCell, value: Value) -> None:
        cell.value, cell.inputs = value, {}

    def _leave(self, cell: _StorageCell) -> None:
        """Have the cell's value end up in its storage."""
        if cell.value is None or (root := cell.value.behind_aliases()).home == cell.storage:
            return
        if root.home is not None or root.piece is not cell.value.piece:
            root = cell.value = Maker(cell.value.piece, cell.value.at).copy(cell.value)
        root.home = cell.storage

    def _follow(
        self, maker: Maker, recipe: Recipe, inputs: list[_CellView], outputs: list[_CellView]
    ) -> None:
        cells = {place: (view.cell, view.offset) for place, view in enumerate(inputs)}

        def view(storage: int, spec: TensorSpec, offset: int) -> _CellView:
            cell, base = cells.get(storage) or cells.setdefault(storage, (_StorageCell(spec.nbytes), 0))
            return _CellView(cell, spec, base + offset)

        for call, slots in recipe.steps:
            self._simple(maker, call, [view(*slot) for slot in slots])
        for place, output in enumerate(outputs):
            result = view(*recipe.results[place]) if place < len(recipe.results) else None
            if result is None or not result.spec.numel:
                self._set(output.cell, maker.value("empty", "", TensorSpec((0,), output.spec.dtype), []))
            elif result.cell is not output.cell:
                operand = self._read(maker, result)
                alike = operand.spec == operand.value.spec == output.spec and result.cell.storage is None
                self._write(maker, output, operand.value if alike else maker.alias(output.spec, operand))

    def _simple(self, maker: Maker, call: Call, views: list[_CellView]) -> None:
        treatment, name = kinds.treatment_of(call), kinds.bare_name(call.name)
        if treatment == "nothing":
            return
        inputs, outputs = views[: len(call.inputs)], views[len(call.inputs) :]
        if call.overload.endswith("out"):
            inputs = inputs[: -len(outputs)]
        if treatment == "empty" or name in kinds.FILLS or name in kinds.RANDOM:
            inputs = inputs[1:] if name == "fill" else inputs * (name == "bernoulli" and call.name[-1] != "_")
        operands = [
            self._read(maker, each) for each in inputs[name in _OVERWRITERS :] if not each.cell.on_host
        ]
        specs = [each.spec for each in outputs]
        if treatment == "scatter":
            self._scatter(maker, call, operands, outputs[0].cell is inputs[0].cell, outputs[0].cell)
            return
        if treatment == "empty" or not specs[0].numel:
            values = [maker.value("empty", name, spec, []) for spec in specs]
        elif treatment == "gather":
            values = [maker.gather(name, specs[0], operands)]
        elif treatment == "window":
            values = maker.window(name, specs, operands)
        elif treatment == "reduction" and len(operands) == 1:
            values = [maker.reduction(name, spec, operands[0], call.arg(1)) for spec in specs]
        else:
            scalars = tuple(each for each in call.args if not isinstance(each, TensorSpec))
            values = [maker.pointwise(name, spec, operands, (*scalars, call.overload)) for spec in specs]
        for view, value in zip(outputs, values, strict=True):
            self._write(maker, view, value)

    def _scatter(
        self, maker: Maker, call: Call, operands: list[ViewedValue], in_place: bool, cell: _StorageCell
    ) -> None:
        target, (count, adds) = operands[0], scattered(call)
        assert call.outputs
        into = maker.own_copy(target.value) if in_place else maker.copy(maker.alias(call.outputs[0], target))
        edges = [
            each.edge(walks.broadcast(each.spec, *each[1:]))
            if each.spec.numel == count
            else each.anyhow(count)
            for each in operands[1:]
        ]
        self._set(cell, maker.scatter(kinds.bare_name(call.name), into, count, edges, adds))

    def _foreach(self, maker: Maker, call: Call, views: list[_CellView]) -> None:
        """The plain operator on each item of the lists."""
        name, remaining = kinds.bare_name(call.name).removeprefix("_foreach_"), iter(views)
        length, columns = len(call.args[0]), []
        for argument in call.args:
            if isinstance(argument, TensorSpec):
                columns.append([next(remaining)] * length)
            elif isinstance(argument, tuple) and argument and isinstance(argument[0], TensorSpec):
                columns.append([next(remaining) for _ in argument])
        for target, *items in zip(list(remaining) or columns[0], *columns, strict=True):
            read = items[name in ("copy", "zero") :]
            operands = [self._read(maker, each) for each in read if not each.cell.on_host]
            value = Maker(maker.piece, maker.at).pointwise(name, target.spec, operands)
            value.batched = True
            self._write(maker, target, value)

    def _keep_sums(self, at: int) -> None:
        """The log shows the sums that attention's backward call makes for itself just before it."""
        if self._log.calls[(event := self._log.events[at - 1]).call].name == "aten::sum":
            self._leave(self._cell(event.writes[0]))

    def _library(self, maker: Maker, call: Call, views: list[_CellView], event: Event) -> None:
        inputs, outputs = views[: len(call.inputs)], views[len(call.inputs) :]
        if "attention_backward" in call.name:
            self._keep_sums(maker.at)
        operands, piece = [self._read(maker, each) for each in inputs], maker.piece
        changed = {each.cell: place for place, each in enumerate(inputs) if each.cell.storage in event.writes}
        if call.name in products.PRODUCTS and not changed:
            cast = piece.graph.autocast if piece.backward and not event.grad_enabled else None
            values = [products.product(maker, call, operands, self._device, cast)]
        elif call.name in products.CONVOLUTIONS:
            last, gpu = piece.graph in self._channels_last, self._device.backend == "gpu"
            values = products.convolution(maker, call, operands, last, gpu)
        else:
            for place in changed.values():
                operands[place] = operands[place]._replace(value=maker.own_copy(operands[place].value))
            library = maker.library(call, operands)
            values = library.results[:]
            returned = {view.cell: value for view, value in zip(outputs, values, strict=True)}
            for cell, place in changed.items():
                value = returned.get(cell) or maker.result(library, operands[place].spec)
                value.into, value.spec = operands[place].value, operands[place].value.spec
                self._set(cell, value)
        for view, value in zip(outputs, values, strict=True):
            if view.cell not in changed:
                self._set(view.cell, value)
