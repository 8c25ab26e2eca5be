"""Which operator of a log uses what another one wrote."""

from collections import defaultdict

from torchgauge.records.oplog import Event, OpLog


class Dataflow:
    """Events and storages go by their indices in the log.

    Values are followed by storage, not by element. So a reader depends on every write since the last one
    that covered the whole storage, even on a write to another slice of it.

    Attributes:
        producers: For each event and each storage that it reads, the events that wrote what is there, in
            order. There are none for what the step found, such as parameters.
        consumers: For each event, the events that read what it wrote, in order.
    """

    def __init__(self, log: OpLog) -> None:
        self._log = log
        self.producers: list[dict[int, tuple[int, ...]]] = []
        self.consumers: list[list[int]] = [[] for _ in log.events]
        writers: defaultdict[int, tuple[int, ...]] = defaultdict(tuple)
        for at, event in enumerate(log.events):
            self.producers.append({storage: writers[storage] for storage in event.reads})
            for producer in set().union(*self.producers[at].values()):
                self.consumers[producer].append(at)
            whole = self._covered(event) if event.writes else set()
            for storage in event.writes:
                writers[storage] = (at,) if storage in whole else (*writers[storage], at)

    def saved_for_backward(self) -> set[int]:
        """The storages that a forward operator wrote and a backward pass reads, the loss's gradient too."""
        events = self._log.events
        return {
            storage
            for event, producers in zip(events, self.producers, strict=True)
            if event.phase == "backward"
            for storage, writers in producers.items()
            if any(events[at].phase == "forward" for at in writers)
        }

    def _covered(self, event: Event) -> set[int]:
        """The storages that the event writes, less those of which it takes only a slice."""
        call, storages = self._log.calls[event.call], self._log.storages
        operands = zip(event.operands, (*call.inputs, *(call.outputs or ())), strict=True)
        return set(event.writes) - {
            at for at, spec in operands if at is not None and spec.nbytes < storages[at].nbytes
        }
