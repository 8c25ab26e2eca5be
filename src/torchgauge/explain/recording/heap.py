"""Keeping the profiler's own allocations from slowing the step.

Each function frees memory that it has touched, and gives what must stay alive for malloc to keep it.
"""

import numpy
import psutil

# bytes, count: below malloc's threshold for mapping, and about what a default capture needs
_HOLES = ((120_000, 128), (2_000, 2_000))
_BLOCK_BYTES, _MOST_BLOCKS = 24 * 2**20, 8


def holes_for_records() -> object:
    """malloc takes the smallest hole that fits.

    With no small ones it cuts each record out of a block that a tensor has just freed. The next tensor
    then no longer fits, and lands on fresh pages.
    """
    pairs = [(bytearray(size), bytearray(600)) for size, count in _HOLES for _ in range(count)]
    return [fence for _, fence in pairs]


def room_for_tensors() -> object:
    """Recording shapes keeps every tensor's header, which stops its freed block from joining its neighbours.

    So the heap grows by some tensors in every step. This gives it pages to grow into that will not fault.
    """
    count = min(_MOST_BLOCKS, psutil.virtual_memory().available // (32 * _BLOCK_BYTES))
    blocks = [numpy.ones(_BLOCK_BYTES, numpy.uint8) for _ in range(count)]
    return blocks and numpy.empty(_BLOCK_BYTES, numpy.uint8)
