"""What `bench` and `profile` do alike between their arguments and their cases."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from torchgauge.measure import ref_gate
from torchgauge.workers.handle import refusal
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.bundles import bundle
from torchgauge.workloads.revisions import Refs, Revisions, paired
from torchgauge.workloads.sources import Plan, Source


class Planning:
    """Making this refuses unknown revisions, before any process has started."""

    def __init__(self, source: Source, refs: Refs | None, fail_above: float | None) -> None:
        ref_gate.check(fail_above, refs is not None)
        self._source, self._revisions = source, None if refs is None else Revisions(source, refs)

    def plan(
        self, launcher: Launcher, select: Mapping[str, Any] | None, preset: str | None, seed: int
    ) -> Plan:
        """Of several revisions, the last says which cases there are."""
        if self._revisions is None:
            return launcher.plan(self._source, select, preset, seed)
        sources = self._revisions.check_out(launcher.scratch)
        self._source = [*sources.values()][-1]
        return paired(launcher.plan(self._source, select, preset, seed), sources)

    def digest(self, plan: Plan, ranks: int | None) -> str:
        """Changes with the code, a script's arguments, the revisions and the ranks."""
        code = bundle(self._source, plan.file).digest() if plan.file else self._source.label
        if not (self._source.script or self._revisions or ranks):
            return code
        commits = self._revisions.commits if self._revisions else None
        return hashlib.sha256(repr((code, self._source.script, commits, ranks)).encode()).hexdigest()


def refuse_idle_script(plan: Plan, results: Sequence[ref_gate.Judged]) -> None:
    """A script that fails in every case is bad input, with one message. Otherwise a failure is a row."""
    failures = [each.failure for each in results if each.failure]
    if plan.cases[0].source.script and len(failures) == len(plan.cases):
        raise refusal(failures[0])
