"""What a difference between two variants' outputs means, in words."""

import math
from typing import Any, NamedTuple

from torchgauge import units
from torchgauge.records.base import Finding
from torchgauge.records.measurements import Check
from torchgauge.verdicts.outputs import Difference

_MANY_ELEMENTS = 64


class Fault(NamedTuple):
    """An output past its tolerance, on the variant's `call`-th call, which was its `place`-th check."""

    call: int
    place: int
    difference: Difference


def within_noise(fault: Fault, noise: list[dict[str, Difference]], jitter: str) -> bool:
    """Whether the baseline has differed about as much from itself, on this check or an earlier one."""
    seen = fault.difference
    # One draw says little about the spread of a few elements, or of anything random.
    factor = 3 if jitter != "random" and seen.elements >= _MANY_ELEMENTS else 10
    own = [each[seen.name] for each in noise[: fault.place + 1] if seen.name in each]
    return any(seen.rms <= factor * each.rms and seen.largest <= 2 * factor * each.largest for each in own)


def roughly_right(outputs: int, found: dict[str, Difference]) -> bool:
    """Whether any of a call's outputs is within half its scale. If none is, the precision will not do."""
    return sum(not each.agrees and each.rms > each.scale / 2 for each in found.values()) < outputs


def mismatch(faults: list[Fault]) -> Finding:
    fault = _first_and_worst(faults)
    others = len({each.difference.name for each in faults}) - 1
    message = f"Mismatch: {_describe(fault.difference)} on call {fault.call}"
    message += " (earlier calls agreed)." if fault.call > 1 else "."
    message += f" {others} more {'output differs' if others == 1 else 'outputs differ'}." if others else ""
    advice = (
        "This variant gets no verdict. Fix it; or, if the difference is expected, set --rtol or --atol, "
        'or declare it with tg.Step(..., differs="why").'
    )
    return Finding("mismatch", "error", message, advice, _evidence(fault))


def excused(jitter: str, faults: list[Fault], drew_random: bool) -> Finding:
    fault = _first_and_worst(faults)
    seen = f"{_describe(fault.difference)} on call {fault.call}"
    if jitter != "random":
        rounding = "rounding alone" if jitter == "rounding" else f"rounding to {jitter}"
        message = (
            f"Ill-conditioned: {seen}, but {rounding} moves the baseline about as much, "
            "so such a difference is no evidence of an error."
        )
        advice = "For a sharper check, scale the weights, give tg.Step a `reset`, or set --rtol yourself."
        return Finding("ill_conditioned", "warning", message, advice, _evidence(fault))
    cause = "draws random numbers" if drew_random else "does not repeat its own answer"
    message = f"The baseline {cause}, so the outputs cannot be compared exactly: {seen}."
    advice = "To check the answer, run once without the randomness: eval mode, no dropout, seeded generators."
    return Finding("random", "warning", message, advice, _evidence(fault))


def declared(reason: str, found: dict[str, Difference], ours: bool) -> Check:
    """The check of a variant that says it differs (`ours`), or whose baseline does."""
    worst = max(found.values(), key=lambda each: (not each.agrees, each.error), default=Difference("output"))
    seen = "Here it agrees with the baseline" if worst.agrees else f"Here {_describe(worst)}"
    who = "Declared" if ours else "The baseline is declared"
    message = f"{who} to give another answer: {reason.rstrip('.')}. {seen}."
    advice = "It is timed, but it does not solve the same problem."
    evidence = {"reason": reason, **_evidence(Fault(1, 0, worst))}
    finding = Finding("differs", "info" if worst.agrees else "warning", message, advice, evidence)
    return Check(error=evidence["error"], findings=[finding])


def changing_state(faults: list[Fault]) -> Finding:
    fault = _first_and_worst(faults)
    message = (
        "The baseline's outputs change from call to call, and its state may be shared and cannot be "
        f"restored, so they cannot be compared: {_describe(fault.difference)}."
    )
    advice = "Give tg.Step a `reset`, or use tg.bench, which sets each variant up in its own process."
    return Finding("changing_state", "warning", message, advice, _evidence(fault))


def checked_only_to(call: int) -> Finding:
    message = f"The step's outputs change from call to call, and were compared only up to call {call}."
    advice = "Give tg.Step a `reset` that restores the state, and they are compared after warm-up too."
    return Finding("checked_early_only", "info", message, advice, {"call": call})


def _first_and_worst(faults: list[Fault]) -> Fault:
    return min(faults, key=lambda each: (each.call, -each.difference.error, each.difference.name))


def _describe(difference: Difference) -> str:
    if difference.problem:
        return f"{difference.name} {difference.problem}"
    where = f"{difference.wrong:,} of {difference.elements:,} elements, " if difference.elements > 1 else ""
    size = f"{units.number(difference.largest)}, or {units.number(100 * difference.error)}% of its scale"
    return f"{difference.name} differs by up to {size} ({where}tolerance {100 * difference.allowed:g}%)"


def _evidence(fault: Fault) -> dict[str, Any]:
    difference = fault.difference
    sized = math.isfinite(difference.error)
    return {
        "output": difference.name,
        "call": fault.call,
        "error": difference.error if sized else None,
        "absolute_error": difference.largest if sized else None,
        "rtol": difference.allowed,
    }
