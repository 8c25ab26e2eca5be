"""Gather entries into causes.

One change to a program moves many entries at once: a loop over items adds Python, views, small products
and a concatenation. Each rule below recognises one kind of change by calls, shapes and types, and claims
its entries. What no rule claims is compared by class of operator.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torchgauge.explain import wording
from torchgauge.explain.breakdown import COMPILED_CODE, Entry
from torchgauge.explain.roles import COMPILED_REGION, Role
from torchgauge.explain.runs import Pair, Run, Weights
from torchgauge.operators.classes import Class

_FUSIBLE = (Class.POINTWISE, Class.REDUCTION, Class.COPY, Class.INDEXING, Class.OTHER)
_ARITHMETIC = (Class.POINTWISE, Class.REDUCTION)
_CAST = re.compile(r"aten::(to|_to_copy|type_as)$")
_ELEMENTARY = re.compile(r"aten::(add|r?sub|mul|div|neg|pow|square|sum|exp|sqrt)_?$")
_JOIN = re.compile(r"aten::(cat|stack|concat|[hv]stack)$")
_OPAQUE = re.compile(f"{COMPILED_CODE}|{COMPILED_REGION}|CompiledFunction(Backward)?$")
# Fewer extra calls than this are no loop, and a call that adds less time than this is all dispatch.
_LOOP_CALLS, _TINY_CALL_US = 7, 4.0
_MOST_DISPATCH_US, _WAKING_SHARE = 12.0, 0.2
# The most Python that goes with one call of a loop, a checkpoint or compiled code, profiler included.
_MOST_PYTHON_US = 200.0
# Giving fresh pages back, which happens between operators, costs up to this share of touching them.
_RELEASE_SHARE, _MANY_FAULTS = 0.3, 100


@dataclass
class Group:
    kind: str
    name: str
    detail: str
    weights: Weights


class Grouping:
    """Every entry ends up in `groups` with weights that sum to one."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.groups = pair, list[Group]()
        self._free = dict.fromkeys(pair.entries)
        self._overhead, self._overhead_left = list[Entry](), 1.0
        self._hidden_kernels()
        self._overhead = self._of_role(Role.OVERHEAD, Role.VIEW)
        self._take(self._overhead)

        self._synchronisation()
        self._wholes()
        self._recomputation()
        self._compiled()
        for few, many in ((pair.before, pair.after), (pair.after, pair.before)):
            self._loop(few, many)
        self._dtype()
        for few, many in ((pair.before, pair.after), (pair.after, pair.before)):
            self._written_out(few, many)
            self._repeated(few, many)
        self._classes()
        self._guards()
        self._share_dispatch()
        if self._overhead_left > 0:
            self._add(*wording.overhead(pair, self._overhead, self._overhead_left), [], overhead=1.0)

    def _hidden_kernels(self) -> None:
        """On a CPU, only our own captures show the kernels of compiled code. Else they are its own time."""
        pair = self.pair
        opaque = [each for each in pair.entries if _OPAQUE.match(each.name)]
        if not opaque or pair.of_role(Role.FUSED) or pair.before.on_device or pair.after.on_device:
            return
        better, worse = sorted((pair.before, pair.after), key=lambda side: not pair.us(side, opaque))
        graphs = [each for each in opaque if each.name == COMPILED_CODE]
        if not pair.us(worse, opaque) and (replaced := self._replaced(better, worse)):
            self._add(*wording.fusion(pair, better, worse, replaced), opaque + replaced)
        elif graphs and not pair.paired and pair.before.regions == pair.after.regions:
            self._add("class", *wording.operators(pair, Class.OTHER, graphs)[1:], graphs)

    def _synchronisation(self) -> None:
        """A wait lets the device run dry, but for no longer than the host spends on the waiting calls."""
        pair, entries = self.pair, self._of_role(Role.SYNCHRONISATION)
        waits, share = pair.extra_waits(), 0.0
        if waits and pair.on_device:
            extra, us = np.sum(list(waits.values()), axis=0).tolist()
            sign = 1 if extra > 0 else -1
            calls = abs(extra) + max(0.0, sign * pair.extra_calls(pair.of_role(Role.VIEW)))
            share = self._share_up_to(sign * (max(0.0, sign * us) + calls * _MOST_DISPATCH_US))
        if entries or share:
            self._add(*wording.synchronisation(pair, entries), entries, overhead=share)

    def _wholes(self) -> None:
        for op_class, entries in _by_class(self._of_role(Role.WHOLE)).items():
            self._add(*wording.whole(self.pair, op_class, entries), entries)
        if entries := self._of_role(Role.WAITING):
            # Going to sleep and waking up again keep the processor busy for a little.
            waking = 0 < self.pair.delta(self._overhead) / (self.pair.delta(entries) or 1.0) < _WAKING_SHARE
            self._add(*wording.waiting(self.pair, entries), entries, overhead=waking)

    def _recomputation(self) -> None:
        if entries := self._of_role(Role.RECOMPUTATION):
            # Checkpointing also runs Python for every tensor that it saves, in both passes.
            share = self._share_up_to(self.pair.extra_calls(entries) * _MOST_PYTHON_US)
            self._add(*wording.recomputation(self.pair, entries), entries, overhead=share)

    def _compiled(self) -> None:
        """Fused kernels are set against the operators that they replace."""
        pair, sides = self.pair, (self.pair.before, self.pair.after)
        kernels = [each for each in self._of_role(Role.FUSED) if each.op_class != Class.MATMUL]
        eager = [each for each in self._of_role(Role.OPERATOR) if each.op_class in _FUSIBLE]
        better, worse = sorted(sides, key=lambda side: (not side.calls(kernels), side.calls(kernels + eager)))
        fusion, replaced = [], self._replaced(better, worse)
        # Kernels that only change their names are no change in fusion, nor are new ones that replace nothing.
        split = pair.extra_calls(kernels) and worse.calls(kernels)
        if split or (replaced and any(pair.extra_calls([each]) for each in kernels)):
            fusion = kernels + replaced + self._of_role(Role.GRAPH)
        breaks = len(pair.before.graph_breaks) != len(pair.after.graph_breaks)
        if all(side.compiled for side in sides) and (breaks or pair.before.regions != pair.after.regions):
            wrappers = self._of_role(Role.GUARDS) + ([] if fusion else self._of_role(Role.GRAPH))
            words = wording.graph_breaks(pair, fusion, wrappers + self._overhead)
            self._add(*words, fusion + wrappers, overhead=1.0)
        elif fusion:
            self._add(*wording.fusion(pair, better, worse, fusion), fusion)

    def _replaced(self, better: Run, worse: Run) -> list[Entry]:
        eager = (each for each in self._of_role(Role.OPERATOR) if each.op_class in _FUSIBLE)
        return [each for each in eager if better.calls([each]) < worse.calls([each])]

    def _loop(self, few: Run, many: Run) -> None:
        """Many more calls that do no more work, or too little to outweigh their dispatch."""
        pair, split, tiny = self.pair, list[Entry](), list[Entry]()

        def extra(entries: list[Entry]) -> float:
            return many.calls(entries) - few.calls(entries)

        for op_class, entries in _by_class(self._of_role(Role.OPERATOR)).items():
            if extra(entries) < _LOOP_CALLS or op_class == Class.COPY:
                continue
            added_us = pair.us(many, entries) - pair.us(few, entries)
            if self._same_work(few, many, entries):
                split += entries
            elif extra(entries) >= 2 * _LOOP_CALLS and added_us < _TINY_CALL_US * extra(entries):
                tiny += entries
        if split:
            # All else that runs once per item, what that replaces, and what joins the results.
            split += [
                each
                for each in self._of_role(Role.OPERATOR)
                if not 0 <= extra([each]) < (1 if _JOIN.match(each.name) else _LOOP_CALLS)
            ]
        entries, views = list(dict.fromkeys(split + tiny)), pair.of_role(Role.VIEW)
        sign = 1 if many is pair.after else -1
        share = self._share_up_to(sign * max(extra(entries), extra(entries + views)) * _MOST_PYTHON_US)
        # On a device, small calls are a cause only if they leave it idle, and so make their side the slower.
        cost = sign * (pair.delta(entries) + share * pair.delta(self._overhead))
        if entries and (not many.on_device or (share and cost > 0)):
            self._add(*wording.loop(pair, many, entries, views, self._overhead), entries, overhead=share)

    def _same_work(self, few: Run, many: Run, entries: list[Entry]) -> bool:
        """Whether the work grew far less than the calls did. Without shapes, time stands in for it."""
        if not few.calls(entries):
            return False
        growth = many.calls(entries) / few.calls(entries) - 1
        old, new = (side.total(entries, "size") for side in (few, many))
        if old and new:
            return new <= old * (1 + min(0.1 * growth, 1.0))
        return self.pair.us(many, entries) <= self.pair.us(few, entries) * (1 + 0.4 * growth)

    def _dtype(self) -> None:
        pair, changed = self.pair, list[Entry]()
        classes = _by_class(self._of_role(Role.OPERATOR))
        copies = classes.pop(Class.COPY, [])
        for entries in classes.values():
            old, new = pair.before.dtype(entries), pair.after.dtype(entries)
            if old and new and old != new:
                changed += entries
        if changed:
            alike = pair.before.dtype(copies) == pair.after.dtype(copies)
            casts = [e for e in copies if _CAST.match(e.name) or not (alike or pair.extra_calls([e]))]
            self._add(*wording.dtype(pair, changed, casts), changed + casts)

    def _written_out(self, few: Run, many: Run) -> None:
        """One operator, such as a layer norm or attention, against the several that spell it out."""
        pair, entries = self.pair, self._of_role(Role.OPERATOR)
        gone = [e for e in entries if e.op_class in (*_ARITHMETIC, Class.ATTENTION, Class.OTHER)]
        # A kernel whose operator is not known says nothing of how the code is written.
        gone = [each for each in gone if few.calls([each]) > many.calls([each]) and not self._is_kernel(each)]
        gone = [each for each in gone if not _ELEMENTARY.match(each.name)]
        attention = any(each.op_class == Class.ATTENTION for each in gone)
        classes = (*_ARITHMETIC, Class.MATMUL, Class.COPY) if attention else _ARITHMETIC
        parts = [each for each in entries if each.op_class in classes and each not in gone]
        grown = [
            each for each in parts if many.calls([each]) > few.calls([each]) and not self._is_kernel(each)
        ]
        lost, gained = few.calls(gone) - many.calls(gone), many.calls(parts) - few.calls(parts)
        products = [e for e in entries if e.op_class in (Class.MATMUL, Class.CONVOLUTION) and e not in parts]
        if gone and len(grown) > 1 and gained >= 2 * lost and not pair.extra_calls(products):
            self._add(*wording.fusion(pair, few, many, gone + grown), gone + grown)

    def _repeated(self, few: Run, many: Run) -> None:
        """More calls of several classes, all with shapes that the other side runs too."""
        entries = self._of_role(Role.OPERATOR)
        if any(many.calls([each]) < few.calls([each]) for each in entries if each.op_class != Class.COPY):
            return  # another computation, and not the same one again
        grown = [each for each in entries if many.calls([each]) > few.calls([each])]
        grown = [each for each in grown if many.signatures([each]) <= few.signatures([each])]
        deltas = [abs(self.pair.delta(members)) for members in _by_class(grown).values()]
        if len(deltas) > 1 and max(deltas) < 0.9 * sum(deltas):
            self._add(*wording.repeated(self.pair, many, grown), grown)

    def _classes(self) -> None:
        for op_class, entries in _by_class(self._of_role(Role.OPERATOR, Role.FUSED)).items():
            if not self.pair.paired:
                self._finest(op_class, entries)
                continue
            for members in [[each] for each in entries] if op_class == Class.OTHER else [entries]:
                self._add(*wording.operators(self.pair, op_class, members), members)

    def _finest(self, op_class: Class, entries: list[Entry]) -> None:
        """Split a class by the finest name that two traces share, which is then the kind of the cause.

        That is the kernel where an operator launches the same ones in both. Operators whose calls differ
        stay together, so that one which another has replaced does not show as a gain and a loss.
        """
        pair = self.pair
        changed = [each for each in entries if pair.extra_calls([each])]
        for members in filter(None, [changed, *([each] for each in entries if each not in changed)]):
            kind, name, detail = wording.operators(pair, op_class, members)
            in_speed_only = members is not changed and name.startswith(("slower", "faster"))
            kernels = pair.kernels[members[0]]
            shared = all(pair.us(side, [each]) for side in (pair.before, pair.after) for each in kernels)
            if in_speed_only and kernels and shared:
                self._take(members)
                self.groups += [Group(*wording.kernel(pair, each), {each: 1.0}) for each in kernels]
                continue
            if in_speed_only or op_class != Class.COPY:
                kind = "class" if members[1:] else "kernel" if self._is_kernel(members[0]) else "operator"
            self._add(kind, name, detail, members)

    def _guards(self) -> None:
        pair = self.pair
        if entries := self._of_role(Role.GUARDS, Role.GRAPH):
            # Part of the way into compiled code is Python that records no event.
            share = self._share_up_to((pair.after.regions - pair.before.regions) * _MOST_PYTHON_US)
            self._add(*wording.guards(pair, entries), entries, overhead=share)

    def _share_dispatch(self) -> None:
        """A call that is added or removed brings the Python around it, as far as that is plausible."""
        pair = self.pair
        available = pair.delta(self._overhead) * self._overhead_left
        sign = 1 if available > 0 else -1
        faults = sign * (pair.after.profiled_page_faults - pair.before.profiled_page_faults) > _MANY_FAULTS
        claims = []
        for group in self.groups:
            entries = [each for each in group.weights if each.role in (Role.OPERATOR, Role.FUSED)]
            if group.kind == Class.OPTIMIZER.label and pair.on_device:
                entries = list(group.weights)
            release = _RELEASE_SHARE * sign * pair.delta(entries) if faults else 0.0
            claims.append(max(0.0, sign * pair.extra_calls(entries) * _MOST_DISPATCH_US, release))
        if not available or not any(claims):
            return
        whole = max(sum(claims), abs(available))
        for group, claim in zip(self.groups, claims, strict=True):
            for entry in self._overhead if claim else ():
                group.weights[entry] = group.weights.get(entry, 0.0) + self._overhead_left * claim / whole
        self._overhead_left *= 1 - sum(claims) / whole

    def _share_up_to(self, most_us: float) -> float:
        """The share of the change in overhead that this much time is; none if they differ in sign."""
        delta = self.pair.delta(self._overhead)
        return min(1.0, most_us / delta) if most_us * delta > 0 else 0.0

    def _is_kernel(self, entry: Entry) -> bool:
        return any(each.kernel == entry.name for each in self.pair.kernels[entry])

    def _of_role(self, *roles: Role) -> list[Entry]:
        return [entry for entry in self._free if entry.role in roles]

    def _take(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            del self._free[entry]

    def _add(self, kind: str, name: str, detail: str, entries: list[Entry], overhead: float = 0.0) -> None:
        """Claim the entries, and a share of the overhead as far as any is left."""
        self._take(entries)
        weights = dict.fromkeys(entries, 1.0)
        if share := min(overhead, self._overhead_left):
            weights |= dict.fromkeys(self._overhead, share)
            self._overhead_left -= share
        self.groups.append(Group(kind, name, detail, weights))


def _by_class(entries: list[Entry]) -> dict[Class, list[Entry]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.op_class].append(entry)
    return dict(found)
