"""An output's values, and the size against which an error in each is measured.

That size is the root mean square, with two exceptions, so that large numbers hide no error in the rest.
Values that stand far above all others, such as a mask's -1e9, are left out. And a row or column that is much
smaller than the whole, such as scores beside pixel coordinates, has a scale of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
from msgspec.structs import replace

from torchgauge.measure.checks.witnessed import Output

_CHUNK = 2**20
_EXPONENTS = 1100  # a double's lie within this of zero
# No fill value is below the first, and nothing above the second that stands apart is ordinary data.
_SMALLEST_FILL, _SURE_FILL = 16.0, 2.0**13
# Beside ordinary numbers, anything below this may be no more than what rounding left of a zero.
_LEAST_OWN_SCALE = 1e-2
_SMALL_SLICE, _FEWEST_IN_SLICE, _MOST_SLICES, _SAMPLED = 1 / 16, 4, 2**16, 2**18


def values(output: Output) -> numpy.ndarray:
    """The output as a flat array, read from its file as it is used."""
    count = math.prod(output.shape)
    if count <= _SAMPLED:
        return numpy.fromfile(output.file, output.stored_as, count, offset=output.offset)
    return numpy.asarray(numpy.memmap(output.file, output.stored_as, "r", output.offset, (count,)))


def chunks(output: Output) -> Iterator[numpy.ndarray]:
    whole = values(output)
    return (whole[start : start + _CHUNK] for start in range(0, len(whole), _CHUNK))


def joined(outputs: list[Output]) -> list[Output]:
    """The same values as a few flat outputs. A step may return thousands of small ones."""
    found: list[Output] = []
    for each in outputs:
        count, last = math.prod(each.shape), found[-1] if found else None
        end = last and (
            last.file,
            last.dtype,
            last.offset + last.shape[0] * numpy.dtype(last.stored_as).itemsize,
        )
        if last and end == (each.file, each.dtype, each.offset) and last.stored_as == each.stored_as:
            last.shape = (last.shape[0] + count,)
        else:
            found.append(replace(each, shape=(count,)))
    return found


def magnitudes(part: numpy.ndarray) -> numpy.ndarray:
    return numpy.abs(part.astype(numpy.result_type(part, numpy.float64)))


@dataclass
class Scale:
    """`overall` leaves out the values from `fills` up. `slices` has a stride and each slice's own scale."""

    overall: float
    fills: float = math.inf
    slices: list[tuple[int, numpy.ndarray]] = field(default_factory=list)

    def at(self, places: numpy.ndarray) -> numpy.ndarray | float:
        scale: numpy.ndarray | float = self.overall
        for stride, own in self.slices:
            scale = numpy.minimum(scale, own[places // stride % len(own)])
        return scale


@numpy.errstate(all="ignore")
def scale_of(output: Output, by_slice: bool = False) -> Scale:
    counts, squares, zeros = numpy.zeros(2 * _EXPONENTS), numpy.zeros(2 * _EXPONENTS), 0
    for part in map(magnitudes, chunks(output)):
        zeros += int((part == 0).sum())
        fractions, exponents = numpy.frexp(part[numpy.isfinite(part) & (part > 0)])
        counts += numpy.bincount(exponents + _EXPONENTS, minlength=len(counts))
        squares += numpy.bincount(exponents + _EXPONENTS, fractions**2, minlength=len(counts))

    def root_mean_square(octaves: numpy.ndarray) -> float:
        if not len(octaves):
            return 0.0
        total = (squares[octaves] * 4.0 ** (octaves - octaves[-1])).sum()
        return math.ldexp(math.sqrt(total / (counts[octaves].sum() + zeros)), int(octaves[-1]) - _EXPONENTS)

    kept, fills, least = numpy.flatnonzero(counts), math.inf, 0.0
    while (first := _first_apart(kept, counts, zeros)) is not None:
        fills = _lowest_in(kept[first])
        least = 0.0 if fills >= _SURE_FILL else _LEAST_OWN_SCALE
        kept = kept[:first]
    overall = max(root_mean_square(kept), least)
    return Scale(overall, fills, list(_small_slices(output, overall, fills)) if by_slice else [])


def least_own_scale(scale: Scale) -> float:
    """No row or column has a smaller scale than this."""
    return min(scale.overall, _LEAST_OWN_SCALE)


def _lowest_in(octave: int) -> float:
    return math.ldexp(0.5, int(octave) - _EXPONENTS)


def _first_apart(octaves: numpy.ndarray, counts: numpy.ndarray, zeros: int) -> int | None:
    """Where, among the occupied octaves, a group of large values starts that empty ones set apart."""
    for at in range(len(octaves) - 1, -1, -1):
        lowest, alike = _lowest_in(octaves[at]), octaves[-1] - octaves[at] <= 1
        if lowest < _SMALLEST_FILL:
            break
        if not at:
            return 0 if zeros and alike and lowest >= _SURE_FILL else None
        empty, below = octaves[at] - octaves[at - 1] - 1, counts[octaves[:at]].sum()
        # The few values of any sample that happen to lie near zero are no group.
        if (alike and empty >= 2) or (empty >= 3 and below >= 0.02 * counts[octaves].sum()):
            return at
    return None


def _small_slices(output: Output, overall: float, fills: float) -> Iterator[tuple[int, numpy.ndarray]]:
    if overall <= _LEAST_OWN_SCALE:
        return
    whole = values(output)
    for axis, count in enumerate(output.shape):
        if not 1 < count <= min(_MOST_SLICES, len(whole) // _FEWEST_IN_SLICE):
            continue
        stride, others = math.prod(output.shape[axis + 1 :]), len(whole) // count
        wanted = min(others, max(_SAMPLED // count, 32))
        chosen = numpy.random.default_rng(0).choice(others, wanted, replace=False)
        part = magnitudes(whole.reshape(-1, count, stride)[chosen // stride, :, chosen % stride]) / overall
        counted = (part > 0) & (part < fills / overall)
        own = numpy.sqrt((numpy.where(counted, part, 0) ** 2).sum(0) / counted.sum(0))
        if (small := (counted.sum(0) >= _FEWEST_IN_SLICE) & (own < _SMALL_SLICE)).any():
            yield stride, numpy.where(small, numpy.maximum(2 * own * overall, _LEAST_OWN_SCALE), overall)
