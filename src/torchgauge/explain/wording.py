"""The kind, name and detail of each cause. A detail reads as the end of a sentence about the later run."""

import math

from torchgauge import units
from torchgauge.explain.breakdown import COMPILED_CODE, Entry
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
    Class.COMMUNICATION: "exposed communication",
    Class.RUNTIME: "launches and other runtime calls",
}
_CHANGED, _LEAST_PART = 0.05, 0.25


def operators(pair: Pair, op_class: Class, entries: list[Entry]) -> Words:
    """More, larger or slower operators of one class."""
    extra, delta = pair.extra_calls(entries), pair.delta(entries)
    what = "flops" if op_class in (Class.MATMUL, Class.CONVOLUTION, Class.ATTENTION) else "bytes"
    old, new = (side.total(entries, what) for side in (pair.before, pair.after))
    growth = new / old - 1 if old and new else 0.0
    recounted = [each for each in entries if pair.extra_calls([each])]
    if extra * delta > 0 and pair.delta(recounted) / delta > _LEAST_PART:
        change = "more" if extra > 0 else "fewer"
    elif abs(growth) > _CHANGED and growth * delta > 0 and _accounts_for(pair, entries, growth):
        change = "larger" if growth > 0 else "smaller"
    else:
        change = "slower" if delta > 0 else "faster"
    subject = _PLURALS.get(op_class, "operators" if len(entries) > 1 else "")
    name = f"{change} {subject} ({_leaders(pair, entries)})" if subject else f"{change} {entries[0].name}"
    detail = _calls(pair, entries, _NOUNS.get(op_class, "call"))
    if abs(growth) > _CHANGED:
        detail += f", with {units.number(1 + growth)}× the {'FLOPs' if what == 'flops' else 'bytes'}"
    if change in ("slower", "faster"):
        detail += f", {_times(pair, entries)}"
    return "copies" if op_class == Class.COPY else "operators", name, detail + _gone_and_new(pair, entries)


def kernel(pair: Pair, entry: Entry) -> Words:
    name = entry.kernel if entry.kernel == entry.name else f"{entry.kernel} ({entry.name})"
    return "kernel", name, _times(pair, [entry])


def synchronisation(pair: Pair, entries: list[Entry]) -> Words:
    waits = pair.extra_waits()
    names = list(waits or pair.before.waits | pair.after.waits)
    subject = "host-device synchronisation" + (f" ({', '.join(names[:2])})" if names else "")
    if not waits:
        return "synchronisation", subject, _times(pair, entries)
    before, after = (sum(calls for calls, _ in side.waits.values()) for side in (pair.before, pair.after))
    new, old, how = _count(after, "wait"), _count(before), ", as in .item()," * (names[0] == "aten::item")
    detail = f"{new} for the device{how} where {pair.before.name} has {old}; with the idle time that follows"
    return "synchronisation", f"{'less ' if after < before else ''}{subject}", detail


def whole(pair: Pair, op_class: Class, entries: list[Entry]) -> Words:
    detail = _times(pair, entries)
    if op_class == Class.OPTIMIZER and pair.extra_calls(entries):
        detail += f", in {_calls(pair, entries)}"
    return op_class.label, _WHOLES[op_class], detail


def waiting(pair: Pair, entries: list[Entry]) -> Words:
    less = "less " * (pair.delta(entries) < 0)
    name = f"{less}waiting outside operators (a sleep, I/O, a lock or another thread)"
    return "idle", name, _times(pair, entries)


def recomputation(pair: Pair, entries: list[Entry]) -> Words:
    working = [each for each in entries if each.op_class not in (Class.VIEW, Class.PYTHON, Class.AUTOGRAD)]
    old, new = (_count(side.calls(working)) for side in (pair.before, pair.after))
    detail = f"the backward pass repeats {new} forward calls where {pair.before.name}'s repeats {old}"
    name = f"{'less ' * (pair.delta(entries) < 0)}recomputation by checkpointing"
    return "recomputation", name, f"{detail}; led by {_leaders(pair, working)}"


def repeated(pair: Pair, many: Run, entries: list[Entry]) -> Words:
    name = f"{'fewer' if many is pair.before else 'more'} runs of the same operators, as in recomputation"
    detail = _calls(pair, entries) + ", on the same shapes" * bool(many.total(entries, "size"))
    return "recomputation", f"{name} ({_leaders(pair, entries)})", detail


def fusion(pair: Pair, better: Run, worse: Run, entries: list[Entry]) -> Words:
    entries = [each for each in entries if each.role != Role.GRAPH]

    def runs(side: Run, other: Run) -> str:
        own = [each for each in entries if side.calls([each]) > other.calls([each])] or entries
        if not side.calls(own) or (side is better and own is entries and not pair.of_role(Role.FUSED)):
            return COMPILED_CODE if side is better else "none"
        noun = "fused kernel" if all(each.role == Role.FUSED for each in own) else "call"
        calls = side.calls(own) - (other.calls(own) if own is not entries else 0)
        own = sorted(own, key=lambda each: -pair.us(side, [each]))
        return f"{_count(calls, noun)} ({_names(own, 3 if noun == 'call' else 1)})"

    detail = f"{runs(pair.after, pair.before)} where {pair.before.name} runs {runs(pair.before, pair.after)}"
    return "fusion", "fusion gained" if better is pair.after else "fusion lost", detail


def graph_breaks(pair: Pair, fused: list[Entry], host: list[Entry]) -> Words:
    before, after = pair.before, pair.after
    reasons = [each for each in after.graph_breaks if each not in before.graph_breaks]
    reasons += [each for each in before.graph_breaks if each not in after.graph_breaks]
    if len(after.graph_breaks) != len(before.graph_breaks):
        name = "graph breaks" if len(after.graph_breaks) > len(before.graph_breaks) else "fewer graph breaks"
    else:
        subject = "graph breaks" if after.graph_breaks else "compiled regions, as from graph breaks"
        name = f"{'more' if after.regions > before.regions else 'fewer'} {subject}"
    detail = f"{_regions(pair, reasons)}; guards, wrappers and Python {_signed(pair.delta(host))}"
    detail += f", fusion {_signed(pair.delta(fused))}" if fused else ""
    return "graph_breaks", name, detail


def guards(pair: Pair, entries: list[Entry]) -> Words:
    reasons = pair.after.graph_breaks or pair.before.graph_breaks
    if reasons:
        return "graph_breaks", "compile guards and graph breaks", _regions(pair, reasons)
    return "compile", "compile guards and wrappers", _regions(pair, reasons)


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
    # A trace alone cannot tell Python from a sleep.
    name = "Python and dispatch overhead" if pair.paired else "Python and untraced host time"
    name = "device idle time, waiting for the host" if pair.on_device else name
    detail, delta = (
        _times(pair, entries) + ("" if pair.on_device else " outside operators"),
        pair.delta(entries),
    )
    named = [each for each in entries if each.name and each.op_class != Class.RUNTIME and delta]
    shares = {each.name: pair.delta([each]) / delta for each in named}
    # Time that only moved from one name to another, as into a wrapper, points at neither.
    if shares and 0.5 < max(shares.values()) < 1.5 and min(shares.values()) > -0.25:
        name += f", mostly in {max(shares, key=shares.__getitem__).removeprefix(ANNOTATION_PREFIX)}"
    if share < 1 - _CHANGED:
        detail += f"; {1 - share:.0%} of that change is counted with the calls that it dispatches"
    return "idle" if pair.on_device else "python", f"{'less ' * (delta < 0)}{name}", detail


def _gone_and_new(pair: Pair, entries: list[Entry]) -> str:
    """Name what only one side has: the kernels of one operator, or else the operators."""

    def runs(side: Run, entry: Entry) -> float:
        # A small operator may have no time left once the profiler's cost is taken off.
        return pair.us(side, [entry]) if entry.kernel else side.calls([entry])

    text, members = "", entries if entries[1:] else pair.kernels[entries[0]]
    for word, here, there in (("gone", pair.before, pair.after), ("new", pair.after, pair.before)):
        if only := [each for each in members if runs(here, each) and not runs(there, each)]:
            text += f"; {word}: {_names(sorted(only, key=lambda each: -pair.us(here, [each])), 1)}"
    return text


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
    names = list(dict.fromkeys(each.kernel or each.name for each in entries if each.name))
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
    if not value:
        return f"no {noun}s" if noun else "none"
    text = f"{value:,.0f}" if abs(value - round(value)) < 1e-3 else units.number(value)
    return f"{text} {noun}{'s' * (text != '1')}" if noun else text


def _regions(pair: Pair, reasons: list[str]) -> str:
    old, new = _count(pair.before.regions), _count(pair.after.regions, "compiled region")
    place = f', at "{reasons[0].replace("; ", ", ")}"' if reasons else ""
    return f"{new} where {pair.before.name} runs {old}{place}"


def _signed(us: float) -> str:
    return ("+" if us > 0 else "") + units.microseconds(us)
