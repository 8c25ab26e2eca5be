"""Tuning one point, from its baseline to its result."""

import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from torchgauge import units
from torchgauge.records import transforms as kinds
from torchgauge.records.bench import Interval
from torchgauge.records.findings import Code, Finding
from torchgauge.records.tune import Best, Tried, Tuned
from torchgauge.tuning.fitting import Fitting
from torchgauge.tuning.judging import Candidate, Confirmed, Judge
from torchgauge.tuning.moves import Moves, moves_for
from torchgauge.tuning.planning import every_block
from torchgauge.tuning.search import Search
from torchgauge.tuning.survey import Survey, models_in
from torchgauge.workloads import recipes
from torchgauge.workloads.sources import Case

# What a race of two rounds can be off by, beyond what its own samples show.
_ROUGHNESS = 1.15


class Tuner:
    """After an interrupt of `run`, `result` still gives the best so far."""

    def __init__(
        self,
        judge: Judge,
        case: Case,
        limit: int | None,
        exact: bool,
        cores: int,
        report: Callable[[str], None],
    ) -> None:
        self._judge, self._case, self._exact, self._cores = judge, case, exact, cores
        self._search = Search(judge, Candidate(()), limit, report)
        self._began, self._moves = time.monotonic(), Moves()
        self._survey: Survey | None = None
        self._fitting: Fitting | None = None
        self._confirmed: Confirmed | None = None
        self._findings: list[Finding] = []

    def run(self) -> None:
        judge = self._judge
        self._search.report("watching the baseline")
        self._survey = judge.start(self._search.baseline) or self._start_with_checkpoints()
        if not (survey := self._survey):
            return
        search = self._search
        self._moves = moves = moves_for(survey, self._exact, self._cores, judge.runs)
        judge.peak(search.baseline)
        search.switches(moves)
        self._fitting = Fitting(search, survey)
        self._fitting.run()
        self._fitting.reconsider()
        search.compilers(moves)
        self._fitting.reconsider()
        held = {type(each) for each in search.best.transforms if each not in search.baseline.transforms}
        if held >= {kinds.Compiling, kinds.Checkpointing}:
            search.prune(kinds.Checkpointing)

        search.report("measuring the result again" if judge.runs else "estimating the result")
        self._confirmed = self._confirm()

    def result(self) -> Tuned:
        search, case, confirmed = self._search, self._case, self._confirmed
        baseline, winner = search.baseline, search.best
        result = Tuned(
            workload=case.workload, point=case.point, variant=case.variant, limit_bytes=search.limit
        )
        result.elapsed_s = time.monotonic() - self._began
        if not self._survey:
            result.status = "skipped" if baseline.fault == "not_tried" else "failed"
            result.findings = baseline.findings or [_no_baseline(baseline)]
            return result
        rough = winner.screened or 1.0
        spread = _ROUGHNESS if winner is not baseline else 1.0
        result.best = best = Best(
            changes=winner.changes,
            code=recipes.code(
                [_named(c, self._survey) for c in winner.transforms], self._survey.device, case.source.text
            ),
            speedup=confirmed.speedup if confirmed else Interval(rough, rough / spread, rough * spread),
            peak_bytes=winner.peak_bytes,
            gains=[search.gains.get(each) for each in winner.transforms],
        )
        if search.limit is not None and winner.peak_bytes is not None:
            best.fits = winner.peak_bytes <= search.limit
        if confirmed:
            result.step_s = confirmed.baseline_s
            best.step_s = confirmed.baseline_s and confirmed.baseline_s / confirmed.speedup.value
            best.output_error, best.break_even_calls = confirmed.output_error, confirmed.break_even_calls
        result.peak_bytes = baseline.peak_bytes
        result.curve = self._fitting.curve if self._fitting else []
        result.tried = [*map(self._row, filter(self._was_tried, search.candidates.values()))] + [
            Tried(changes=[what], fate="not_tried", reason=why) for what, why in self._moves.left_out.items()
        ]
        result.findings = [*self._notes(result), *self._findings, *(confirmed.findings if confirmed else ())]
        return result

    def _confirm(self) -> Confirmed | None:
        judge, search = self._judge, self._search
        while (winner := search.best) is not search.baseline:
            judge.peak(winner)
            if not (confirmed := judge.confirm(winner)):
                winner.fault = winner.fault or "failed"
                if judge.spare_s() > 0 or not search.fits(search.baseline):
                    search.retreat()
                    continue
            elif confirmed.faster or self._saves_memory(winner):
                return confirmed
            else:
                winner.refuse("not_repeated", f"measured again, it gave {_range(confirmed.speedup)}")
            search.best = search.baseline
        return judge.confirm(search.baseline)

    def _saves_memory(self, winner: Candidate) -> bool:
        """Whether the limit calls for it, however slow it is."""
        search = self._search
        if search.fits(search.baseline) or winner.peak_bytes is None:
            return False
        return search.fits(winner) or winner.peak_bytes < 0.99 * (search.baseline.peak_bytes or 0)

    def _start_with_checkpoints(self) -> Survey | None:
        """A step that runs out of memory is held against itself with every block checkpointed."""
        judge, old = self._judge, self._search
        if old.baseline.fault != "out_of_memory" or not (log := judge.log(old.baseline)):
            return None
        if not (whole := every_block(models_in(log))) or not (
            survey := judge.start(baseline := Candidate((whole,)))
        ):
            return None
        self._search = Search(judge, baseline, old.limit, old.report)
        self._search.candidates[()] = old.baseline
        message = "The step runs out of memory as it is, so it was compared with every block checkpointed."
        self._findings.append(Code.BASELINE_CHECKPOINTED.warning(message, ""))
        return survey

    def _was_tried(self, each: Candidate) -> bool:
        return bool(each.fault or each.screened or each.peak_bytes)

    def _row(self, each: Candidate) -> Tried:
        won = each is self._search.best
        return Tried(
            changes=each.changes,
            fate="best" if won else each.fault or each.fate,
            reason="" if won else each.reason,
            screened=each.screened,
            peak_bytes=each.peak_bytes,
        )

    def _notes(self, result: Tuned) -> Iterator[Finding]:
        best, winner = result.best, self._search.best
        late = sum(each.fate == "out_of_time" for each in result.tried)
        if best.fits is None and result.limit_bytes is not None and self._confirmed:
            yield Code.NO_PEAK_MEMORY.error(
                f"The peak is not known, so the step may not fit in {units.size(result.limit_bytes)}.",
                "`torchgauge bench` says why. If it gives a peak, raise --time.",
            )
        if best.fits is False:
            tried = " that there was time to try" * bool(late or not self._confirmed)
            holders = list(self._fitting.holders.items() if self._fitting else ())[:3]
            held = ", ".join(f"{role.replace('_', ' ')} {units.size(size)}" for role, size in holders)
            yield Code.OVER_LIMIT.error(
                f"Nothing{tried} fits in {units.size(result.limit_bytes or 0)}. The least is "
                f"{units.size(best.peak_bytes or 0)}{f', held by {held}' * bool(held)}.",
                "Use a smaller batch with accumulation, a leaner optimizer, or several GPUs.",
                dict(holders),
            )
        if not self._confirmed:
            yield Code.TUNING_INTERRUPTED.warning(
                "The search was interrupted. Its best so far is checked, but its speed-up is rough.",
                "Paste the lines, and compare with `torchgauge bench`.",
            )
        if late:
            yield Code.OUT_OF_TIME.warning(
                f"The time ran out before {late} of the candidates could be judged.",
                "Raise --time. Compiled code is kept on disk, so a second run gets further.",
            )
        if not self._judge.runs:
            yield Code.ONLY_ESTIMATED.warning(
                f"Nothing ran on the {self._judge.device.name}: neither speed nor answers were checked.",
                "Run `torchgauge tune --device cuda` on that GPU before you rely on this.",
            )
        if lossy := [c for c in winner.transforms if isinstance(c, kinds.Autocasting | kinds.Tf32)]:
            moved = best.output_error
            by = "" if moved is None else f" Outputs moved by {moved:.2g} of their scale."
            yield Code.PRECISION_LOWERED.info(
                f"Precision is lower with {' and '.join(map(recipes.phrase, lossy))}.{by}",
                "A few steps cannot show what that does to a long run. --exact leaves such changes out.",
                {"output_error": moved},
            )
        if self._fitting and any(isinstance(c, kinds.Checkpointing) for c in winner.transforms):
            yield from self._fitting.findings


def _named(change: kinds.Transform, survey: Survey) -> kinds.Transform:
    """With the user's variables, which a change that was planned before the survey lacks."""
    if not isinstance(change, kinds.OnModels):
        return change

    def named(place: kinds.Place) -> kinds.Place:
        same = [m.place for m in survey.models if (m.place.root, m.place.path) == (place.root, place.path)]
        return replace(place, variable=same[0].variable) if len(same) == 1 else place

    return replace(change, places=tuple(map(named, change.places)))


def _no_baseline(baseline: Candidate) -> Finding:
    if baseline.fault == "not_tried":
        return Code.SKIPPED.info(baseline.reason, "")
    if baseline.fault == "out_of_time":
        return Code.OUT_OF_TIME.error(
            "The time ran out before the baseline had been measured.", "Raise --time."
        )
    return Code.TUNING_INTERRUPTED.warning(
        "The search was interrupted before the baseline had been measured.", ""
    )


def _range(speedup: Interval) -> str:
    return f"{speedup.value:.2f} times the speed ({speedup.low:.2f} to {speedup.high:.2f})"
