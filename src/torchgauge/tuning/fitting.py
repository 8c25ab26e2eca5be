"""Bringing the peak within a limit: plan checkpoints from the log, and confirm each plan."""

from collections.abc import Sequence

from torchgauge import units
from torchgauge.records.findings import Code, Finding
from torchgauge.records.transforms import Checkpointing, Transform
from torchgauge.records.tune import Tradeoff
from torchgauge.tuning.judging import Candidate, earns
from torchgauge.tuning.planning import Planner, every_block
from torchgauge.tuning.search import Search
from torchgauge.tuning.survey import Survey
from torchgauge.workloads import recipes

_MOST_TRIES = 4
_CURVE_SHARES = (2 / 3, 1 / 3, 0.0)
_WORTH_PLANNING = 1.1


class Fitting:
    """`curve` has the plans that were timed, and `holders` what is alive at the least peak, by role."""

    def __init__(self, search: Search, survey: Survey) -> None:
        self._search, self._survey, self._judge = search, survey, search.judge
        self.curve: list[Tradeoff] = []
        self.holders: dict[str, int] = {}
        self.findings: list[Finding] = []

    def run(self) -> None:
        search, plain = self._search, self._search.candidate(drop=Checkpointing)
        if search.limit is not None and not (plain is search.best and search.fits(plain)):
            self._fit(plain, search.limit)

    def reconsider(self) -> None:
        """A change that was refused for its memory may gain more than further checkpoints cost."""
        search = self._search
        refused, search.too_large = search.too_large, {}
        for change, gain in sorted(refused.items(), key=lambda each: -each[1]):
            if search.limit is None or self._judge.spare_s() <= 0:
                return
            if any(type(each) is type(change) for each in search.best.transforms):
                continue
            if not (plan := self._fitted(change, gain, search.limit)):
                continue
            before = search.gains.get(old, 1.0) if (old := _plan_in(search.best)) else 1.0
            raced = search.race([plan]).get(plan)
            if raced and (earns(raced) or not search.fits(search.best)) and self._judge.approve(plan):
                search.gains[change] = gain if _plan_in(plan) else raced.value * before
                self._adopt(plan, raced.value * before / gain, "")

    def _fitted(self, change: Transform, gain: float, limit: int) -> Candidate | None:
        """The best so far with this change, within the limit. Later changes may have made room for it."""
        search = self._search
        plain = search.candidate([change], drop=Checkpointing)
        for each in (plain, search.candidate([change])):
            if not each.fault and search.fits(each):
                return each
        if gain < _WORTH_PLANNING or not self._survey.trains:
            return None
        plans = self._plans(plain, limit, ())
        return next((each for each in plans if search.fits(each) and not each.fault), None)

    def _plans(self, plain: Candidate, limit: int, shares: Sequence[float]) -> list[Candidate]:
        self._search.report("planning checkpoints")
        whole = every_block(self._survey.models) if self._survey.trains else None
        return [*self._planned(plain, limit, shares), *([self._under(whole, plain)] if whole else [])]

    def _under(self, plan: Checkpointing, plain: Candidate) -> Candidate:
        return self._search.candidate([*plain.transforms, plan])

    def _fit(self, plain: Candidate, limit: int) -> None:
        search, plans = self._search, self._plans(plain, limit, _CURVE_SHARES)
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
                self._adopt(each, speeds.get(each), "it does not fit")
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

    def _adopt(self, plan: Candidate, speed: float | None, why: str) -> None:
        search, plan.fault = self._search, None
        if plan is not search.best:
            search.adopt(plan, why)
        if speed and (change := _plan_in(plan)):
            search.gains[change] = speed
        if any("BatchNorm" in kind for model in self._survey.models for kind in model.classes.values()):
            self._note(
                Code.STATISTICS_RECOMPUTED.warning(
                    "Batch norm inside a checkpoint updates its running statistics twice in each step.",
                    "Training is the same. To keep evaluation so, make its momentum 1 - (1 - m) ** 0.5.",
                )
            )

    def _note(self, finding: Finding) -> None:
        self.findings += [finding] * (finding not in self.findings)

    def _planned(self, plain: Candidate, limit: int, shares: Sequence[float]) -> list[Candidate]:
        """The plan that fits at least cost, and then those at these shares of the way along the curve."""
        search, judge = self._search, self._judge
        if not (log := judge.log(plain)):
            late = " in time" * (judge.spare_s() <= 0)
            message = f"The step could not be captured{late}, so only checkpointing every block was tried."
            self._note(Code.NOT_PLANNED.warning(message, "`torchgauge estimate` says why."))
            return []
        planner = Planner(log, self._survey.models, judge.device)
        self.holders = self.holders or planner.holders()
        # What the log leaves out, such as workspaces or what the allocator holds back.
        unseen = (judge.peak(plain) or planner.peak_bytes) - planner.peak_bytes
        plans: list[Candidate] = []
        fitted: list[Candidate] = []
        for _ in range(_MOST_TRIES):
            if not (found := planner.cheapest(limit - unseen)):
                break
            plan = self._under(found[0], plain)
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
            for share in shares:
                if found := planner.cheapest(least[1] + share * (planner.peak_bytes - least[1])):
                    plans.append(self._under(found[0], plain))
        return [*fitted, *plans]


def _plan_in(candidate: Candidate) -> Checkpointing | None:
    return next((each for each in candidate.transforms if isinstance(each, Checkpointing)), None)


def _plan_of(candidate: Candidate) -> str:
    return recipes.phrase(plan) if (plan := _plan_in(candidate)) else "no checkpoints"
