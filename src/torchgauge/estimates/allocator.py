"""torch's caching allocator for GPUs, as far as sizes go. It follows `CUDACachingAllocator.cpp`."""

import bisect
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Self

_MIB = 2**20
SMALLEST_BLOCK = 512
# Requests up to 1 MiB share segments of 2 MiB, and those below 10 MiB segments of 20 MiB.
_SMALL, _SMALL_SEGMENT, _MEDIUM, _MEDIUM_SEGMENT = _MIB, 2 * _MIB, 10 * _MIB, 20 * _MIB
_ADDRESS_SPACE = 2**100


class DeviceFull(Exception):
    """A request that cannot be met, even after the cache is released."""


@dataclass(frozen=True)
class AllocatorSettings:
    """`divisions` is how many sizes there are from one power of two to the next, if sizes are so rounded."""

    expandable: bool = False
    largest_split: float = math.inf
    divisions: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the settings of `PYTORCH_ALLOC_CONF` that change sizes. The last of each counts."""
        given = dict(re.findall(r"(\w+):(\w+)", re.sub(r"\s", "", text)))
        split, divisions = (
            int(value) if (value := given.get(name, "")).isdecimal() else 0
            for name in ("max_split_size_mb", "roundup_power2_divisions")
        )
        return cls(
            given.get("expandable_segments") == "True",
            max(split * _MIB, _MEDIUM_SEGMENT) if split else math.inf,
            divisions,
        )


@dataclass(eq=False)
class _Pool:
    """`free` holds each cached block after its size and address, in order, which is how the best fits."""

    small: bool
    private: bool
    free: list[tuple[int, int, "CacheBlock"]] = field(default_factory=list)
    unmapped: list["CacheBlock"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class CacheBlock:
    """A block of a segment. Only an expandable segment has blocks with no memory mapped behind them."""

    pool: _Pool
    start: int
    size: int
    mapped: bool = True
    used: bool = False
    before: "CacheBlock | None" = None
    after: "CacheBlock | None" = None


class CachingAllocator:
    """Hands out blocks from at most `limit` bytes of a device.

    Attributes:
        most_reserved: The peak of `reserved`.
        releases: How often the cache had to be given back, to make room.
    """

    def __init__(self, settings: AllocatorSettings, limit: float = math.inf) -> None:
        self.reserved = self.most_reserved = self.releases = 0
        self._settings, self._limit, self._address = settings, limit, 0
        self._pools: dict[tuple[Hashable, bool, bool], _Pool] = {}

    def take(self, nbytes: int, stream: Hashable = 0, private: bool = False) -> CacheBlock:
        """`private` asks for the pool of CUDA graphs, which is never given back."""
        size = self._rounded(nbytes)
        key = stream, size <= _SMALL, private
        pool = self._pools.get(key) or self._pools.setdefault(key, _Pool(*key[1:]))
        piece = self._cached(pool, size) or self._reserve(pool, size)
        if piece is None:
            self._release()
            if (piece := self._reserve(pool, size)) is None:
                raise DeviceFull
        spare = piece.size - size
        if pool.small or self._settings.expandable:
            splits = spare >= SMALLEST_BLOCK
        else:
            splits = spare > _SMALL and size < self._settings.largest_split
        if splits:
            _list(_split(piece, size))
        piece.used = True
        return piece

    def give(self, piece: CacheBlock) -> None:
        piece.used = False
        _list(_merged(piece))

    def _rounded(self, nbytes: int) -> int:
        step, divisions = SMALLEST_BLOCK, self._settings.divisions
        if divisions > 1 and nbytes > SMALLEST_BLOCK * divisions:
            step = 2 ** (nbytes.bit_length() - 1) // divisions
        return _up(max(nbytes, 1), step)

    def _cached(self, pool: _Pool, size: int) -> CacheBlock | None:
        free, largest_split = pool.free, self._settings.largest_split
        if (at := bisect.bisect_left(free, (size,))) == len(free):
            return None
        if self._settings.expandable:
            # The block at the open end counts for all that it could grow to, so it is taken last.
            while at + 1 < len(free) and _reach(free[at + 1][2]) < _reach(free[at][2]):
                at += 1
        if free[at][0] >= (largest_split if size < largest_split else size + _MEDIUM_SEGMENT):
            return None
        return free.pop(at)[2]

    def _reserve(self, pool: _Pool, size: int) -> CacheBlock | None:
        if self._settings.expandable:
            return self._expand(pool, size)
        if size < _MEDIUM:
            size = _SMALL_SEGMENT if pool.small else _MEDIUM_SEGMENT
        size = _up(size, _SMALL_SEGMENT)
        return CacheBlock(pool, self._new_address(size), size) if self._claim(size) else None

    def _new_address(self, size: int) -> int:
        """The driver hands out addresses from the top down, and ties between blocks go to the lowest."""
        self._address -= size
        return self._address

    def _claim(self, size: int) -> bool:
        if self.reserved + size > self._limit:
            return False
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return True

    def _expand(self, pool: _Pool, size: int) -> CacheBlock | None:
        """Map pages into the lowest stretch of the pool's one segment that has room."""
        if not pool.unmapped:
            pool.unmapped.append(CacheBlock(pool, 0, _ADDRESS_SPACE, mapped=False))
        starts = (
            each.before if each.before and not each.before.used else each
            for each in sorted(pool.unmapped, key=lambda each: each.start)
        )
        piece = next(each for each in starts if _room(each) >= size)
        while not piece.mapped or piece.size < size:
            gap = piece.after if piece.mapped else piece
            assert gap is not None
            wanted = min(gap.size, _up(size - piece.size * piece.mapped, _page(pool)))
            if not self._claim(wanted):
                return None
            _unlist(gap)
            if wanted < gap.size:
                _list(_split(gap, wanted))
            gap.mapped = True
            _list(piece := _merged(gap))
        _unlist(piece)
        return piece

    def _release(self) -> None:
        """Give back the segments that are wholly free, or of an expandable one the pages."""
        self.releases += 1
        for pool in self._pools.values():
            for _, _, piece in [] if pool.private else list(pool.free):
                if self._settings.expandable:
                    self._unmap(piece)
                elif not piece.before and not piece.after:
                    _unlist(piece)
                    self.reserved -= piece.size

    def _unmap(self, piece: CacheBlock) -> None:
        page = _page(piece.pool)
        start, end = _up(piece.start, page), (piece.start + piece.size) // page * page
        if start >= end:
            return
        _unlist(piece)
        if start > piece.start:
            head, piece = piece, _split(piece, start - piece.start)
            _list(head)
        if piece.size > end - start:
            _list(_split(piece, end - start))
        piece.mapped = False
        self.reserved -= piece.size
        _list(_merged(piece))


def _up(size: int, step: int) -> int:
    return -(-size // step) * step


def _page(pool: _Pool) -> int:
    return _SMALL_SEGMENT if pool.small else _MEDIUM_SEGMENT


def _reach(piece: CacheBlock) -> int:
    return piece.size + (piece.after.size if piece.after and not piece.after.mapped else 0)


def _room(piece: CacheBlock | None) -> int:
    """The bytes from here to the next block that is in use."""
    room = 0
    while piece and not piece.used:
        room, piece = room + piece.size, piece.after
    return room


def _list(piece: CacheBlock) -> None:
    if piece.mapped:
        bisect.insort(piece.pool.free, (piece.size, piece.start, piece))
    else:
        piece.pool.unmapped.append(piece)


def _unlist(piece: CacheBlock) -> None:
    if piece.mapped:
        del piece.pool.free[bisect.bisect_left(piece.pool.free, (piece.size, piece.start))]
    else:
        piece.pool.unmapped.remove(piece)


def _split(piece: CacheBlock, size: int) -> CacheBlock:
    """Cut a block down to `size`, and return the rest."""
    rest = CacheBlock(
        piece.pool, piece.start + size, piece.size - size, piece.mapped, False, piece, piece.after
    )
    if piece.after:
        piece.after.before = rest
    piece.size, piece.after = size, rest
    return rest


def _merged(piece: CacheBlock) -> CacheBlock:
    """Join a block that is on no list to its free neighbours of the same kind."""
    if (before := piece.before) and not before.used and before.mapped == piece.mapped:
        _unlist(before)
        piece = _joined(before, piece)
    if (after := piece.after) and not after.used and after.mapped == piece.mapped:
        _unlist(after)
        piece = _joined(piece, after)
    return piece


def _joined(first: CacheBlock, second: CacheBlock) -> CacheBlock:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first
