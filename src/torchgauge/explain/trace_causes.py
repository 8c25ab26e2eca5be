"""Split the change in step time between two traces into causes that add up.

Work is compared under the finest name that both traces share: by kernel where an operator launches the
same kernels in both, else by operator, else by class. So a kernel that fusion or another vendor has
replaced is set against its replacement, and does not show as one large gain and one large loss.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from torchgauge import units
from torchgauge.explain.atoms import Atom, Atoms
from torchgauge.explain.fusion import fusion
from torchgauge.explain.noise import FOR_TOTAL, Samples, beyond_noise
from torchgauge.operators.classes import Class
from torchgauge.records.base import Cause, Explanation
from torchgauge.traces.budget import Part
from torchgauge.traces.names import short_name

_LUMPS = {
    Part.INPUT: ("input", "waiting for input"),
    Part.COMPILATION: ("compilation", "compilation"),
    Part.COMMUNICATION: ("communication", "exposed communication"),
    Part.SYNCHRONISATION: ("synchronisation", "host-device synchronisation"),
    Part.RUNTIME: ("runtime", "launches and other runtime calls"),
    Part.PYTHON: ("python", "Python and untraced host time"),
}
_IDLE = ("idle", "device idle, waiting for the host")
_STANDS_OUT = 1 / 3

Label = tuple[str, str]


def explain(before: Atoms, after: Atoms, subject: str) -> Explanation:
    """Explain the change in `subject`, such as "A step". Both sides need at least one atom."""
    labels = _work_labels(before, after) | _host_labels(before, after)
    members: dict[Label, list[Atom]] = defaultdict(list)
    for atom in dict.fromkeys([*before, *after]):
        members[labels[atom]].append(atom)
    causes = []
    for (kind, name), group in members.items():
        old, new = _sum(before, group), _sum(after, group)
        if abs(delta := float(new.mean() - old.mean())) > 1e-7:
            detail = f"{units.microseconds(old.mean())} to {units.microseconds(new.mean())}"
            detail += _replacement(before, after, group) if kind in ("operator", "class") else ""
            causes.append(Cause(kind, name, delta, detail, beyond_noise(old, new)))
    causes.sort(key=lambda cause: (-abs(cause.delta_us), cause.name))
    old, new = _sum(before, before), _sum(after, after)
    return Explanation(float(new.mean() - old.mean()), causes, _summary(subject, old, new, causes))


def _sum(side: Atoms, group: Iterable[Atom]) -> Samples:
    zero = np.zeros_like(next(iter(side.values())))
    return sum((side[atom] for atom in group if atom in side), zero)


def _is_work(atom: Atom) -> bool:
    return atom.part in (Part.COMPUTE, Part.TRANSFER, Part.OPERATORS) and not atom.idle


def _work_labels(before: Atoms, after: Atoms) -> dict[Atom, Label]:
    sides = [{atom: times for atom, times in side.items() if _is_work(atom)} for side in (before, after)]
    kernels: list[dict[str, set[str]]] = [defaultdict(set), defaultdict(set)]
    for side, by_operator in zip(sides, kernels, strict=True):
        for atom in side:
            by_operator[atom.operator].add(atom.kernel)
    shared = (kernels[0].keys() & kernels[1].keys()) - {""}
    same = {operator for operator in shared if kernels[0][operator] == kernels[1][operator]}
    everywhere = ({atom.kernel for atom in sides[0]} & {atom.kernel for atom in sides[1]}) - {""}

    name, fused = fusion(*sides)
    labels: dict[Atom, Label] = dict.fromkeys(fused, ("class", name))
    rest: dict[Class, list[Atom]] = defaultdict(list)
    for atom in dict.fromkeys([*sides[0], *sides[1]]):
        if atom in labels:
            continue
        if atom.op_class == Class.OPTIMIZER:
            # Its operators change with `foreach` and `fused`, and the model uses the same ones.
            labels[atom] = ("class", atom.op_class.label)
        elif atom.kernel in everywhere and (atom.operator in same or atom.operator not in shared):
            labels[atom] = ("kernel", _kernel_label(atom, atom.operator in same))
        elif atom.operator in shared:
            labels[atom] = ("operator", atom.operator)
        else:
            rest[atom.op_class].append(atom)
    for op_class, group in rest.items():
        names = {("operator", a.operator) if a.operator else ("kernel", short_name(a.kernel)) for a in group}
        labels |= dict.fromkeys(group, names.pop() if len(names) == 1 else ("class", op_class.label))
    return labels


def _kernel_label(atom: Atom, with_operator: bool) -> str:
    short = short_name(atom.kernel)
    return f"{short} ({atom.operator})" if with_operator and atom.operator != atom.kernel else short


def _host_labels(before: Atoms, after: Atoms) -> dict[Atom, Label]:
    """Time that is not the work itself goes in lumps, from which a name that stands out is taken."""
    lumps: dict[Label, list[Atom]] = defaultdict(list)
    for atom in dict.fromkeys([*before, *after]):
        if not _is_work(atom):
            lumps[_IDLE if atom.idle and atom.part >= Part.RUNTIME else _LUMPS[atom.part]].append(atom)
    labels = {atom: lump for lump, group in lumps.items() for atom in group}
    for lump in (_IDLE, _LUMPS[Part.PYTHON]):
        deltas: dict[str, float] = defaultdict(float)
        for atom in lumps[lump]:
            deltas[atom.operator] += _sum(after, [atom]).mean() - _sum(before, [atom]).mean()
        net, moved = abs(sum(deltas.values())), sum(map(abs, deltas.values()))
        for atom in lumps[lump]:
            # A renamed range moves much time and changes none, so it must also show in the net change.
            if atom.operator and 2 * net >= abs(deltas[atom.operator]) > _STANDS_OUT * moved:
                labels[atom] = (lump[0], f"{lump[1]} in {atom.operator}")
    return labels


def _replacement(before: Atoms, after: Atoms, group: list[Atom]) -> str:
    """Say which names of a group are on one side only, the largest first."""
    operators = len({atom.operator for atom in group}) > 1
    times: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for side, by_name in zip((before, after), times, strict=True):
        for atom in group:
            if atom in side:
                name = (operators and atom.operator) or short_name(atom.kernel)
                by_name[name] += side[atom].mean()
    text = ""
    for word, here, there in (("gone", times[0], times[1]), ("new", times[1], times[0])):
        if only := sorted(here.keys() - there.keys() - {""}, key=lambda name: (-here[name], name)):
            text += f"; {word}: {only[0]}" + (f" and {len(only) - 1} more" if len(only) > 1 else "")
    return text


def _summary(subject: str, old: Samples, new: Samples, causes: list[Cause]) -> str:
    before, after = old.mean(), new.mean()
    text = f"{subject} goes from {units.microseconds(before)} to {units.microseconds(after)}"
    text += f" ({after / before - 1:+.1%})"
    noise = beyond_noise(old, new, FOR_TOTAL)
    text += {True: ", beyond step-to-step noise.", False: ", within step-to-step noise.", None: "."}[noise]
    if causes and (noise is not False or causes[0].beyond_noise):
        text += f" The largest cause is {_in_words(causes[0])}"
        # The largest cause may work against the change, and then it does not explain it.
        along = next((cause for cause in causes if cause.delta_us * (after - before) > 0), causes[0])
        text += "." if along is causes[0] else f"; the largest the other way is {_in_words(along)}."
    return text


def _in_words(cause: Cause) -> str:
    return (
        f"{cause.name}: {units.microseconds(abs(cause.delta_us))} {'more' if cause.delta_us > 0 else 'less'}"
    )
