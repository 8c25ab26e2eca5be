"""Why one run takes another time than the other, in causes that add up to the gap."""

from torchgauge import units
from torchgauge.explain.grouping import Grouping
from torchgauge.explain.runs import Pair, Run
from torchgauge.records.base import Cause, Explanation
from torchgauge.records.bench import Verdict

UNEXPLAINED = "unexplained"
_SECOND_CAUSE, _ROUNDING_US = 0.25, 1e-7
# About what a fault and its zeroed page cost; it only decides whether faults are worth a mention.
_FAULT_US = 0.5


def explain(before: Run, after: Run, verdict: Verdict | None = None) -> Explanation:
    """Explain a variant. Causes are never fitted to the unprofiled gap: the rest is `unexplained`."""
    gap, causes = after.step_us - before.step_us, _causes(Pair(before, after))
    rest = gap - sum(cause.delta_us for cause in causes)
    causes.append(Cause(UNEXPLAINED, UNEXPLAINED, rest, _remainder(before, after, rest)))
    return _explanation(gap, causes, _headline(before, after, verdict), verdict)


def explain_traces(before: Run, after: Run, headline: str, verdict: Verdict | None) -> Explanation:
    """Explain the change between two traces. Every instant has a cause, so nothing is left over."""
    causes = _causes(Pair(before, after, paired=False))
    return _explanation(after.step_us - before.step_us, causes, headline, verdict)


def _causes(pair: Pair) -> list[Cause]:
    changes = ((group, *pair.change(group.weights)) for group in Grouping(pair).groups)
    return [
        Cause(group.kind, group.name, delta_us, group.detail, beyond_noise)
        for group, delta_us, beyond_noise in changes
        if abs(delta_us) > _ROUNDING_US
    ]


def _explanation(gap: float, causes: list[Cause], headline: str, verdict: Verdict | None) -> Explanation:
    causes.sort(key=lambda cause: (-abs(cause.delta_us), cause.name))
    return Explanation(gap, causes, headline + _reasons(gap, causes, verdict))


def _remainder(before: Run, after: Run, rest: float) -> str:
    hidden = after.page_faults - after.profiled_page_faults - before.page_faults + before.profiled_page_faults
    if rest and hidden * _FAULT_US / rest > 0.25 and abs(hidden) > 10:
        return (
            f"without the profiler, the difference in page faults is {hidden:+,.0f} a step from that with it"
        )
    return "noise, and error in the profiler's cost"


def _headline(before: Run, after: Run, verdict: Verdict | None) -> str:
    gap, ratio = after.step_us - before.step_us, after.step_us / before.step_us
    times = f"{units.microseconds(after.step_us)} against {units.microseconds(before.step_us)}"
    if verdict == "same" or not gap:
        return f"{after.name} is as fast as {before.name} ({times})."
    if verdict == "undecided":
        return (
            f"{after.name} is not clearly {'slower' if gap > 0 else 'faster'} than {before.name} ({times})."
        )
    if gap > 0:
        return f"{after.name} takes {units.number(ratio)}× as long as {before.name} ({times})."
    return f"{after.name} is {units.number(1 / ratio)}× as fast as {before.name} ({times})."


def _reasons(gap: float, causes: list[Cause], verdict: Verdict | None) -> str:
    """The sentence that follows the headline, if the causes allow one."""
    along = [cause for cause in causes if cause.delta_us * gap > 0]
    if verdict == "same" or not along or abs(gap) <= _ROUNDING_US:
        return ""
    first = along[0]
    if verdict == "undecided" and not first.beyond_noise:
        clear = next((each for each in along if each.beyond_noise), None)
        if clear is None or abs(clear.delta_us) < _SECOND_CAUSE * abs(gap):
            return ""
        return f" The clearest difference is {clear.name}: {clear.detail.partition('; ')[0]}."
    if first.kind == UNEXPLAINED:
        return f" The captures do not show why: {_size(first, gap)}, is unexplained."
    # What follows a semicolon in a detail is for the table.
    text = f" The main cause, {_size(first, gap)}, is {first.name}: {first.detail.partition('; ')[0]}"
    others = [
        cause for cause in causes if cause is not first and abs(cause.delta_us) >= _SECOND_CAUSE * abs(gap)
    ]
    if others:
        second = others[0]
        amount = units.microseconds(abs(second.delta_us))
        if second.kind == UNEXPLAINED:
            text += f"; {'another' if second.delta_us * gap > 0 else 'an offsetting'} {amount} is unexplained"
        elif second.delta_us * gap > 0:
            text += f"; another {amount} is {second.name}"
        else:
            text += f"; {amount} of that is {'won back by' if gap > 0 else 'lost to'} {second.name}"
    return f"{text}."


def _size(cause: Cause, gap: float) -> str:
    return f"{units.microseconds(abs(cause.delta_us))} or {abs(cause.delta_us / gap):.0%} of the gap"
