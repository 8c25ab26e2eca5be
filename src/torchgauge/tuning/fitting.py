"""Bringing the peak within a limit: plan checkpoints from the log, and confirm each plan."""

from torchgauge import units
from torchgauge.records.findings import Code, Finding
from torchgauge.records.transforms import Checkpointing
from torchgauge.records.tune import Tradeoff
from torchgauge.tuning.judging import Candidate
from torchgauge.tuning.planning import Planner, every_block
from torchgauge.tuning.search import Search
from torchgauge.tuning.survey import Survey
from torchgauge.workloads import recipes

_MOST_TRIES = 4
_CURVE_SHARES = (2 / 3, 1 / 3, 0.0)


class Fitting:
    """`curve` has the plans that were timed, and `holders` what is alive at the least peak, by role."""

    def __init__(self, search: Search, survey: Survey) -> None:
        self._search, self._survey, self._judge = search, survey, search.judge
        self.curve: list[Tradeoff] = []
        self.holders: dict[str, int] = {}
        self.findings: list[Finding] = []

    def run(self) -> None:
        search, plain = self._search, self._search.candidate(drop=Checkpointing)
        if search.limit is None or (plain is search.best and search.fits(plain)):
            return
        search.report("planning checkpoints")
        plans = self._planned(plain, search.limit)
        if self._survey.trains and (whole := every_block(self._survey.models)):
            plans.append(search.candidate([whole]))
        plans = self._with_peaks(plans)
        leader, gains = search.best, search.race(plans)
        speeds = {leader: 1.0} | {each: gain.value for each, gain in gains.items()}
        self.curve = sorted(
            (
                Tradeoff(_plan_of(each), peak, speeds.get(plain, 1.0) / speed)
                for each, speed in speeds.items()
                if (peak := self._judge.peak(each))
            ),
            key=lambda each: -each.peak_bytes,
        )
        # The cheapest by plan comes first. A race this short overrules that only by a clear margin.
        # One that there was no time to race may still be the answer.
        sound = [each for each in plans if each.fault in (None, "out_of_time")]
        fitting = [each for each in sound if search.fits(each)]
        if fitting and (first := gains.get(fitting[0])):
            quicker = [each for each in fitting if each in gains and gains[each].low > first.high]
            fitting = [*sorted(quicker, key=lambda each: -gains[each].value), *fitting]
        lower = [each for each in sound if (each.peak_bytes or 0) < (leader.peak_bytes or float("inf"))]
        for each in [*fitting, *sorted(lower, key=lambda each: each.peak_bytes or 0)]:
            if each is leader or self._judge.approve(each):
                self._adopt(each, speeds.get(each))
                break
        for each in plans:
            if not search.fits(each) and each is not search.best and not each.fault:
                each.fate, each.reason = "over_limit", f"its peak is {units.size(each.peak_bytes or 0)}"

    def _with_peaks(self, plans: list[Candidate]) -> list[Candidate]:
        """Once one fits, the others only draw the curve, which is not worth the winner's time."""
        known: list[Candidate] = []
        for each in dict.fromkeys(plans):
            wanted = each.peak_bytes or self._judge.spare_s() > 0 or not any(map(self._search.fits, known))
            if wanted and self._judge.peak(each):
                known.append(each)
        return known

    def _adopt(self, plan: Candidate, speed: float | None) -> None:
        search, plan.fault = self._search, None
        if plan is not search.best:
            search.adopt(plan, "it does not fit")
        change = next(each for each in plan.transforms if isinstance(each, Checkpointing))
        if speed:
            search.gains[change] = speed
        if any("BatchNorm" in kind for model in self._survey.models for kind in model.classes.values()):
            self.findings.append(
                Code.STATISTICS_RECOMPUTED.warning(
                    "Batch norm inside a checkpoint updates its running statistics twice in each step.",
                    "Training is the same. To keep evaluation so, make its momentum 1 - (1 - m) ** 0.5.",
                )
            )

    def _planned(self, plain: Candidate, limit: int) -> list[Candidate]:
        """The plan that fits at least cost, and then others along the curve."""
        search, judge = self._search, self._judge
        if not (log := judge.log(plain)):
            late = " in time" * (judge.spare_s() <= 0)
            message = f"The step could not be captured{late}, so only checkpointing every block was tried."
            self.findings.append(Code.NOT_PLANNED.warning(message, "`torchgauge estimate` says why."))
            return []
        planner = Planner(log, self._survey.models, judge.device)
        self.holders = planner.holders()
        # What the log leaves out, such as workspaces or what the allocator holds back.
        unseen = (judge.peak(plain) or planner.peak_bytes) - planner.peak_bytes
        plans: list[Candidate] = []
        fitted: list[Candidate] = []
        for _ in range(_MOST_TRIES):
            if not (found := planner.cheapest(limit - unseen)):
                break
            plan = search.candidate([found[0]])
            if plan in plans:
                break
            plans.append(plan)
            if search.fits(plan):
                fitted.insert(0, plan)
            if plan.fault not in (None, "out_of_memory"):
                break
            seen = (judge.peak(plan) or limit * 1.05 + found[1] - (limit - unseen)) - found[1]
            if fitted and seen > unseen - 0.02 * limit:
                break
            unseen = seen if fitted else max(seen, unseen) + 0.002 * limit
        if (least := planner.cheapest(0)) is not None:
            for share in _CURVE_SHARES:
                if found := planner.cheapest(least[1] + share * (planner.peak_bytes - least[1])):
                    plans.append(search.candidate([found[0]]))
        return [*fitted, *plans]


def _plan_of(candidate: Candidate) -> str:
    plans = (recipes.phrase(each) for each in candidate.transforms if isinstance(each, Checkpointing))
    return next(plans, "no checkpoints")
