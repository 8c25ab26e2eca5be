"""Running a point's variants again in checking processes, once for each set of conditions."""

import math
from contextlib import suppress
from functools import partial

from torchgauge.measure.checks.witnessed import Conditions, Snapshot
from torchgauge.measure.measurements import Measured
from torchgauge.measure.stage import Stage, ending, width
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip

SEEDED = Conditions()


class Reruns:
    def __init__(self, stage: Stage, cases: list[Measured]) -> None:
        self._stage, self._cases = stage, cases
        self._runs: dict[tuple[int, Conditions], list[list[Snapshot]]] = {}
        self._failed: set[tuple[int, Conditions]] = set()
        # One variant's parameters mean something only beside the other's, so all are watched or none.
        self.trains = any(each.pilot and each.pilot.trains for each in cases)
        reaches = (each.pilot.reach.steps for each in cases if each.pilot and each.pilot.reach)
        self._most_calls = min(reaches, default=math.inf)

    def get(self, variant: int, calls: list[int], conditions: Conditions = SEEDED) -> list[Snapshot] | None:
        """The variant on those calls, or None if it cannot be run that way."""
        key, calls = (variant, conditions), [call for call in calls if call <= self._most_calls]
        for run in self._runs.setdefault(key, []):
            if [each.call for each in run[: len(calls)]] == calls:
                return run[: len(calls)]
        if key not in self._failed:
            with suppress(WorkerError, Skip):
                self._runs[key].append(self._run(variant, calls, conditions))
                return self._runs[key][-1]
        self._failed.add(key)
        return None

    def ahead(self, variant: int, calls: list[int], conditions: Conditions = SEEDED) -> None:
        """Make a run that will be asked for, perhaps beside others. If it fails, it is tried again alone."""
        self.get(variant, calls, conditions)
        self._failed.discard((variant, conditions))

    def together(self, wanted: list[tuple[int, Conditions]], calls: list[int]) -> None:
        pilots = [pilot for variant, _ in wanted if (pilot := self._cases[variant].pilot)]
        if (count := width(self._stage, pilots)) > 1:
            untried = [each for each in wanted if each not in self._runs]
            self._stage.side_by_side(
                [partial(self.ahead, variant, calls, how) for variant, how in untried], count
            )

    def _run(self, variant: int, calls: list[int], conditions: Conditions) -> list[Snapshot]:
        pilot = self._cases[variant].pilot
        assert pilot
        compiled_draws = pilot.facts.compile_requested and any(each.draws for each in pilot.snapshots)
        with ending(
            runner := self._stage.open_witness(variant, conditions, self.trains, compiled_draws)
        ) as witness:
            made, snapshots = 0, []
            most = max(1, int((0.01 if conditions.jitter else 0.1) / pilot.wall_s))
            for call in calls:
                while made < call - 1:  # each request stays short of any timeout
                    witness.advance(size := min(most, call - 1 - made))
                    made += size
                snapshots.append(witness.snapshot(self._stage.folder))
                made += 1
            self._stage.learn_from(runner)
        for each in snapshots:
            each.differentiated = pilot.differentiates
        return snapshots
