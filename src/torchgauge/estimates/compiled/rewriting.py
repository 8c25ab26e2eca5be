"""The log of a step whose marked events are compiled."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from torchgauge.estimates.compiled.assembling import LogAssembler
from torchgauge.estimates.compiled.building import GraphBuilder
from torchgauge.estimates.compiled.doubts import CompilerDoubts
from torchgauge.estimates.compiled.fusion import fuse
from torchgauge.estimates.compiled.lowering import lower
from torchgauge.estimates.compiled.marks import GraphMarks, TracedGraph
from torchgauge.estimates.compiled.ordering import KernelOrder
from torchgauge.estimates.compiled.partition import partition
from torchgauge.estimates.compiled.values import GraphPiece, Value
from torchgauge.estimates.compiled.writing import Draft, Issued, KernelWriter, PlannedBuffer
from torchgauge.records.device import Device
from torchgauge.records.oplog import Call, Event, OpLog, TensorSpec

_COMMUNICATION = ("nccl::", "stream::")
_LARGEST_CONSTANT = 2**10  # elements
_LONGEST_SOFTMAX = 24  # values, with the scale, mask and dropout around it
_STATIC_ROLES = ("parameters", "optimizer_state")


def compiled_log(log: OpLog, marks: GraphMarks, device: Device, doubts: CompilerDoubts) -> OpLog:
    """Also tells `doubts` what it finds on the way."""
    turns = list(_turns(log, marks))
    pieces = [each for each in turns if isinstance(each, GraphPiece)]
    builder = GraphBuilder(log, marks, device)
    for turn in turns:
        for at in range(turn.start, turn.end) if isinstance(turn, GraphPiece) else (turn,):
            if (
                isinstance(turn, GraphPiece)
                and at in marks.events
                and not _stays_as_it_is(log, at, turn.start)
            ):
                builder.add(turn, at)
            else:
                builder.pass_by(log.events[at])
    builder.finish(pieces)
    if any(_is_attention(value) for piece in pieces for value in piece.values):
        doubts.unheeded.add("that Inductor may fuse attention that is written out as products and a softmax")
    partition(pieces, log)
    doubts.graphs = len({piece.graph for piece in pieces if piece.values})
    return _Rewriter(log, marks, device, doubts, pieces).run(turns)


def _turns(log: OpLog, marks: GraphMarks) -> Iterator[GraphPiece | int]:
    """The pieces, and between them the events that run as they are.

    A compiled backward pass returns all its gradients at once, so their accumulation and hooks wait for it.
    """
    piece, waiting = None, list[int]()
    for at, event in enumerate(log.events):
        mark = marks.events.get(at)
        if mark is None or _stays_as_it_is(log, at, piece.start if piece else at):
            waits = mark is None and event.phase == "backward" and not _communicates(log, event)
            if piece and piece.backward and waits:
                waiting.append(at)
                continue
        elif piece and (piece.graph, piece.backward) == mark[:2]:
            piece.deferred += waiting
            piece.end, waiting = at + 1, []
            continue
        if piece:
            yield piece
            yield from waiting
        piece, waiting = None, []
        if mark is None or _stays_as_it_is(log, at, at):
            yield at
        else:
            piece = GraphPiece(
                mark.graph, mark.backward, not mark.backward and event.phase == "backward", at, at + 1
            )
    if piece:
        yield piece
        yield from waiting


def _communicates(log: OpLog, event: Event) -> bool:
    return bool(event.stream) or log.calls[event.call].name.startswith(_COMMUNICATION)


def _stays_as_it_is(log: OpLog, at: int, start: int) -> bool:
    """Whether a marked event is one that no kernel can move across. Its piece began at `start`."""
    event = log.events[at]
    call = log.calls[event.call]
    described = len(event.operands) == len(call.inputs) + len(call.outputs or ())
    if _communicates(log, event) or None in event.operands or not described:
        return True
    if call.place == "device" or call.tag == "view":
        return False
    # Python's numbers and lists become constants of the graph.
    small = all(spec.numel <= _LARGEST_CONSTANT for spec in (*call.inputs, *(call.outputs or ())))
    sources = [log.storages[each] for each in event.reads]
    return not small or (
        call.place == "transfer" and any(not each.on_host or each.born < start for each in sources)
    )


def _is_attention(value: Value) -> bool:
    """Whether this is a product of softmaxed scores, which are only scaled and masked by addition before."""
    if value.name != "bmm" or value.kind != "library" or value.piece.backward:
        return False
    names, scores = set[str](), value.edges[0].value
    for _ in range(_LONGEST_SOFTMAX):
        if scores.kind not in ("pointwise", "alias") or not scores.edges:
            break
        names.add(scores.name)
        # The scores are the largest operand of each step, and older than a dropout's mask.
        scores = max((edge.value for edge in scores.edges), key=lambda each: (each.nbytes, -each.serial))
    return scores.name == "bmm" and "exp" in names and "where" not in names


class _Rewriter:
    def __init__(
        self, log: OpLog, marks: GraphMarks, device: Device, doubts: CompilerDoubts, pieces: list[GraphPiece]
    ) -> None:
        self._log, self._marks, self._device = log, marks, device
        self._writer, self._assembler = KernelWriter(log, device.backend == "gpu"), LogAssembler(log)
        self._backward_pieces = Counter(piece.graph for piece in pieces if piece.backward)
        self._replayed = {piece.graph for piece in pieces if piece.graph.replayed}
        self._in_pool = {
            value.home
            for piece in pieces
            if piece.graph.replayed
            for value in piece.values
            if _is_new(value, log)
        }
        for piece in pieces:
            if piece.graph in self._replayed and not piece.backward and self._changes_an_input(piece):
                self._replayed.remove(piece.graph)
                doubts.not_replayed.add("it changes one of its inputs in place")
        for at, mark in marks.events.items():
            event = log.events[at]
            if (
                mark.graph.replayed
                and log.calls[event.call].place != "device"
                and _stays_as_it_is(log, at, -1)
            ):
                doubts.not_replayed.add("it works on CPU tensors")
        self._with_gradient = _used_with_gradients(log, marks)

    def run(self, turns: list[GraphPiece | int]) -> OpLog:
        running = None
        for turn in turns:
            if isinstance(turn, GraphPiece):
                key = turn.graph, turn.backward
                self._assembler.add_piece(turn, self._drafts(turn, key != running))
                running = key if turn.values else running
            elif mark := self._marks.events.get(turn):
                event = self._log.events[turn]
                on_device = self._log.calls[event.call].place == "device"
                issued = self._issued(mark.graph) if on_device else "compiled"
                self._assembler.add_event(turn, replace(event, issued=issued, entered=0, nodes=0))
            else:
                self._assembler.add_event(turn, self._log.events[turn])
                running = None
        return self._assembler.finish()

    def _issued(self, graph: TracedGraph) -> Issued:
        return "graph" if graph in self._replayed else "compiled"

    def _drafts(self, piece: GraphPiece, enters: bool) -> list[Draft]:
        writer, issued = self._writer, self._issued(piece.graph)
        schedule = KernelOrder(fuse(lower(piece, self._device)))
        kernels = writer.kernels(piece, schedule, issued, self._backward_pieces[piece.graph] == 1)
        if not kernels:
            return []
        entry = [*self._staging(piece), writer.region(piece, issued)] if enters else []
        zeros = self._zero_gradients(piece, kernels) if enters and piece.backward else []
        return zeros + entry + writer.seeds(piece, issued) + kernels

    def _moves(self, storage: int | None) -> bool:
        """Whether the storage may be at another address each time."""
        if storage is None or storage in self._marks.static or storage in self._in_pool:
            return False
        return (
            self._log.storages[storage].role not in _STATIC_ROLES and not self._log.storages[storage].on_host
        )

    def _changes_an_input(self, piece: GraphPiece) -> bool:
        changed = (each for each in piece.values if each.kind != "input" and not _is_new(each, self._log))
        return any(self._moves(each.home) for each in changed)

    def _staging(self, piece: GraphPiece) -> list[Draft]:
        """A CUDA graph reads fixed addresses, so its other inputs are first copied there."""
        moving = [value for value in piece.values if value.kind == "input" and self._moves(value.home)]
        if piece.graph not in self._replayed or not moving:
            return []
        specs = tuple(TensorSpec((value.spec.numel,), value.spec.dtype) for value in moving)
        call = Call("inductor::pointwise", (*specs, sum(spec.numel for spec in specs)), specs, "copy")
        copies = [PlannedBuffer(spec, piece.start) for spec in specs]
        like = self._writer.like(piece, piece.start, "compiled")
        return [Draft(like, call, list(map(self._writer.buffer, moving)), copies)]

    def _zero_gradients(self, piece: GraphPiece, kernels: list[Draft]) -> list[Draft]:
        """A result that the loss does not use, such as the logits beside it, gets a gradient of zeros.

        The first kernel that writes a gradient of that size adds it.
        """
        given = {each.spec.numel for each in piece.values if each.kind == "input" and not each.source}
        drafts = []
        for storage in sorted(piece.graph.differentiable - self._with_gradient):
            result = piece.graph.results[storage]
            if result.numel in given or self._log.storages[storage].born not in self._marks.events:
                continue
            zeros = PlannedBuffer(TensorSpec(result.shape, result.dtype), piece.start)
            call = Call("aten::zeros", (zeros.spec.shape,), (zeros.spec,))
            drafts.append(Draft(self._writer.like(piece, piece.start, "eager"), call, [], [zeros]))
            for place, draft in enumerate(kernels):
                sizes = [each.numel for each in draft.call.outputs or ()]
                if draft.call.name.startswith("inductor::") and result.numel in sizes:
                    call = replace(draft.call, args=(zeros.spec, *draft.call.args))
                    kernels[place] = draft._replace(call=call, inputs=[zeros, *draft.inputs])
                    break
        return drafts


def _is_new(value: Value, log: OpLog) -> bool:
    """Whether the value is left in a storage that its piece makes."""
    return (
        value.kind != "input"
        and value.home is not None
        and log.storages[value.home].born >= value.piece.start
    )


def _used_with_gradients(log: OpLog, marks: GraphMarks) -> set[int]:
    """The storages that code outside their own graph computes on while autograd records."""

    def graph_at(at: int) -> TracedGraph | None:
        return marks.events[at].graph if at in marks.events else None

    return {
        storage
        for at, event in enumerate(log.events)
        if event.grad_enabled and any("float" in each.dtype for each in log.calls[event.call].outputs or ())
        for storage in event.reads
        if graph_at(at) is not graph_at(log.storages[storage].born)
    }
