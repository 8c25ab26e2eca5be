"""What a process asks of the GPU's allocator: its setup, and then the logged step over and over."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torchgauge.estimates.allocator import AllocatorSettings, CacheBlock, CachingAllocator, DeviceFull
from torchgauge.estimates.workspaces import Workspace
from torchgauge.records.oplog import Allocation, OpLog

# A move is a slot, and one of these or another slot to hand its block to. Taking into a full slot does
# nothing, nor does giving from an empty one. So the first step, which finds less, has the moves of the rest.
Move = tuple[int, int]
_TAKE, _GIVE = -1, -2
_MOST_ROUNDS, _MOST_SKIPPED_TOKENS = 8, 48


class Replayed(NamedTuple):
    """`granted` has the size of each slot's block in a warm step."""

    reserved_bytes: int
    setup_bytes: int
    granted: list[int]
    releases: int


@dataclass(frozen=True)
class Requests:
    """The first slots are the step's allocations. The others are the setup's, and those of skipped tokens.

    Attributes:
        pools: Each slot's stream, and whether a CUDA graph owns it.
        optional: The workspaces that a library does without when memory is short.
    """

    sizes: list[int]
    pools: list[tuple[int, bool]]
    optional: set[int]
    setup: list[Move]
    step: list[Move]
    settings: AllocatorSettings

    def replay(self, limit: float = math.inf) -> Replayed | None:
        """Run steps until one reserves no more. None if the device runs out of memory."""
        allocator, granted = CachingAllocator(self.settings, limit), [0] * len(self.sizes)
        held: dict[int, CacheBlock] = {}

        def run(moves: list[Move]) -> None:
            for slot, action in moves:
                if action == _TAKE:
                    if slot not in held:
                        take(slot)
                elif (piece := held.pop(slot, None)) is None:
                    continue
                elif action == _GIVE or action in held:
                    allocator.give(piece)
                else:
                    held[action], granted[action] = piece, piece.size

        def take(slot: int) -> None:
            try:
                held[slot] = allocator.take(self.sizes[slot], *self.pools[slot])
                granted[slot] = held[slot].size
            except DeviceFull:
                granted[slot] = 0
                if slot not in self.optional:
                    raise

        try:
            run(self.setup)
            setup_bytes = allocator.most_reserved
            run(self.step)
            for _ in range(_MOST_ROUNDS):
                before = allocator.reserved, allocator.releases
                run(self.step)
                if (allocator.reserved, allocator.releases) == before:
                    break
        except DeviceFull:
            return None
        return Replayed(allocator.most_reserved, setup_bytes, granted, allocator.releases)

    def is_like(self, other: Self) -> bool:
        """Whether the two differ only in their sizes."""
        return (self.setup, self.step, self.pools) == (other.setup, other.step, other.pools)

    def towards(self, other: Self, share: float) -> Self:
        """With sizes that lie `share` of the way to those of a like one."""
        pairs = zip(self.sizes, other.sizes, strict=True)
        return replace(self, sizes=[max(round(own + (its - own) * share), 0) for own, its in pairs])


def requests_of(log: OpLog, allocations: Sequence[Allocation]) -> Requests:
    """`allocations` are the log's storages, and after them its workspaces."""
    slots = {at: each for at, each in enumerate(allocations) if each.nbytes and not each.on_host}
    sizes, pools = [each.nbytes for each in allocations], [(each.stream, False) for each in allocations]
    for at, each in slots.items():
        first = each.first_use if isinstance(each, Workspace) else each.born
        if 0 <= first < len(log.events) and log.events[first].issued == "graph":
            pools[at] = each.stream, True
    timed, leftovers = list[tuple[int, Move]](), list[int]()
    for made in log.setup:
        if (slot := made.storage) is None:
            slot = len(sizes)
            sizes.append(made.nbytes)
            pools.append((0, False))
            if made.died is None:
                leftovers.append(slot)
            else:
                timed.append((made.died, (slot, _GIVE)))
        elif slot not in slots:
            continue
        timed.append((made.born, (slot, _TAKE)))
    found = [at for at, each in slots.items() if each.born < 0]
    setup = [move for _, move in sorted(timed)]
    setup += [(at, _TAKE) for at in found if slots[at].role == "parameters"]
    # What the first step freed stands in the place of what each later step frees, such as an old cache.
    passing = [at for at in found if slots[at].died <= len(log.events)]
    setup += zip(leftovers, [*passing, *[_GIVE] * len(leftovers)], strict=False)
    skipped = dict(_skipped_tokens(log, slots, sizes))
    pools += [(0, False)] * (len(sizes) - len(pools))
    step = [*_during(log, slots, skipped), *_between(len(log.events), slots, passing)]
    step += [(at, _TAKE) for at in found]
    optional = {at for at, each in slots.items() if isinstance(each, Workspace) and each.optional}
    return Requests(sizes, pools, optional, setup, step, AllocatorSettings.parse(log.allocator))


def _during(log: OpLog, slots: dict[int, Allocation], skipped: dict[int, list[Move]]) -> Iterator[Move]:
    takes, gives = _first_needs(log, slots), defaultdict[int, list[int]](list)
    for at, each in slots.items():
        if each.born < each.died:
            gives[each.died].append(at)
            if each.born >= 0:
                takes[each.born].append(at)
    for now in range(len(log.events) + 1):
        yield from skipped.get(now, ())
        if now in takes and now in gives and now and (last := log.events[now - 1]).reads and last.writes:
            # A result that is born after its operator has run took over the memory of its first operand.
            term, total = last.reads[0], last.writes[0]
            if total in takes[now] and term in gives[now] and slots[term].nbytes == slots[total].nbytes:
                yield term, total
        yield from ((at, _GIVE) for at in gives.get(now, ()))
        yield from ((at, _TAKE) for at in takes.get(now, ()))


def _first_needs(log: OpLog, slots: dict[int, Allocation]) -> defaultdict[int, list[int]]:
    """By event, what the first step makes there and later steps find. An optimizer's state comes at once."""
    waiting = {at for at, each in slots.items() if each.born < 0}
    needs: defaultdict[int, list[int]] = defaultdict(list)
    for now, event in enumerate(log.events):
        if needed := waiting.intersection(event.operands):
            if any(slots[at].role == "optimizer_state" for at in needed):
                needed |= {at for at in waiting if slots[at].role == "optimizer_state"}
            needs[now] = sorted(needed)
            waiting -= needed
    for at in sorted(waiting):
        if isinstance(each := slots[at], Workspace):
            needs[each.first_use].append(at)
    return needs


def _skipped_tokens(
    log: OpLog, slots: dict[int, Allocation], sizes: list[int]
) -> Iterator[tuple[int, list[Move]]]:
    """The moves of a growing cache over the tokens that a log leaves out, by the event that follows them.

    Each copy is a little too large for the block of the last, so these reserve far more than they hold.
    """
    tokens, start = list[tuple[int, int, list[int]]](), 0
    for token, group in itertools.groupby(log.events if log.generated else (), lambda event: event.token):
        events = list(group)
        made = dict.fromkeys(at for event in events for at in event.writes if at in slots)
        end = start + len(events)
        tokens.append((token, start, [at for at in made if start <= slots[at].born < end <= slots[at].died]))
        start = end
    for (before, _, old), (token, start, new) in itertools.pairwise(tokens):
        if not before or token <= before + 1 or len(old) != len(new):
            continue
        growing = [(at, sizes[at], sizes[later]) for at, later in zip(old, new, strict=True)]
        growing = [each for each in growing if each[1] < each[2]]
        held, moves = [at for at, _, _ in growing], list[Move]()
        count = min(token - before, _MOST_SKIPPED_TOKENS)
        for done in range(1, count):
            for place, (_, first, last) in enumerate(growing):
                moves += (len(sizes), _TAKE), (held[place], _GIVE)
                held[place] = len(sizes)
                sizes.append(first + (last - first) * done // count)
        yield start, moves + [(at, _GIVE) for at in held]


def _between(events: int, slots: dict[int, Allocation], passing: list[int]) -> Iterator[Move]:
    """What outlives a step is what the next one frees. Anything else is growth, which is reckoned apart."""
    heirs: defaultdict[int, deque[int]] = defaultdict(deque)
    for at in passing:
        heirs[slots[at].nbytes].append(at)
    for at, each in slots.items():
        if each.born >= 0 and each.died > events:
            yield at, heirs[each.nbytes].popleft() if heirs[each.nbytes] else _GIVE
