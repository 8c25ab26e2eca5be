"""Putting a rewritten log together: new numbers for events and calls, and new lives for storages."""

from msgspec.structs import replace

from torchgauge.estimates.compiled.values import GraphPiece
from torchgauge.estimates.compiled.writing import Draft, PlannedBuffer
from torchgauge.records.oplog import Allocation, Call, Event, MemoryRole, OpLog, item_bytes

_SMALLEST_TRACKED_READ = 16384

# By event, its piece and where that starts and ends in the new log.
PieceSpans = dict[int, tuple[GraphPiece, int, int]]


class LogAssembler:
    """Storages keep their indices. Those that fusion has done away with are left with no bytes."""

    def __init__(self, log: OpLog) -> None:
        self._log = log
        self._rows: list[Event | Draft] = []
        self._places: dict[int, int] = {}  # of the events that were kept
        self._pieces: PieceSpans = {}  # by eager event

    def add_event(self, at: int, event: Event) -> None:
        self._places[at] = len(self._rows)
        self._rows.append(event)

    def add_piece(self, piece: GraphPiece, drafts: list[Draft]) -> None:
        span = piece, len(self._rows), len(self._rows) + len(drafts)
        self._pieces.update(dict.fromkeys(range(piece.start, piece.end), span))
        self._rows += drafts
        for at in piece.deferred:
            self.add_event(at, self._log.events[at])

    def finish(self) -> OpLog:
        log, calls = self._log, dict[Call, int]()
        buffers = self._number_buffers()
        events = [self._event(row, calls) for row in self._rows]
        uses: dict[int, list[int]] = {}
        for at, event in enumerate(events):
            for storage in event.operands:
                if storage is not None:
                    uses.setdefault(storage, []).append(at)
        spans = {at: span for span in set(self._pieces.values()) for at in range(*span[1:])}
        storages = [
            self._relived(each, buffers.get(storage), uses.get(storage, []), spans)
            for storage, each in enumerate(log.storages)
        ]
        for storage in range(len(log.storages), max(buffers, default=0) + 1):
            storages.append(self._made(buffers[storage], uses, events, spans))
        _set_ages(events, list(calls))
        declared = {calls[log.calls[at]]: cost for at, cost in log.declared.items() if log.calls[at] in calls}
        return replace(
            log, calls=list(calls), events=events, storages=storages, declared=declared, uncompiled=log
        )

    def _number_buffers(self) -> dict[int, PlannedBuffer]:
        """By storage, the first buffer that is there."""
        buffers: dict[int, PlannedBuffer] = {}
        following = len(self._log.storages)
        for row in self._rows:
            for buffer in (*row.inputs, *row.outputs, *row.changed) if isinstance(row, Draft) else ():
                if buffer.storage is None:
                    buffer.storage, following = following, following + 1
                buffers.setdefault(buffer.storage, buffer)
        return buffers

    def _event(self, row: Event | Draft, calls: dict[Call, int]) -> Event:
        if isinstance(row, Event):
            return replace(row, call=calls.setdefault(self._log.calls[row.call], len(calls)))
        inputs, outputs, changed = (
            [each.storage for each in side if each.storage is not None] for side in row[2:]
        )
        return replace(
            row.like,
            call=calls.setdefault(row.call, len(calls)),
            operands=(*inputs, *outputs),
            reads=() if row.call.name == "inductor::region" else tuple(dict.fromkeys(inputs)),
            writes=tuple(dict.fromkeys(outputs + changed)),
        )

    def _relived(
        self, old: Allocation, buffer: PlannedBuffer | None, uses: list[int],
        spans: PieceSpans,
    ) -> Allocation:  # fmt: skip
        born, died = self._birth(old.born, uses), self._death(old.died, uses, spans)
        if old.born in self._pieces and old.born not in self._places:
            if not uses and old.died <= len(self._log.events):
                return replace(old, nbytes=0, born=born, died=born)
            if buffer:  # A padded product is a little larger.
                old = replace(old, nbytes=max(old.nbytes, _nbytes(buffer)))
        return replace(old, born=born, died=max(died, born, uses[-1] + 1 if uses else 0))

    def _birth(self, born: int, uses: list[int]) -> int:
        if born < 0:
            return born
        if born in self._places or born not in self._pieces:
            return min([self._places.get(born, len(self._rows)), *uses[:1]])
        return uses[0] if uses else self._pieces[born][1]

    def _death(self, died: int, uses: list[int], spans: PieceSpans) -> int:
        if died > len(self._log.events):
            return len(self._rows) + 1
        if died - 1 not in self._pieces:
            return self._places.get(died - 1, -1) + 1
        piece, start, end = self._pieces[died - 1]
        if not piece.backward:
            return end  # The caller holds a graph's arguments until it returns.
        forward = [spans[at][2] for at in uses if at in spans and not spans[at][0].backward]
        # The engine holds incoming gradients likewise, while a saved tensor goes with its last use.
        incoming = bool(uses) and uses[0] < start and any(start <= at < end for at in uses)
        return max(forward) if forward else end if incoming else 0

    def _made(
        self, buffer: PlannedBuffer, uses: dict[int, list[int]], events: list[Event], spans: PieceSpans
    ) -> Allocation:
        assert buffer.storage is not None
        born, died, origin = (
            uses[buffer.storage][0],
            uses[buffer.storage][-1] + 1,
            self._log.events[buffer.at],
        )
        if events[born].issued == "eager":  # zeros, as an incoming gradient
            died = spans[born][2]
        elif buffer.heir and buffer.heir.storage is not None:
            died = max(died, uses[buffer.heir.storage][0])
        role: MemoryRole = "activations" if buffer.saved else "temporaries"
        return Allocation(
            _nbytes(buffer), role, born, died, spec=buffer.spec, module=origin.module, line=origin.line
        )


def _nbytes(buffer: PlannedBuffer) -> int:
    return buffer.spec.numel * item_bytes(buffer.spec.dtype)


def _set_ages(events: list[Event], calls: list[Call]) -> None:
    """Work out again how much other memory is touched between two uses of each storage."""
    touched, last = 0, dict[int | None, int]()
    for event in events * 2:  # The step finds the caches as the step before it left them.
        call = calls[event.call]
        if not (event.reads or event.writes):
            event.ages = ()
            continue
        pairs = list(zip((*call.inputs, *(call.outputs or ())), event.operands, strict=False))
        event.ages = tuple(
            (spec.nbytes, touched - last.get(storage, 0))
            for spec, storage in pairs[: len(call.inputs)]
            if spec.nbytes >= _SMALLEST_TRACKED_READ and storage in event.reads
        )
        for spec, storage in pairs:
            touched += spec.nbytes
            last[storage] = touched
