"""Find the work that compiled code has replaced between two traces."""

import re
from collections import defaultdict

from torchgauge.explain.atoms import Atom, Atoms
from torchgauge.operators.classes import COMPILED_GRAPH, FUSED_KERNEL, Class

_FUSED = re.compile(FUSED_KERNEL)
_OPAQUE = re.compile(rf"{COMPILED_GRAPH}|Torch-Compiled Region|CompiledFunction(Backward)?$")
_FUSIBLE = (Class.POINTWISE, Class.REDUCTION, Class.COPY, Class.INDEXING)
_WORTH_NAMING = 0.1


def fusion(before: Atoms, after: Atoms) -> tuple[str, list[Atom]]:
    """Name and list the compiled work that only one side has, with the operators that gave way to it.

    One kernel can replace operators of several classes, and some calls of them may remain.
    """
    sides = (before, after)
    both = [*before, *(atom for atom in after if atom not in before)]
    group = [atom for atom in both if _is_compiled(atom) and (atom in before) != (atom in after)]
    compiled = [sum(side[atom].mean() for atom in side if _is_compiled(atom)) for side in sides]
    if 2 * min(compiled) < max(compiled):
        less, more = map(_by_name, sides if compiled[0] < compiled[1] else sides[::-1])
        eager = (atom for atom in both if atom.op_class in _FUSIBLE and not _is_compiled(atom))
        group += [atom for atom in eager if 2 * more[_name(atom)] < less[_name(atom)]]

    classes: dict[str, float] = defaultdict(float)
    for atom in group:
        if not _is_opaque(atom):
            classes[atom.op_class.label] += sum(side[atom].mean() for side in sides if atom in side)
    least = _WORTH_NAMING * sum(classes.values())
    name = " and ".join(each for each in sorted(classes, key=lambda c: -classes[c]) if classes[each] >= least)
    if any(map(_is_opaque, group)):
        name = f"{name} against compiled code" if name else "compiled code"
    return name, group


def _name(atom: Atom) -> str:
    return atom.operator or atom.kernel


def _by_name(side: Atoms) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for atom, samples in side.items():
        times[_name(atom)] += samples.mean()
    return times


def _is_opaque(atom: Atom) -> bool:
    """Whether this is time in a compiled graph whose kernels the trace does not show."""
    return not atom.kernel and _OPAQUE.match(atom.operator) is not None


def _is_compiled(atom: Atom) -> bool:
    fused = atom.op_class in _FUSIBLE and _FUSED.match(atom.kernel or atom.operator) is not None
    return fused or _is_opaque(atom)
