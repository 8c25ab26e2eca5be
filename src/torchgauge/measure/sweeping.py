"""The one loop over a target's points, which keeps the record saved and the caller informed."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torchgauge.measure.stage import Progress
from torchgauge.records.base import Record, name_labels
from torchgauge.workloads.sources import Case

Report = Callable[[str, float], None]
Kept = TypeVar("Kept", bound=Record)


class Sweep(Generic[Kept]):
    """Fills a record's `results`, for `total` points of which `left` are still to come."""

    def __init__(
        self,
        record: Kept,
        total: int,
        left: int,
        save: str | os.PathLike[str] | None,
        progress: Report | None,
        on_point: Callable[[Kept], None] | None,
    ) -> None:
        self.record, self._total, self._left, self._save, self._on_point = record, total, left, save, on_point
        self._progress = progress or (lambda what, done: None)
        record.complete = not left

    def run(
        self, points: Sequence[list[Case]], measure: Callable[[list[Case], Progress], Iterable[Any]]
    ) -> Kept:
        for cases in points:
            labels = cases[0].point | (cases[0].variant if len(cases) == 1 else {})  # a case may come alone
            what = f"{cases[0].workload} {name_labels(labels)}".strip()

            def report(done: float, what: str = what) -> None:
                self.report(what, done)

            report(0.0)
            self.add(list(measure(cases, report)))
        return self.record

    def report(self, what: str, done: float) -> None:
        self._progress(what, 1 - (self._left - done) / self._total)

    def add(self, results: list[Any]) -> None:
        """One point's results. With none, the record is only saved."""
        self._left -= bool(results)
        self.record.complete = not self._left
        self._merge(results)
        try:
            if self._save is not None:
                self.record.save(self._save)
        finally:  # after a full disk, the caller's copy is the only one
            if self._on_point:
                self._on_point(self.record)

    def _merge(self, results: list[Any]) -> None:
        self.record.results += results  # type: ignore[attr-defined]
