"""Looking at the arguments of a step's calls for a padded batch."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

import torch

from torchgauge.explain import padding
from torchgauge.explain.inspection import Padding
from torchgauge.explain.padding import Lengths
from torchgauge.explain.recording.lines import calling_line

_MOST_CALLS, _MOST_ITEMS, _DEEPEST = 2000, 16, 2
_MOST_LOOKS, _LARGEST_MATRIX = 12, 1 << 24
_TELLING_MASKS = ("attention_mask", "padding_mask")


class _PaddedBatch(NamedTuple):
    lengths: Lengths
    shape: list[int]
    dtype: str
    line: str | None
    in_model: bool


class BatchWatch:
    """Keeps each step's most padded batch, and prefers what a module gets to what other functions do.

    Of the matrices of one shape, the first to be passed decides, since labels may follow the tokens.
    """

    def __init__(self) -> None:
        self._steps: list[list[_PaddedBatch]] = []

    def begin_step(self) -> None:
        self._steps.append([])
        self._calls, self._looks = 0, {True: 0, False: 0}
        self._decided = set[tuple[torch.Size, bool]]()

    def look(self, frame: FrameType) -> None:
        in_model = frame.f_code.co_name == "forward"
        self._calls += in_model
        if self._calls > _MOST_CALLS or self._looks[in_model] >= _MOST_LOOKS or torch.compiler.is_compiling():
            return
        given = inspect.getargvalues(frame)
        arguments = {
            name: given.locals.get(name) for name in (*given.args, given.varargs, given.keywords) if name
        }
        for name, tensor in _tensors("", arguments, _DEEPEST + 1):
            if (tensor.shape, in_model) in self._decided and not name.endswith(_TELLING_MASKS):
                continue
            self._looks[in_model] += 1
            with suppress(RuntimeError, TypeError):  # not every tensor has values that can be read
                if lengths := _lengths(name, tensor.detach()):
                    self._decided.add((tensor.shape, in_model))
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    batch = _PaddedBatch(lengths, [*tensor.shape], dtype, calling_line(frame), in_model)
                    self._steps[-1].append(batch)

    def padding(self) -> Padding | None:
        batches = [
            max(step, key=lambda each: (each.in_model, each.lengths.share)) for step in self._steps if step
        ]
        if not batches or 2 * len(batches) < len(self._steps):
            return None
        found, last = [each.lengths for each in batches], batches[-1]
        real = sum(int(each.real.sum()) for each in found)
        return Padding(
            1 - real / sum(each.padded * len(each.real) for each in found),
            1 - real / sum(int(each.real.max()) * len(each.real) for each in found),
            len(batches),
            last.shape,
            last.dtype,
            item_axis=0 if last.lengths.axis else 1,
            length_axis=last.lengths.axis,
            line=last.line,
        )


def _tensors(name: str, value: object, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """By `type`, since `isinstance` asks proxies for their class."""
    kind = type(value)
    if kind is torch.Tensor:
        assert isinstance(value, torch.Tensor)
        plain = value.layout == torch.strided and not value.is_nested and not value.is_meta
        if plain and value.dim() in (2, 3) and value.numel() and not value.requires_grad:
            yield name, value
    elif depth and (issubclass(kind, dict) or kind.__name__ == "BatchEncoding"):
        items = list(value.items())[:_MOST_ITEMS] if isinstance(value, Mapping) else []
        for key, item in items:
            yield from _tensors(key if isinstance(key, str) else name, item, depth - 1)
    elif depth and issubclass(kind, tuple | list):
        for item in value[:_MOST_ITEMS]:  # type: ignore[index]
            yield from _tensors(name, item, depth - 1)


def _lengths(name: str, tensor: torch.Tensor) -> Lengths | None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if tensor.dim() == 3:
        if not tensor.is_floating_point():
            return None
        return padding.lengths_of_features(*(tensor.any(axis).cpu().numpy() for axis in (2, 1)))
    if tensor.numel() > _LARGEST_MATRIX:
        return None
    return padding.lengths_of(name, (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy())
