"""The kind, name and detail of each cause. A detail reads as the end of a sentence about the variant."""

import math

from torchgauge import units
from torchgauge.explain.breakdown import Entry
from torchgauge.explain.roles import Role
from torchgauge.explain.runs import Pair, Run
from torchgauge.operators.classes import Class
from torchgauge.traces.modules import ANNOTATION_PREFIX

Words = tuple[str, str, str]

_PLURALS = {
    Class.MATMUL: "matmuls",
    Class.CONVOLUTION: "convolutions",
    Class.ATTENTION: "attention operators",
    Class.POINTWISE: "pointwise operators",
    Class.REDUCTION: "reductions and norms",
    Class.COPY: "copies",
    Class.INDEXING: "indexing operators",
}
_NOUNS = {Class.MATMUL: "matmul", Class.CONVOLUTION: "convolution"}
_WHOLES = {
    Class.OPTIMIZER: "the optimizer",
    Class.INPUT: "waiting for input",
    Class.COMPILATION: "compilation",
    Class.COMMUNICATION: "communication",
}
_CHANGED = 0.05


def operators(pair: Pair, op_class: Class, entries: list[Entry]) -> Words:
    """More, larger or slower operators of one class."""
    extra, delta = pair.extra_calls(entries), pair.delta(entries)
    what = "flops" if op_class in (Class.MATMUL, Class.CONVOLUTION, Class.ATTENTION) else "bytes"
    old, new = (side.total(entries, what) for side in (pair.before, pair.after))
    growth = new / old - 1 if old and new else 0.0
    if extra * delta > 0:
        change = "more" if extra > 0 else "fewer"
    elif abs(growth) > _CHANGED and growth * delta > 0 and _accounts_for(pair, entries, growth):
        change = "larger" if growth > 0 else "smaller"
    else:
        change = "slower" if delta > 0 else "faster"
    subject = _PLURALS.get(op_class)
    name = f"{change} {subject} ({_leaders(pair, entries)})" if subject else f"{change} {entries[0].name}"
    detail = _calls(pair, entries, _NOUNS.get(op_class, "call"))
    if abs(growth) > _CHANGED:
        detail += f", with {units.number(1 + growth)}× the {'FLOPs' if what == 'flops' else 'bytes'}"
    if not extra and (abs(growth) <= _CHANGED or change in ("slower", "faster")):
        detail += f", {_times(pair, entries)}"
    return "copies" if op_class == Class.COPY else "operators", name, detail


def synchronisation(pair: Pair, entries: list[Entry]) -> Words:
    before, after, extra = pair.before.waits, pair.after.waits, pair.extra_waits()
    moves = {name: after.get(name, 0.0) - before.get(name, 0.0) for name in before | after}
    names = [name for name in sorted(moves, key=lambda name: -abs(moves[name])) if moves[name] * extra > 0]
    subject = "host-device synchronisation"
    if not extra:
        return "synchronisation", f"{subject} ({_leaders(pair, entries)})", _times(pair, entries)
    new, old = _count(sum(after.values()), "wait"), _count(sum(before.values()))
    detail = f"{new} for the device where {pair.before.name} has {old}; with the idle time that follows"
    return "synchronisation", f"{'less ' * (extra < 0)}{subject} ({', '.join(names[:2])})", detail


def whole(pair: Pair, op_class: Class, entries: list[Entry]) -> Words:
    detail = _calls(pair, entries) if pair.extra_calls(entries) else _times(pair, entries)
    return op_class.label, _WHOLES[op_class], detail


def waiting(pair: Pair, entries: list[Entry]) -> Words:
    less = "less " * (pair.delta(entries) < 0)
    name = f"{less}waiting outside operators (a sleep, I/O, a lock or another thread)"
    return "idle", name, _times(pair, entries)


def recomputation(pair: Pair, entries: list[Entry]) -> Words:
    working = [each for each in entries if each.op_class not in (Class.VIEW, Class.PYTHON, Class.AUTOGRAD)]
    old, new = (_count(side.calls(working)) for side in (pair.before, pair.after))
    detail = f"the backward pass repeats {new} forward calls where {pair.before.name}'s repeats {old}"
    less = "less " * (pair.delta(entries) < 0)
    return (
        "recomputation",
        f"{less}recomputation by checkpointing",
        f"{detail}; led by {_leaders(pair, working)}",
    )


def repeated(pair: Pair, many: Run, entries: list[Entry]) -> Words:
    name = f"{'less ' * (many is pair.before)}recomputation of the same operators"
    return (
        "recomputation",
        f"{name} ({_leaders(pair, entries)})",
        f"{_calls(pair, entries)}, on the same shapes",
    )


def fusion(pair: Pair, better: Run, worse: Run, entries: list[Entry]) -> Words:
    entries = [each for each in entries if each.role != Role.GRAPH]

    def runs(side: Run, other: Run) -> str:
        own = [each for each in entries if side.calls([each]) > other.calls([each])] or entries
        noun = "fused kernel" if all(each.role == Role.FUSED for each in own) else "call"
        calls = side.calls(own) - (other.calls(own) if own is not entries else 0)
        return f"{_count(calls, noun)} ({_names(sorted(own, key=lambda each: -pair.us(side, [each])))})"

    detail = f"{runs(pair.after, pair.before)} where {pair.before.name} runs {runs(pair.before, pair.after)}"
    return "fusion", "fusion gained" if better is pair.after else "fusion lost", detail


def graph_breaks(pair: Pair, fused: list[Entry], host: list[Entry]) -> Words:
    before, after = pair.before, pair.after
    reasons = [
        each
        for a, b in ((after, before), (before, after))
        for each in a.graph_breaks
        if each not in b.graph_breaks
    ]
    if len(after.graph_breaks) != len(before.graph_breaks):
        name = "graph breaks" if len(after.graph_breaks) > len(before.graph_breaks) else "fewer graph breaks"
    else:
        subject = "graph breaks" if after.graph_breaks else "compiled regions"
        name = f"{'more' if after.regions > before.regions else 'fewer'} {subject}"
    detail = f"{_count(after.regions, 'compiled region')} where {before.name} runs {_count(before.regions)}"
    detail += f", at {_one_clause(reasons[0])}" if reasons else ""
    detail += f"; guards, wrappers and Python {_signed(pair.delta(host))}"
    detail += f", fusion {_signed(pair.delta(fused))}" if fused else ""
    return "graph_breaks", name, detail


def guards(pair: Pair, entries: list[Entry]) -> Words:
    before, after = pair.before, pair.after
    detail = f"{_count(after.regions, 'compiled region')} where {before.name} runs {_count(before.regions)}"
    if reasons := after.graph_breaks or before.graph_breaks:
        return "graph_breaks", "compile guards and graph breaks", f"{detail}, at {_one_clause(reasons[0])}"
    return "compile", "compile guards and wrappers", detail


def loop(pair: Pair, many: Run, entries: list[Entry], views: list[Entry], host: list[Entry]) -> Words:
    name = "Python and dispatch overhead of many small calls, as in a loop"
    if many is pair.before:
        name = "less Python and dispatch overhead, from fewer calls than a loop makes"
    detail = f"{_calls(pair, entries + views)}; between operators {_signed(pair.delta(host))}"
    detail += f", inside them {_signed(pair.delta(entries))} ({_leaders(pair, entries)})"
    return "python", name, detail


def dtype(pair: Pair, entries: list[Entry], casts: list[Entry]) -> Words:
    largest = [max(entries, key=lambda each: abs(pair.delta([each])))]
    alike = [each for each in entries if each.op_class == largest[0].op_class]
    name = (
        f"dtype {pair.after.dtype(alike)} in place of {pair.before.dtype(alike)} ({_leaders(pair, entries)})"
    )
    detail = f"the operators take {_times(pair, entries)}"
    return "dtype", name, detail + (f"; casts and copies {_signed(pair.delta(casts))}" if casts else "")


def overhead(pair: Pair, entries: list[Entry], share: float) -> Words:
    """`share` is the part of the change that no other cause has claimed."""
    detail, delta = _times(pair, entries), pair.delta(entries)
    less, on_device = "less " * (delta < 0), pair.before.on_device and pair.after.on_device
    detail += "" if on_device else " outside operators"
    named = [each for each in entries if each.name and each.op_class != Class.RUNTIME]
    if named and delta:
        top = max(named, key=lambda each: pair.delta([each]) / delta)
        shares = [pair.delta([each]) / delta for each in named]
        # Time that only moved from one name to another, as into a wrapper, points at neither.
        if 0.5 < max(shares) < 1.5 and min(shares) > -0.25:
            detail += f", mostly in {top.name.removeprefix(ANNOTATION_PREFIX)}"
    if share < 1 - _CHANGED:
        detail += f"; {1 - share:.0%} of that change is counted with the calls that it dispatches"
    if on_device:
        return "idle", f"{less}device idle time, waiting for Python and dispatch", detail
    return "python", f"{less}Python and dispatch overhead", detail


def _accounts_for(pair: Pair, entries: list[Entry], growth: float) -> bool:
    """Whether work explains the change in time. Caches allow for much: twice the work, in 8 times as long."""
    old, new = (pair.us(side, entries) for side in (pair.before, pair.after))
    return not (old and new) or abs(math.log(new / old)) <= 3 * abs(math.log1p(growth))


def _leaders(pair: Pair, entries: list[Entry]) -> str:
    """The names that moved most in the direction of the whole."""
    sign = 1 if pair.delta(entries) >= 0 else -1
    moves = {each: sign * pair.delta([each]) for each in entries}
    ranked = sorted(moves, key=lambda each: -moves[each])
    return _names([each for each in ranked if moves[each] >= moves[ranked[0]] / 4] or ranked[:1], 2, False)


def _names(entries: list[Entry], most: int = 3, with_rest: bool = True) -> str:
    names = list(dict.fromkeys(each.name for each in entries if each.name))
    rest = f" and {len(names) - most} more" if with_rest and len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _calls(pair: Pair, entries: list[Entry], noun: str = "call") -> str:
    old, new = pair.before.calls(entries), pair.after.calls(entries)
    if old == new:
        return f"{_count(new, noun)} in both"
    return f"{_count(new, noun)} where {pair.before.name} runs {_count(old)}"


def _times(pair: Pair, entries: list[Entry]) -> str:
    old, new = (units.microseconds(pair.us(side, entries)) for side in (pair.before, pair.after))
    return f"{'none' if new == '0' else new} against {'none' if old == '0' else old}"


def _count(value: float, noun: str = "") -> str:
    if not value and not noun:
        return "none"
    text = f"{value:,.0f}" if abs(value - round(value)) < 1e-3 else units.number(value)
    return f"{text} {noun}{'s' * (text != '1')}" if noun else text


def _one_clause(reason: str) -> str:
    return f'"{reason.replace("; ", ", ")}"'


def _signed(us: float) -> str:
    return ("+" if us > 0 else "") + units.microseconds(us)
