"""What a difference between two variants' outputs means, in words."""

import math
from statistics import median
from typing import Any, NamedTuple

from torchgauge import units
from torchgauge.measure.checks.outputs import Difference
from torchgauge.measure.measurements import Checked
from torchgauge.records.findings import Code, Finding

MANY_ELEMENTS = 64
_LOST, _CLOSE_TO_DRAWS = 0.5, 0.3


class Fault(NamedTuple):
    """An output past its tolerance, on the variant's `call`-th call, which was its `place`-th check."""

    call: int
    place: int
    difference: Difference


def within_noise(fault: Fault, noise: list[dict[str, Difference]], imitated: bool = False) -> bool:
    """Whether the baseline has differed about as much from itself, on this check or an earlier one."""
    seen = fault.difference
    # One draw says little about the spread of a few elements.
    factor = 3 if seen.elements >= MANY_ELEMENTS or seen.kind == "norm" else 10
    # Two imitations of half precision lie about twice as far apart as the real thing does from float32.
    steady = imitated and seen.kind == "output" and seen.elements >= MANY_ELEMENTS and fault.call == 1
    own = [each[seen.name] for each in noise[: fault.place + 1] if seen.name in each]
    if steady and seen.gain > seen.allowed + factor * max((each.gain for each in own), default=0.0):
        return False
    room = seen.allowed if seen.kind in ("gradient", "norm") else 0.0
    return any(
        seen.spread <= room + (factor / 2 if steady else factor) * each.spread
        and seen.error <= room + 2 * factor * each.error
        for each in own
    )


def drew_alike(found: dict[str, Difference], noise: dict[str, Difference]) -> bool:
    """Whether a variant follows the baseline's random numbers: it is far closer than other numbers bring."""
    returned = [name for name, each in noise.items() if each.kind == "output"]
    if returned and not any(name in found for name in returned):
        return True
    large = [
        each
        for each in noise.values()
        if each.elements >= MANY_ELEMENTS and each.kind in ("output", "gradient")
    ]
    shares = [
        found[each.name].spread / each.spread if each.name in found else 0.0
        for each in large
        if 0 < each.spread < math.inf
    ]
    return bool(shares) and median(shares) < _CLOSE_TO_DRAWS


def roughly_right(outputs: int, found: dict[str, Difference]) -> bool:
    """Whether any of a call's outputs is within half its scale. If none is, the precision will not do."""
    return sum(not each.agrees and each.spread > _LOST for each in found.values()) < max(outputs, 1)


def mostly_lost(excused: list[Fault], elements: int) -> bool:
    """Whether the errors excused on the first call leave over half of the elements with no meaning."""
    first = [each.difference for each in excused if each.call == 1 and each.difference.kind != "update"]
    lost = [each for each in first if each.spread > _LOST]
    return any(each.problem for each in lost) or 2 * sum(each.elements for each in lost) > elements


def unconfirmed(reason: str, advice: str) -> Finding:
    return Code.UNCONFIRMED.warning(f"The answer is unconfirmed: {reason}.", advice)


def mismatch(faults: list[Fault]) -> Finding:
    fault = _first_and_worst(faults)
    others = len({each.difference.name for each in faults}) - 1
    message = f"Mismatch: {_describe(fault.difference)} on call {fault.call}"
    message += " (earlier calls agreed)." if fault.call > 1 else "."
    message += f" {others} more {'value differs' if others == 1 else 'values differ'}." if others else ""
    advice = (
        "This variant gets no verdict. Fix it; or, if the difference is expected, set --rtol or --atol, "
        'or declare it with tg.Step(..., differs="why").'
    )
    return Code.MISMATCH.error(message, advice, _evidence(fault))


def excused(jitter: str, faults: list[Fault], drew_random: bool) -> Finding:
    fault = _first_and_worst(faults)
    seen = f"{_describe(fault.difference)} on call {fault.call}"
    if jitter != "random":
        rounding = "rounding alone" if jitter in ("rounding", "kinks") else f"rounding to {jitter}"
        message = (
            f"Ill-conditioned: {seen}, but {rounding} moves the baseline about as much, "
            "so such a difference is no evidence of an error."
        )
        advice = "For a sharper check, scale the weights, give tg.Step a `reset`, or set --rtol yourself."
        # In a lower precision this is the normal state of a gradient.
        usual = all(
            each.difference.kind != "output" or each.difference.local or each.call > 1 for each in faults
        )
        return Code.ILL_CONDITIONED.finding("info" if usual else "warning", message, advice, _evidence(fault))
    cause = "draws random numbers" if drew_random else "does not repeat its own answer"
    message = f"The baseline {cause}, so the outputs cannot be compared exactly: {seen}."
    advice = "To check the answer, draw the random numbers in setup, from seeded generators."
    return Code.RANDOM.warning(message, advice, _evidence(fault))


def declared(reason: str, found: dict[str, Difference], ours: bool) -> Checked:
    """The check of a variant that says it differs (`ours`), or whose baseline does."""
    worst = max(found.values(), key=lambda each: (not each.agrees, each.error), default=Difference("output"))
    seen = "Here it agrees with the baseline" if worst.agrees else f"Here {_describe(worst)}"
    who = "Declared" if ours else "The baseline is declared"
    message = f"{who} to give another answer: {reason.rstrip('.')}. {seen}."
    advice = "It is timed, but it does not solve the same problem."
    evidence = {"reason": reason, **_evidence(Fault(1, 0, worst))}
    finding = Code.DIFFERS.finding("info" if worst.agrees else "warning", message, advice, evidence)
    return Checked(error=evidence["error"], findings=[finding])


def changing_state(faults: list[Fault]) -> Finding:
    fault = _first_and_worst(faults)
    message = (
        "The baseline's outputs change from call to call, and its state may be shared and cannot be "
        f"restored, so they cannot be compared: {_describe(fault.difference)}."
    )
    advice = "Give tg.Step a `reset`, or use tg.bench, which sets each variant up in its own process."
    return Code.CHANGING_STATE.warning(message, advice, _evidence(fault))


def near_ties(faults: list[Fault]) -> Finding:
    fault = _first_and_worst(faults)
    message = (
        f"On call {fault.call} {_describe(fault.difference)}, all where the scores behind them nearly tie."
    )
    return Code.ILL_CONDITIONED.info(message, "Rounding decides such ties either way.", _evidence(fault))


def checked_only_to(call: int) -> Finding:
    message = f"The step's outputs change from call to call, and were compared only up to call {call}."
    advice = "Give tg.Step a `reset` that restores the state, and they are compared after warm-up too."
    return Code.CHECKED_EARLY_ONLY.info(message, advice, {"call": call})


def _first_and_worst(faults: list[Fault]) -> Fault:
    """An output comes before the gradients that follow from it, and those before the updates."""

    def rank(fault: Fault) -> tuple[int, int, float, str]:
        seen = fault.difference
        return fault.call, {"gradient": 1, "update": 2, "norm": 3}.get(seen.kind, 0), -seen.error, seen.name

    return min(faults, key=rank)


def _describe(difference: Difference) -> str:
    if difference.problem:
        return f"{difference.name} {difference.problem}"
    if difference.kind in ("gradient", "update", "norm"):
        share, allowed = (units.number(100 * each) for each in (difference.error, difference.allowed))
        return f"{difference.name} differs by {share}% (tolerance {allowed}%)"
    if difference.kind == "integers":
        return f"{difference.name} differs in {difference.wrong:,} of {difference.elements:,} elements"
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
