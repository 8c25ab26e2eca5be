"""Making a case's fingerprint, and telling from two of them whether its answer has changed."""

import math

import numpy
from numpy.linalg import norm

from torchgauge import units
from torchgauge.measure.checks import training
from torchgauge.measure.checks.outputs import Tolerance
from torchgauge.measure.checks.scales import chunks, joined, magnitudes, scale_of, values
from torchgauge.measure.checks.witnessed import Output, Snapshot
from torchgauge.records.fingerprint import Fingerprint, OutputPrint

FEW_NUMBERS = 8
_MOST_OUTPUTS, _SAMPLED, _SUMS, _CALLS = 6, 16, 7, 2
# Two runs may have other kernels, and neither can be run again to measure its rounding.
_WIDER, _WIDEST = 10, 0.1
_NORM_RTOL = 0.25
# Indices that nearly tie change with rounding: a few of them, or many in half precision.
_FLIPS, _FLIPS_IN_HALF = 0.01, 0.25
_MIXER, _SIGN_BIT = 0x5851F42D4C957F2D, -(2**63)
# For a scale; and for a few numbers, which other draws move further.
_GROSS, _GROSS_IN_FEW = 3.0, 30.0


def fingerprint(run: list[Snapshot], tolerance: Tolerance, repeats: bool) -> Fingerprint | None:
    outputs = [each for each in run[0].outputs if math.prod(each.shape)]
    norms = [training.totals(each) for each in run[:_CALLS]]
    norms = norms if any(map(any, norms)) and math.isfinite(sum(map(sum, norms))) else []
    if not outputs and not norms:
        return None
    groups = [[each] for each in outputs[: _MOST_OUTPUTS - 1]] + [outputs[_MOST_OUTPUTS - 1 :]]
    return Fingerprint(
        rtol=tolerance.relative("float64", *(each.dtype for each in outputs), *training.precisions(run)),
        atol=tolerance.atol or 0.0,
        draws=run[0].draws,
        repeats=repeats,
        outputs=[_print(group) for group in groups if group],
        trained=sum(each.elements for each in training.trained(run[0])),
        gradients=[each[0] for each in norms],
        updates=[each[1] for each in norms],
    )


@numpy.errstate(all="ignore")
def _print(group: list[Output]) -> OutputPrint:
    """Several outputs make one print, as if they were joined."""
    elements = sum(math.prod(each.shape) for each in group)
    chance = numpy.random.Generator(numpy.random.PCG64(elements))
    exact = not any(Tolerance().relative(each.dtype) for each in group)
    sample, sums, squares, apart = [], numpy.zeros(_SUMS), 0.0, 0
    for at, output in enumerate(joined(group)):
        scale, whole = scale_of(output), values(output)
        for part in chunks(output):
            ordinary = magnitudes(part) < scale.fills
            apart += int((~ordinary).sum())
            # The raw bits are the one stream that NumPy promises never to change.
            bits = chance.bit_generator.random_raw(len(part)).astype(numpy.int64)
            if exact:  # an index that is off by one is as wrong as any other, so each value is one random bit
                bits ^= ((part.astype(numpy.int64) * _MIXER) ^ bits) * _MIXER & _SIGN_BIT
            signed = (1.0 if exact else numpy.where(ordinary, _real(part), 0.0)) * numpy.sign(bits)
            sums += numpy.bincount((bits >> 8) % _SUMS, signed, _SUMS)
        squares = math.hypot(squares, scale.overall * math.sqrt(len(whole) / elements))
        if not at:
            places = chance.bit_generator.random_raw(min(_SAMPLED, len(whole))) % len(whole)
            chosen = whole if len(whole) <= _SAMPLED else whole[places]
            sample = numpy.where(magnitudes(chosen) < scale.fills, _real(chosen), 0.0).tolist()
    name = group[0].name + (f" and {len(group) - 1} more" if group[1:] else "")
    return OutputPrint(
        name,
        elements,
        exact,
        _finite(squares),
        [*map(_finite, sample)],
        [*map(_finite, sums / math.sqrt(elements))],
        apart,
    )


def _real(part: numpy.ndarray) -> numpy.ndarray:
    return (part.real + part.imag if numpy.iscomplexobj(part) else part).astype(numpy.float64)


def _finite(value: float) -> float:
    return float(numpy.nan_to_num(value, posinf=1e300, neginf=-1e300))


def comparable(before: Fingerprint, after: Fingerprint) -> bool:
    """Whether the same code would have left the same print, up to rounding."""
    return before.repeats and after.repeats and before.draws == after.draws


def telling(print_: Fingerprint) -> bool:
    """Whether it is more than a few numbers in half precision, which hide much that is wrong."""
    return (
        bool(print_.gradients)
        or print_.rtol < 1e-2
        or sum(each.elements for each in print_.outputs) > FEW_NUMBERS
    )


def change(before: Fingerprint, after: Fingerprint) -> str | None:
    """How the answer has changed, in words. Of prints that are not comparable, only gross changes count."""
    rtol = max(before.rtol, after.rtol)
    allowed, closely = max(rtol, min(_WIDER * rtol, _WIDEST)), comparable(before, after)
    if len(before.outputs) != len(after.outputs):
        return "it returns another number of outputs" if closely else None
    for old, new in zip(before.outputs, _in_order(before.outputs, after.outputs), strict=True):
        if closely:
            if found := _output_change(old, new, allowed, max(before.atol, after.atol)):
                return f"{old.name} {found}"
            continue
        gross = _GROSS if min(old.elements, new.elements) >= 64 else _GROSS_IN_FEW
        if not old.scale / gross <= new.scale <= old.scale * gross and (gross == _GROSS or not old.exact):
            return f"{old.name} has a scale of {units.number(new.scale)}, and had {units.number(old.scale)}"
    if before.trained and after.trained and before.trained != after.trained:
        return f"it trains {after.trained:,} numbers, and trained {before.trained:,}"
    for what, was, now in (
        ("gradients", before.gradients, after.gradients),
        ("updates", before.updates, after.updates),
    ):
        for call, (old_norm, new_norm) in enumerate(zip(was or [0.0], now or [0.0], strict=False), 1):
            limit = (_NORM_RTOL if rtol >= 1e-2 or what == "updates" else 0.02) if closely else 1 - 1 / _GROSS
            if abs(new_norm - old_norm) > limit * max(old_norm, new_norm):
                norms = f"{units.number(new_norm)}, and was {units.number(old_norm)}"
                return f"the norm of the {what} on call {call} is {norms}"
    return None


def _in_order(old: list[OutputPrint], new: list[OutputPrint]) -> list[OutputPrint]:
    by_name = {each.name: each for each in new}
    return [by_name[each.name] for each in old] if by_name.keys() == {each.name for each in old} else new


@numpy.errstate(all="ignore")
def _output_change(old: OutputPrint, new: OutputPrint, allowed: float, atol: float) -> str | None:
    if (old.elements, len(old.sample), len(old.sums)) != (new.elements, len(new.sample), len(new.sums)):
        return f"has {new.elements:,} elements, and had {old.elements:,}"
    if abs(old.apart - new.apart) > 0.01 * old.elements:
        return f"has {new.apart:,} fill values or values that are not finite, and had {old.apart:,}"
    sample = numpy.subtract(new.sample, old.sample)
    gap = float(norm(numpy.subtract(new.sums, old.sums)))
    if old.exact and new.exact:
        if old.elements > _SAMPLED:
            changed = min(gap**2 / 2, 1.0)
            flips = _FLIPS_IN_HALF if allowed >= _WIDEST else _FLIPS
            return f"has changed in about {changed:.0%} of its elements" if changed > flips else None
        gap, allowed = gap * (old.name.endswith("more")) * old.scale, allowed * (allowed >= _WIDEST)
    else:
        # Most of the sample being wrong by its own size is what a column of large numbers would hide.
        shares = numpy.abs(sample) / numpy.maximum(numpy.abs(old.sample), min(old.scale, 1e-2) or 1.0)
        if ((shares > 5 * allowed) & (numpy.abs(sample) > atol)).sum() >= max(
            2, len(sample) / 8
        ) and old.scale > 16:
            gap = max(gap, float(numpy.max(shares)) * old.scale)
    if old.elements <= _SAMPLED:
        gap = max(gap, float(norm(sample)) / math.sqrt(max(len(sample), 1)))
    if gap > atol + allowed * old.scale:
        return f"has changed by {units.number(100 * gap / (old.scale or gap))}% of its scale"
    return None
