"""Running a point's variants again in checking processes, once for each set of conditions."""

from contextlib import suppress

from torchgauge.measure.checks.witnessed import Conditions, Snapshot
from torchgauge.measure.measurements import Measured
from torchgauge.measure.stage import Stage, ending
from torchgauge.workers.handle import WorkerError
from torchgauge.workloads import Skip

SEEDED = Conditions()


class Reruns:
    def __init__(self, stage: Stage, cases: list[Measured]) -> None:
        self._stage, self._cases = stage, cases
        self._runs: dict[tuple[int, Conditions], list[list[Snapshot]]] = {}
        self._failed: set[tuple[int, Conditions]] = set()
        # One variant's parameters mean something only beside the other's, so all are watched or none.
        self.trains = any(each.pilot and each.pilot.facts.trains for each in cases)

    def get(self, variant: int, calls: list[int], conditions: Conditions = SEEDED) -> list[Snapshot] | None:
        """The variant on those calls, or None if it cannot be run that way."""
        key = variant, conditions
        for run in self._runs.setdefault(key, []):
            if [each.call for each in run[: len(calls)]] == calls:
                return run[: len(calls)]
        if key not in self._failed:
            with suppress(WorkerError, Skip):
                self._runs[key].append(self._run(variant, calls, conditions))
                return self._runs[key][-1]
        self._failed.add(key)
        return None

    def _run(self, variant: int, calls: list[int], conditions: Conditions) -> list[Snapshot]:
        pilot = self._cases[variant].pilot
        assert pilot
        compiled_draws = pilot.facts.compile_requested and any(each.draws for each in pilot.snapshots)
        with ending(self._stage.open_witness(variant, conditions, self.trains, compiled_draws)) as runner:
            made, snapshots = 0, []
            most = max(1, int((0.01 if conditions.jitter else 0.1) / pilot.wall_s))
            for call in calls:
                while made < call - 1:  # each request stays short of any timeout
                    runner.ask("advance", size := min(most, call - 1 - made))
                    made += size
                snapshots.append(runner.ask("snapshot", self._stage.folder))
                made += 1
            self._stage.learn_from(runner)
        return snapshots
