"""Joining loops into kernels, greedily by the memory traffic that they share."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from torchgauge.estimates.compiled import walks
from torchgauge.estimates.compiled.lowering import LoopBody, Read
from torchgauge.estimates.compiled.values import Value
from torchgauge.records.oplog import item_bytes

_ROUNDS, _MOST_LOOPS, _FARTHEST, _FEWEST_SHARED_BYTES = 10, 64, 64, 10
_MOST_BATCHED_TENSORS = 250
# Sums over rows and over columns share a kernel from these sizes on.
_MIXED_ELEMENTS, _MIXED_ROWS, _MIXED_COLUMNS = 5 * 2**20, 4096, 2**14


class FusedKernel:
    """Loops that run as one kernel of `count` rounds with `span` inside each, or a library call.

    `members` and `ancestors` have a bit for each loop: its own, and all that must run before it.
    """

    def __init__(self, body: LoopBody, place: int) -> None:
        value = body.value
        self.bodies, self.first, self.last = [body], place, place
        self.count, self.span, self.library = value.count, value.span, value.kind == "library"
        self.writes = dict.fromkeys(value.results if self.library else [value])
        self.reads = dict(body.reads)
        self.accesses = {(each, walk.essence) for each, walk in body.reads}
        if value.kind != "scatter":
            self.accesses.add((value, walks.in_order(value.spec.numel)))
        self.members, self.ancestors = 1 << place, 0
        self.before: dict[FusedKernel, None] = {}
        self.after: dict[FusedKernel, None] = {}

    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(each for each, _ in self.reads))

    def absorb(self, other: "FusedKernel") -> None:
        if other.span > self.span:
            self.count, self.span = other.count, other.span
        self.bodies += other.bodies
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.writes |= other.writes
        self.reads = {read: None for read in self.reads | other.reads if read[0] not in self.writes}
        self.accesses |= other.accesses
        self.members |= other.members
        self.ancestors = (self.ancestors | other.ancestors) & ~self.members
        for each in other.before:
            del each.after[other]
            _connect(each, self)
        for each in other.after:
            del each.before[other]
            _connect(self, each)
        other.bodies = []
        waiting, inherited = list(self.after), self.members | self.ancestors
        while waiting:
            if inherited & ~(each := waiting.pop()).ancestors:
                each.ancestors |= inherited
                waiting += each.after


def _connect(first: FusedKernel, second: FusedKernel) -> None:
    if first is not second:
        first.after[second] = second.before[first] = None


def fuse(bodies: list[LoopBody]) -> list[FusedKernel]:
    """The kernels, by the place of their first loops. That need not be an order in which they can run."""
    kernels = [FusedKernel(body, place) for place, body in enumerate(bodies)]
    writers = {value: kernel for kernel in kernels for value in kernel.writes}
    for kernel in kernels:
        for value in kernel.inputs():
            if writer := writers.get(value):
                _connect(writer, kernel)
                kernel.ancestors |= writer.ancestors | writer.members
    for _ in range(_ROUNDS):
        before = len(kernels)
        kernels = _fuse_once(kernels)
        if len(kernels) == before:
            break
    for rows, columns in list(_neighbours(kernels)):
        for pair in ((rows, columns), (columns, rows)):
            if rows.bodies and columns.bodies and _mixes(*pair):
                shape = pair[0].count, pair[0].span
                pair[0].absorb(pair[1])
                pair[0].count, pair[0].span = shape
    _batch([each for each in kernels if each.bodies])
    return sorted((each for each in kernels if each.bodies), key=lambda each: each.first)


def _neighbours(kernels: list[FusedKernel]) -> Iterator[tuple[FusedKernel, FusedKernel]]:
    """The pairs of generated kernels that use one buffer."""
    sharing: defaultdict[Value, list[FusedKernel]] = defaultdict(list)
    for kernel in kernels:
        if not kernel.library:
            for value in (*kernel.writes, *kernel.inputs()):
                sharing[value].append(kernel)
    pairs = (
        (one, other)
        for group in sharing.values()
        for place, one in enumerate(group)
        for other in group[place + 1 : place + 1 + _FARTHEST]
    )
    yield from dict.fromkeys(pairs)


def _fuse_once(kernels: list[FusedKernel]) -> list[FusedKernel]:
    scored = [
        ((one.span > 1) == (other.span > 1), saving, -_distance(one, other), place, one, other)
        for place, (one, other) in enumerate(_neighbours(kernels))
        if (saving := _saving(one, other))
    ]
    merged: dict[FusedKernel, FusedKernel] = {}
    for *_, one, other in sorted(scored, key=lambda each: (*each[:3], -each[3]), reverse=True):
        while one in merged:
            one = merged[one]
        while other in merged:
            other = merged[other]
        if one is not other and _saving(one, other):
            one.absorb(other)
            merged[other] = one
    return sorted((each for each in kernels if each.bodies), key=lambda each: each.first)


def _distance(one: FusedKernel, other: FusedKernel) -> int:
    return max(abs(one.first - other.last), abs(other.first - one.last))


def _saving(one: FusedKernel, other: FusedKernel) -> int:
    """The bytes that both move, or 0 if they cannot be one kernel."""
    if one.ancestors & other.members:
        one, other = other, one
    if len(one.bodies) + len(other.bodies) > _MOST_LOOPS or not _loops_agree(one, other):
        return 0
    shared = one.accesses & other.accesses
    if other.ancestors & one.members:
        passed = [(value, walk.essence) for value, walk in other.reads if value in one.writes]
        if _must_wait_between(one, other) or not all(_arrives(read, one) for read in passed):
            return 0
        shared = shared.union(passed)
    elif _distance(one, other) > _FARTHEST:
        return 0
    saving = sum(_bytes(read) for read in shared)
    return saving if saving >= _FEWEST_SHARED_BYTES or other.ancestors & one.members else 0


def _loops_agree(one: FusedKernel, other: FusedKernel) -> bool:
    if (one.span > 1) == (other.span > 1):
        return (one.count, one.span) == (other.count, other.span)
    pointwise, reduction = (one, other) if other.span > 1 else (other, one)
    if pointwise.count == reduction.count * reduction.span:
        # A loop that transposes is cut into tiles, which a reduction's rows are not.
        return not any(
            walk.distinct == pointwise.count and walk.levels[-1][1] > 1 for _, walk in pointwise.reads
        )
    return pointwise.count == reduction.count


def _must_wait_between(one: FusedKernel, other: FusedKernel) -> bool:
    return any(each is not one and each.ancestors & one.members for each in other.before)


def _arrives(read: Read, writer: FusedKernel) -> bool:
    """Whether each round of the reader needs only what the same round of the writer computes."""
    value, walk = read
    if value.kind == "scatter" or walk.irregular:
        return False
    # A pointwise kernel can put its loops in any order.
    reorders = writer.span == 1 and not walk.repeats and walk.distinct == value.spec.numel
    return reorders or walk == walks.in_order(value.spec.numel)


def _bytes(read: Read) -> int:
    return read[1].distinct * item_bytes(read[0].spec.dtype)


def _mixes(rows: FusedKernel, columns: FusedKernel) -> bool:
    """Whether one sums the rows of a tall matrix and the other its columns, as a norm's gradients do."""
    sums = [body for body in columns.bodies if body.value.kind == "reduction"]
    if not sums or any(body.unsplit != (rows.span, rows.count) or body.value.name != "sum" for body in sums):
        return False
    elements = rows.count * rows.span
    tall = elements >= _MIXED_ELEMENTS and rows.count >= max(_MIXED_ROWS, 2 * rows.span)
    if not tall or rows.span > _MIXED_COLUMNS or rows.ancestors & columns.members:
        return False
    passed = [value for value in columns.inputs() if value in rows.writes]
    if _must_wait_between(rows, columns) or any(value.spec.numel != elements for value in passed):
        return False
    whole = [{value for value, walk in each.reads if walk.distinct == elements} for each in (rows, columns)]
    return bool(passed or whole[0] & whole[1])


def _batch(kernels: list[FusedKernel]) -> None:
    """The loops of `foreach` operators share kernels whatever their sizes."""
    batched = [
        kernel
        for kernel in kernels
        if kernel.span == 1 and any(each.batched for body in kernel.bodies for each in body.inlined)
    ]
    open_kernels: list[FusedKernel] = []
    for kernel in batched:
        for other in itertools.islice(reversed(open_kernels), _FARTHEST):
            room = len(other.reads) + len(other.writes) < _MOST_BATCHED_TENSORS
            if room and not (kernel.ancestors & other.members or other.ancestors & kernel.members):
                other.absorb(kernel)
                other.count += kernel.count
                break
        else:
            open_kernels.append(kernel)
