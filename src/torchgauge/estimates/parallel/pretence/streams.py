"""CUDA's streams and events, as marks in the log."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self
from unittest import mock

import torch

from torchgauge._torch import distributed
from torchgauge._torch.fakes import unwatched
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.estimates.parallel.schedule import CALLBACK_STREAM, HOST_WAIT, RECORD, SUBCLASS_WORK, WAIT
from torchgauge.records.oplog import Call


class Marker:
    """Logs what a rank does besides running operators."""

    def __init__(self, ledger: Ledger, operators: Operators) -> None:
        self.ledger, self._operators = ledger, operators
        self.numbers = itertools.count(CALLBACK_STREAM + 1)  # for streams and marks alike
        self._wrapped = 0

    def log(
        self, call: Call, mark: int, reads: Sequence[torch.Tensor] = (), writes: Sequence[torch.Tensor] = ()
    ) -> int:
        count, self._wrapped = self._operators.wrapped - self._wrapped, self._operators.wrapped
        with unwatched():
            if count:
                self._operators.mark(Call(SUBCLASS_WORK, (count,)))
            if event := self._operators.mark(call, reads, writes):
                event.mark = mark
        return mark

    def begin_step(self) -> None:
        self._wrapped = self._operators.wrapped

    @contextlib.contextmanager
    def on(self, stream: int) -> Iterator[None]:
        before, self.ledger.stream = self.ledger.stream, stream
        try:
            yield
        finally:
            self.ledger.stream = before


class _MarkedEvent:
    marker: Marker

    def __init__(self, *_: Any, **__: Any) -> None:
        self.mark = 0

    def record(self, stream: Any = None) -> None:
        with self.marker.on(_number(stream, self.marker)):
            self.mark = self.marker.log(RECORD, next(self.marker.numbers))

    def wait(self, stream: Any = None) -> None:
        with self.marker.on(_number(stream, self.marker)):
            self.marker.log(WAIT, self.mark)

    def synchronize(self) -> None:
        if self.mark:
            self.marker.log(HOST_WAIT, self.mark)

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1.0


class _MarkedStream:
    marker: Marker
    device, device_index, priority = torch.device("cuda", 0), 0, 0

    def __init__(self, *_: Any, stream_id: int | None = None, **__: Any) -> None:
        self.stream_id = self.cuda_stream = next(self.marker.numbers) if stream_id is None else stream_id
        self._before: list[int] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _MarkedStream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> Self:
        self._before.append(self.marker.ledger.stream)
        self.marker.ledger.stream = self.stream_id
        return self

    def __exit__(self, *_: object) -> None:
        self.marker.ledger.stream = self._before.pop()

    def record_event(self, event: Any = None) -> Any:
        event = event or torch.cuda.Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


def _number(stream: Any, marker: Marker) -> int:
    """A stream that predates the process group counts as the default one."""
    if stream is None:
        return marker.ledger.stream
    return stream.stream_id if isinstance(stream, _MarkedStream) else 0


@contextlib.contextmanager
def marked_streams(marker: Marker) -> Iterator[None]:
    stream = type("Stream", (_MarkedStream,), {"marker": marker})

    def number(chosen: Any) -> int:
        return _number(chosen, marker)

    def callback(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return marker.on(CALLBACK_STREAM)(run)

    shared: dict[str, Any] = {
        "current_stream": lambda *_, **__: stream(stream_id=marker.ledger.stream),
        "set_stream": lambda chosen: setattr(marker.ledger, "stream", number(chosen)),
        "synchronize": lambda *_, **__: marker.log(HOST_WAIT, 0) or None,
    }
    with (
        mock.patch.multiple(
            torch.cuda,
            Stream=stream,
            Event=type("Event", (_MarkedEvent,), {"marker": marker}),
            stream=lambda chosen: marker.on(number(chosen)),
            default_stream=lambda *_, **__: stream(stream_id=0),
            **shared,
        ),
        mock.patch.multiple(torch.accelerator, **shared),
        distributed.around_callbacks(callback),
    ):
        yield
