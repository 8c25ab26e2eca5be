"""The caching allocator, against torch's documented rules and against itself."""

import random

import pytest

from torchgauge.estimates.allocator import AllocatorSettings, CachingAllocator, DeviceFull

MIB = 2**20
PLAIN, EXPANDABLE = AllocatorSettings(), AllocatorSettings(expandable=True)


@pytest.mark.parametrize(
    ("asked", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 512, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # A rest of 1 MiB or less is not split off.
    ],
)
def test_sizes_of_blocks_and_segments(asked, block, segment):
    allocator = CachingAllocator(PLAIN)
    assert (allocator.take(asked).size, allocator.reserved) == (block, segment)


def test_a_block_serves_only_its_own_stream_and_pool():
    allocator = CachingAllocator(PLAIN)
    for stream, private in [(0, False), (1, False), (0, True), (0, False), (1, False)]:
        allocator.give(allocator.take(100 * MIB, stream, private))
    assert allocator.reserved == 300 * MIB


def test_the_cache_is_released_before_giving_up_but_not_a_split_segment_or_a_graphs_pool():
    def room_for_more(leave):
        allocator = CachingAllocator(PLAIN, 200 * MIB)
        leave(allocator)
        try:
            allocator.take(150 * MIB)
        except DeviceFull:
            return False
        return allocator.releases == 1

    assert room_for_more(lambda each: each.give(each.take(100 * MIB)))
    assert not room_for_more(lambda each: (each.give(each.take(100 * MIB)), each.take(2 * MIB)))
    assert not room_for_more(lambda each: each.give(each.take(100 * MIB, private=True)))


def test_growing_requests_leave_segments_behind_unless_they_are_expandable():
    def reserved(settings):
        allocator = CachingAllocator(settings)
        for size in range(100, 200, 10):
            allocator.give(allocator.take(size * MIB))
        return allocator.reserved // MIB

    assert (reserved(PLAIN), reserved(EXPANDABLE)) == (1450, 200)


def test_settings_are_read_as_torch_spells_them():
    settings = AllocatorSettings.parse("max_split_size_mb: 64, roundup_power2_divisions:4,pinned_x:True")
    allocator = CachingAllocator(settings)
    allocator.give(allocator.take(130 * MIB))
    assert allocator.reserved == 160 * MIB
    allocator.take(32 * MIB)
    assert allocator.reserved == 192 * MIB
    assert AllocatorSettings.parse("expandable_segments:False,expandable_segments:True") == EXPANDABLE
    assert AllocatorSettings.parse("max_split_size_mb:many,,:") == PLAIN


@pytest.mark.parametrize("settings", [PLAIN, EXPANDABLE, AllocatorSettings(largest_split=32 * MIB)])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_never_overlap_and_all_memory_comes_back(settings, seed):
    chance, allocator, held = random.Random(seed), CachingAllocator(settings, 600 * MIB), []
    for _ in range(800):
        if held and chance.random() < 0.45:
            allocator.give(held.pop(chance.randrange(len(held))))
            continue
        size = round(2 ** chance.uniform(8, 27.5))
        try:
            held.append(piece := allocator.take(size))
        except DeviceFull:
            continue
        assert piece.size >= size and sum(each.size for each in held) <= allocator.reserved <= 600 * MIB
        others = [each for each in held[:-1] if each.pool is piece.pool]
        assert all(
            -each.size >= each.start - piece.start or each.start - piece.start >= piece.size
            for each in others
        )
    assert allocator.releases
    for piece in held:
        allocator.give(piece)
    with pytest.raises(DeviceFull):
        allocator.take(601 * MIB)
    assert allocator.reserved == 0
