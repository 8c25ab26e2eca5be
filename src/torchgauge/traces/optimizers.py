"""The finding about an optimizer that passes over its parameters again and again."""

import re
from typing import NamedTuple

import numpy as np

from torchgauge import units
from torchgauge.operators.classes import COMPILED_GRAPH, FUSED_KERNEL, Class
from torchgauge.records.findings import Code, Finding
from torchgauge.traces.events import Kind, Mask, distinct
from torchgauge.traces.evidence import Evidence
from torchgauge.traces.model import among
from torchgauge.traces.nesting import follow

STEP = r"Optimizer\.step#(\w*)"
_LEAST_SAVING = 0.15
_FUSED = rf"aten::_fused_|Torch-Compiled Region|{COMPILED_GRAPH}|{FUSED_KERNEL}"
_CAN_FUSE = ("Adam", "AdamW", "SGD")
# Adam's seven kinds of operator move three times the bytes of its fused kernel, and plain SGD's one no more.
_TRAFFIC_PER_KIND, _MOST_TRAFFIC = 0.4, 3.0
_SAVED_ON_HOST = 0.5  # a fused optimizer still gathers its tensors in Python


class _Unfused(NamedTuple):
    saving_ns: float
    ns: int
    name: str
    operators: int
    foreach: bool


def unfused_optimizer(e: Evidence) -> Finding | None:
    if not (e.on_device or e.on_cpu) or not (marks := e.events.named(STEP)).any():
        return None
    owner = np.where(e.trace.op_class == Class.OPTIMIZER, follow(e.events.name, e.trace.enclosing(marks)), -1)
    found = [_judge(e, e.events.names[name], owner == name) for name in distinct(e.events.name[marks])]
    unfused = sorted(filter(None, found), reverse=True)
    saving = sum(each.saving_ns for each in unfused)
    if saving < _LEAST_SAVING * e.total:
        return None
    first, operators = unfused[0], sum(each.operators for each in unfused) / len(e.budget.steps)
    if first.name in _CAN_FUSE:
        advice = f"Pass fused=True to {first.name}."
    elif e.on_device and not first.foreach:
        advice = f"Pass foreach=True to {first.name} if it takes that, or compile its step."
    else:
        advice = f"Compile the step of {first.name} with torch.compile, or use an optimizer with fused=True."
    ns = sum(each.ns for each in unfused)
    return e.finding(
        Code.UNFUSED_OPTIMIZER,
        saving,
        f"The unfused optimizer takes {e.cost(ns)} in {operators:,.0f} operators; "
        f"a fused one could save about {units.microseconds(e.per_step(saving))}.",
        advice,
        optimizer=first.name,
        operators=operators,
    )


def _judge(e: Evidence, mark: str, inside: Mask) -> _Unfused | None:
    events, own = e.events, e.trace.own_class
    operators = inside & events.of_kind(Kind.OPERATOR)
    # An optimizer that multiplies matrices, such as Muon, has no fused form to miss.
    if (operators & (events.named(_FUSED) | (own == Class.MATMUL))).any():
        return None
    working = operators & among(own, Class.POINTWISE, Class.REDUCTION)
    working &= follow(e.trace.enclosing(working), e.trace.parent) < 0
    kinds, foreach = len(distinct(events.name[working])), (working & events.named("aten::_foreach")).any()
    if kinds < (1 if e.on_device and not foreach else 2):
        return None
    ns = e.spent[inside].sum()
    work = e.spent[e.trace.work][inside[e.trace.work]].sum() if e.on_device else e.spent[operators].sum()
    traffic = min(1 + _TRAFFIC_PER_KIND * (kinds - 1), _MOST_TRAFFIC)
    name = re.match(STEP, mark)
    assert name
    saving = work * (1 - 1 / traffic) + (ns - work) * _SAVED_ON_HOST
    calls = np.count_nonzero(working & (e.budget.steps.on_host(events.start_ns) >= 0))
    return _Unfused(float(saving), int(ns), name[1], int(calls), bool(foreach))
