"""Telling padding from content in a batch, and finding the time that a step spends on it."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgauge.explain.inspection import Padding
from torchgauge.explain.roles import COMPILED_REGION
from torchgauge.operators.classes import Class
from torchgauge.traces.events import Inputs, Kind, Mask
from torchgauge.traces.evidence import Evidence
from torchgauge.traces.model import among
from torchgauge.traces.names import dtype_name

SHORTEST = 8
"""No batch with fewer positions in an item is looked at."""
_DENSE = 0.9
_NO_SIGN_OF_PADDING = re.compile(r"(?i)type|segment|pos(ition|_)|label|target|loss|causal|prompt|response")


class Lengths(NamedTuple):
    """The real length of each item of a batch, and the axis along which it is padded."""

    real: NDArray[np.int64]
    axis: int
    padded: int

    @property
    def share(self) -> float:
        return 1 - float(self.real.mean()) / self.padded


def lengths_of(name: str, values: NDArray[Any]) -> Lengths | None:
    """For a matrix of tokens or a mask, as an argument of this name. None if it is neither."""
    if _NO_SIGN_OF_PADDING.search(name):
        return None
    if np.isin(values, (0, 1)).all():
        real = values != 0
        # A mask may mark either the content or the padding. Without a telling name, the content comes first.
        if "key_padding" in name or ("attention_mask" not in name and not real[:, 0].any()):
            real = ~real
        found = [_lengths(real, 1), _lengths(real[:, ::-1], 1) if "_mask" in name else None]
    elif values.dtype.kind == "f":
        found = [_lengths(values != 0, 1)]
    elif values.min() < 0:  # labels, with the positions to ignore
        return None
    else:
        views = [(values, 1), (values[:, ::-1], 1), (values.T, 0)]
        found = [_lengths(view != _commonest(view[:, -1]), axis) for view, axis in views]
    return _most_padded(found)


def lengths_of_features(by_last: Mask, by_middle: Mask) -> Lengths | None:
    """For a batch of three dimensions, given where any value along its last, and its middle, is not zero."""
    channels_first = _lengths(by_middle, 2)
    return _most_padded([_lengths(by_last, 1), _lengths(by_last.T, 0), channels_first])


def _most_padded(found: list[Lengths | None]) -> Lengths | None:
    return max(filter(None, found), key=lambda each: each.share, default=None)


def _commonest(values: NDArray[Any]) -> int:
    kinds, counts = np.unique(values, return_counts=True)
    return int(kinds[counts.argmax()])


def _lengths(real: Mask, axis: int) -> Lengths | None:
    """Rows are padded if each starts with content that has few gaps, as one-hot rows do not."""
    items, padded = real.shape
    lengths = np.where(real.any(axis=1), padded - real[:, ::-1].argmax(axis=1), 0)
    if padded < SHORTEST or np.mean(lengths > 0) < _DENSE or real.sum() < _DENSE * lengths.sum():
        return None
    causal = items == padded and (np.abs(np.diff(lengths)) == 1).all()
    return None if causal else Lengths(lengths, axis, padded)


def padded_ns(e: Evidence, padding: Padding, has_shapes: bool) -> int:
    """The time of the calls that work on whole padded batches. A model that packs its batch has few."""
    trace, events = e.trace, e.events
    model = ~among(trace.op_class, Class.OPTIMIZER, Class.INPUT, Class.COMPILATION, Class.COMMUNICATION)
    items = padding.shape[padding.item_axis]
    lengths = {length for each in events.input_sets for length in _batch_lengths(each, padding)}
    if not has_shapes:
        chosen = trace.enclosing(events.of_kind(Kind.OPERATOR)) >= 0
    else:
        whole = [any(_is_whole(dims, items, lengths) for dims in each.dims) for each in events.input_sets]
        marked = np.array([*whole, False])[events.inputs] & (trace.own_class != Class.AUTOGRAD)
        chosen = trace.enclosing(marked | events.named(f"{COMPILED_REGION}|CompiledFunctionBackward")) >= 0
        # A recurrent layer's backward pass goes position by position.
        chosen |= trace.enclosing(np.append(chosen, False)[trace.forward]) >= 0
    if e.on_device:
        chosen &= events.kind >= Kind.KERNEL
    return int(e.spent[chosen & model].sum())


def _batch_lengths(inputs: Inputs, padding: Padding) -> list[int]:
    """The trace has other batches than those that were inspected, which may have other lengths."""
    axis, shape = padding.length_axis, padding.shape
    others = shape[:axis] + shape[axis + 1 :]
    return [
        dims[axis]
        for dims, kind in zip(inputs.dims, inputs.types, strict=False)
        if len(dims) == len(shape) and dims[:axis] + dims[axis + 1 :] == others
        if dtype_name(kind) == padding.dtype and dims[axis] >= SHORTEST
    ]


def _is_whole(dims: list[Any], items: int, lengths: set[int]) -> bool:
    if len(dims) < 2 or not all(isinstance(size, int) for size in dims):
        return False
    flat = any(size % items == 0 and size // items in lengths for size in dims[:2])
    return flat or (len(dims) > 2 and not lengths.isdisjoint(dims[:3]))
