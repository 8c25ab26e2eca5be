"""A step that spans several processes: its time is the slowest rank's, and its answer is every rank's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from torchgauge.measure.checks.witnessed import Snapshot
from torchgauge.measure.measurements import StepFacts, TimedBlock
from torchgauge.workers.group import check_ranks
from torchgauge.workers.launcher import Launcher


@dataclass(frozen=True)
class SlowestRank:
    ranks: int

    def arguments(self, rank: int, request: str, given: tuple[Any, ...]) -> tuple[Any, ...]:
        if request in ("block", "turn"):  # the third is one core to start on
            return given[:2]
        return (f"{given[0]}.{rank}",) if request == "save" and rank else given

    def combine(self, values: Sequence[Any]) -> Any:
        """What has no rule here is the first rank's."""
        match first := values[0]:
            case TimedBlock():
                slowest = max(values, key=lambda each: each.seconds)
                return replace(slowest, compiles=max(each.compiles for each in values))
            case Snapshot():
                return _joined(values)
            case StepFacts():
                return replace(
                    first,
                    notes=first.notes | {"ranks": self.ranks},
                    process_bytes=sum(each.process_bytes for each in values),
                    device_share=max(each.device_share for each in values),
                    gpus=[uuid for each in values for uuid in each.gpus],
                    self_contained=False,
                )
            case int():  # a peak of memory
                return max(each or 0 for each in values)
        return first


def _joined(snapshots: Sequence[Snapshot]) -> Snapshot:
    ranked = [(f" of rank {rank}" if rank else "", each) for rank, each in enumerate(snapshots)]
    return replace(
        snapshots[0],
        seconds=max(each.seconds for each in snapshots),
        outputs=[replace(one, name=one.name + whose) for whose, each in ranked for one in each.outputs],
        scores={name + whose: scores for whose, each in ranked for name, scores in each.scores.items()},
        unreadable=[name + whose for whose, each in ranked for name in each.unreadable],
        draws=next((each.draws for each in snapshots if each.draws), ""),
        peers=[each.parameters for each in snapshots[1:]],
    )


def launcher_for(ranks: int | None, threads: int | None, timeout_s: float | None) -> Launcher:
    """As under torchrun, each of several ranks has one thread unless told otherwise."""
    check_ranks(ranks)
    launcher = Launcher(1 if threads is None and (ranks or 1) > 1 else threads, timeout_s)
    launcher.job = None if ranks is None else SlowestRank(ranks)
    return launcher
