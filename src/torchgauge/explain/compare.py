"""Two traces as a diff record."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchgauge import units
from torchgauge.errors import InputError
from torchgauge.explain import pricing
from torchgauge.explain.breakdown import Floats, break_down
from torchgauge.explain.captures import Captured, Turn
from torchgauge.explain.explaining import explain_traces
from torchgauge.explain.noise import FOR_TOTAL, beyond_noise
from torchgauge.explain.roles import called_by_torchscript, find_roles, real_operators
from torchgauge.explain.runs import Run
from torchgauge.records.diff import Change, DiffRecord, Side
from torchgauge.records.findings import Code, Finding
from torchgauge.records.profile import EventCosts
from torchgauge.traces.budget import Budget, Part, make_budget
from torchgauge.traces.events import Ints, Kind, Mask
from torchgauge.traces.model import Trace
from torchgauge.traces.names import short_names
from torchgauge.traces.soundness import soundness
from torchgauge.traces.steps import WHOLE_TRACE, find_steps, likeliest_marker, try_marker

_NOISE = {True: ", beyond step-to-step noise", False: ", within step-to-step noise", None: ""}
_UNDERMINING = ("truncated", "no_steps", "uneven_repeats", "unlike_captures")


class _Series(NamedTuple):
    steps_us: Floats
    calls_per_step: float | None = None
    whole_trace_us: float | None = None


@dataclass(eq=False)
class Digest:
    """All that a diff needs of one trace, so that two event tables are never in memory at once."""

    side: Side
    run: Run
    parts: dict[str, _Series]
    operators: dict[str, _Series]
    kernels: dict[str, _Series]
    findings: list[Finding]
    marker: str | None
    """If no steps were found, the annotation that may mark them."""


def digest(trace: Trace, file: str, step: str | None = None) -> Digest:
    """Reduce a trace to times per step."""
    events = trace.events
    steps = find_steps(trace, step, file)
    budget = make_budget(trace, steps)
    if not budget.ns.sum():
        raise InputError(f"{file} holds no timed operators or device work, so there is nothing to compare")
    step_of = steps.of(trace)

    def by_name(kinds: tuple[Kind, ...], ns: Ints) -> dict[str, _Series]:
        rows = np.flatnonzero(events.of_kind(*kinds))
        names, index = np.unique(events.name[rows], return_inverse=True)
        width = len(steps) + 1  # column 0 takes what lies outside the steps
        cell, size = index * width + step_of[rows] + 1, len(names) * width
        times = np.bincount(cell, ns[rows], size).reshape(-1, width)
        calls = np.bincount(cell, minlength=size).reshape(-1, width)[:, 1:].mean(axis=1)
        return {
            events.names[name]: _Series(row[1:] / 1000, float(count), float(row.sum()) / 1000)
            for name, row, count in zip(names, times, calls, strict=True)
        }

    steps_us = budget.by_step.sum(axis=1) / 1000
    kernel_us = int(events.duration_ns[events.of_kind(Kind.KERNEL)].sum()) / 1000
    devices = sorted({events.device_names.get(each, f"device {each}") for each in events.devices})
    findings = soundness(trace)
    for finding in findings:
        finding.message = f"{file}: {finding.message}"
    return Digest(
        side=Side(file, steps.source, float(steps_us.mean()), steps_us.tolist(), kernel_us, devices),
        run=_as_run(trace, budget, step_of >= 0),
        parts={p.label: _Series(budget.by_step[:, p] / 1000) for p in Part if budget.by_step[:, p].any()},
        operators=by_name((Kind.OPERATOR,), trace.self_ns),
        kernels=by_name((Kind.KERNEL, Kind.ACCELERATOR), events.duration_ns),
        findings=findings,
        marker=likeliest_marker(trace) if steps.source == WHOLE_TRACE else None,
    )


def _as_run(trace: Trace, budget: Budget, inside: Mask) -> Run:
    """Each step is a turn, and what recording cost is not known. Only the earlier run is ever named."""
    roles, steps, amounts = find_roles(trace), len(budget.steps), {}
    breakdown = break_down(trace, budget, roles, EventCosts(0.0, 0.0, 0.0))
    # The shapes that TorchScript records cannot be read without torch's schemas.
    scripted = (called_by_torchscript(trace) & real_operators(trace)).any()
    if any(each.dims for each in trace.events.input_sets) and not scripted:
        # Another tool may write anything in place of a shape. The causes then do without.
        with suppress(TypeError, ValueError, ArithmeticError):
            priced, _ = pricing.price(trace, inside, lambda _: None, lambda _, tensors: len(tensors))
            amounts = pricing.amounts(trace, roles, priced, steps)
    step_us = float(budget.ns.sum()) / 1000 / steps
    capture = Captured(breakdown, [Turn(1, 0.0, 0.0, 0)] * steps, np.full(steps, step_us))
    return Run("the first trace", step_us, [capture], amounts, compiled=breakdown.regions > 0)


def compare(before: Digest, after: Digest, fail_above: float | None = None) -> DiffRecord:
    """Compare per step. The record has not `passed` if the mean step grew by over `fail_above` percent."""
    old, new = before.side, after.side
    percent = 100 * (new.step_us - old.step_us) / old.step_us
    noise = beyond_noise(np.array(old.steps_us), np.array(new.steps_us), FOR_TOTAL)
    findings = before.findings + after.findings + _comparability(old, new, before.marker or after.marker)
    unmarked = old.step_source == new.step_source == WHOLE_TRACE
    subject = "The trace" if unmarked else "A step"
    times = f"{units.microseconds(old.step_us)} to {units.microseconds(new.step_us)}"
    headline = f"{subject} goes from {times} ({percent:+.1f}%){_NOISE[noise]}."
    explanation = explain_traces(before.run, after.run, headline, "undecided" if noise is False else None)
    if unmarked and (uneven := _uneven_repeats(before, after)):
        findings.append(uneven)
    if any(each.code in _UNDERMINING and each.severity != "info" for each in findings):
        explanation.summary += " The traces may not be comparable: see the warnings."
    passed = fail_above is None or percent <= fail_above + 1e-9
    if not passed:
        findings.append(
            Code.REGRESSION.error(
                f"{subject} is {percent:.1f}% slower, which is past the gate of {fail_above:g}%.",
                "The steps vary by more than this; profile more of them."
                if noise is False
                else "The explanation says where the time went.",
                {"change_percent": percent, "fail_above_percent": fail_above},
            )
        )
    kernels = _changes(before.kernels, after.kernels, old, new)
    short = short_names(kernel.name for kernel in kernels)
    for kernel in kernels:
        kernel.short_name = short[kernel.name]
    return DiffRecord(
        findings=findings,
        before=old,
        after=new,
        change_percent=percent,
        beyond_noise=noise,
        fail_above_percent=fail_above,
        passed=passed,
        explanation=explanation,
        parts=_changes(before.parts, after.parts, old, new),
        operators=_changes(before.operators, after.operators, old, new),
        kernels=kernels,
    )


def _changes(before: dict[str, _Series], after: dict[str, _Series], old: Side, new: Side) -> list[Change]:
    def absent(side: Side, other: _Series) -> _Series:
        zero = None if other.calls_per_step is None else 0.0
        return _Series(np.zeros(len(side.steps_us)), zero, zero)

    changes = []
    for name in before | after:
        was = before.get(name) or absent(old, after[name])
        now = after.get(name) or absent(new, was)
        was_us, now_us = float(was.steps_us.mean()), float(now.steps_us.mean())
        changes.append(
            Change(
                name=name,
                status="added" if name not in before else "removed" if name not in after else "common",
                before_us=was_us,
                after_us=now_us,
                delta_us=now_us - was_us,
                beyond_noise=beyond_noise(was.steps_us, now.steps_us),
                before_calls=was.calls_per_step,
                after_calls=now.calls_per_step,
                before_whole_trace_us=was.whole_trace_us,
                after_whole_trace_us=now.whole_trace_us,
            )
        )
    return sorted(changes, key=lambda change: (-abs(change.delta_us), change.name))


def _uneven_repeats(before: Digest, after: Digest) -> Finding | None:
    """Notice two unmarked loops of different lengths, by calls that all grow in one proportion."""
    old, new = (each.operators or each.kernels for each in (before, after))
    ratios = np.array(
        [
            (new[name].calls_per_step or 0) / n
            for name in old
            if name in new and (n := old[name].calls_per_step)
        ]
    )
    ratio = float(np.median(ratios)) if len(ratios) else 1.0
    if not ratio or abs(ratio - 1) < 0.05 or np.isclose(ratios, ratio, rtol=0.02).sum() < 0.8 * len(old):
        return None
    change = after.side.step_us / ratio / before.side.step_us - 1
    return Code.UNEVEN_REPEATS.warning(
        f"{after.side.file} makes the same calls {ratio:.3g} times as often. If that is because it holds "
        f"another number of steps, a step changes by {change:+.1%}.",
        'Wrap each step in torch.profiler.record_function("step").',
        {"ratio": ratio, "change_percent": 100 * change},
    )


def _comparability(before: Side, after: Side, marker: str | None) -> list[Finding]:
    findings = []
    if unmarked := [side.file for side in (before, after) if side.step_source == WHOLE_TRACE]:
        findings.append(
            Code.NO_STEPS.finding(
                "warning" if len(unmarked) == 1 else "info",
                f"No steps are marked in {' or '.join(unmarked)}, so the whole trace counts as one step.",
                try_marker(marker)
                if marker
                else "If it holds several, call the profiler's step() under a schedule, or name an "
                "annotation with --step.",
                {"files": unmarked},
            )
        )
    if bool(before.devices) != bool(after.devices):
        findings.append(
            Code.UNLIKE_CAPTURES.warning(
                "Only one trace has device events, so device time is set against host time.",
                "If both ran on a device, profile both with the same activities.",
            )
        )
    return findings
