"""Finding out how an unknown operation treats a batch.

Three things must be known: which of its plain tensor arguments run along the batch (an LSTM's initial state
does, its weights do not), where the batch is in its results, and whether it mixes the items. A *trial*
answers them: the operation runs on one small item, on a variation of it, and on a batch of the two.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgauge._torch.ragged import UNCHECKED, is_foreign_operator

from .arguments import cut, leaves, runs_along, substitute, written_by
from .batch import Ragged, is_ordinary
from .dispatch import TorchOp, name_of
from .errors import RaggedError
from .sizes import RaggedSize, each, product, total
from .strides import dense_like

RESIZES_BATCH = frozenset(["__getitem__", "masked_select", "repeat_interleave"])
"""These may change how many rows of the batch dimension an item has, and keep the items in order."""

_MOST_TRIALS = 64
_FAILURES = (RuntimeError, ValueError, IndexError, AssertionError)

_BatchAxis = tuple[int, int]
"""An argument, by its position among the leaves, and its dimension that runs along the batch."""


class TrialResult(NamedTuple):
    """One tensor that the operation returned."""

    place: int  # Its batch dimension.
    specimen: Tensor  # What it was for one item, with the strides that it has in the loop.


class BatchTrial:
    """Runs of one call on copies of a single item, which leave no trace in its arguments or in the seed."""

    def __init__(
        self, func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any], batch: Ragged, vary: bool
    ) -> None:
        """Without `vary` the copies are equal, which hides mixing by a maximum or by any kind of average."""
        self.vary = vary
        self.func = func
        self.call = (args, kwargs)
        self.batch = batch
        self.operands = list(leaves(self.call))
        data = batch._data
        assert batch._batch is not None
        self.extents = each(data.dims[batch._batch], data.n)
        sizes = each(product(data.dims), data.n)
        self.order = sorted(range(data.n), key=lambda item: (sizes[item] == 0, sizes[item]))
        self.candidates = [
            (position, dim)
            for position, operand in enumerate(self.operands)
            if is_ordinary(operand) or (isinstance(operand, Ragged) and operand._batch is None)
            for dim in range(operand.dim())
            if runs_along(operand, dim, batch)
        ]

    def search(self) -> tuple[Sequence[_BatchAxis], list[TrialResult]] | None:
        """The fewest arguments to cut along the batch, and the results; None if the items are mixed."""
        choices = (
            cuts
            for count in range(len(self.candidates) + 1)
            for cuts in itertools.combinations(self.candidates, count)
            if len({position for position, _ in cuts}) == count
        )
        if self.candidates and not _checks_shapes(self.func):
            raise RaggedError(
                f"{name_of(self.func)} got a plain tensor with a dimension as long as the batch, and whether "
                "each item owns a part of it cannot be found out safely; use Ragged.map"
            )
        failure: Exception | None = None
        ran = False
        with torch.no_grad(), seed_restored(self.batch.device):
            for cuts in itertools.islice(choices, _MOST_TRIALS):
                try:
                    places = self._places(cuts)
                except _FAILURES as error:
                    failure = failure or error
                    continue
                if places is not None:
                    return cuts, places
                ran = True
        batches = [operand for operand in self.operands if isinstance(operand, Ragged)]
        if failure and not ran and not all(batch._is_dense() for batch in batches):
            failure.add_note(f"in {name_of(self.func)}, on item {self.order[0]} of a Ragged batch")
            raise failure
        return None

    def _places(self, cuts: Sequence[_BatchAxis]) -> list[TrialResult] | None:
        """Where the batch is in each result, or None if the results show that the items are mixed."""
        # More copies than items, so that an argument that is wrongly left whole can never fit.
        copies = total(self.extents, 0) // max(self.extents[self.order[0]], 1) + 1 if self.candidates else 2
        for item in self.order:
            own, batches = self._operands_of(item, cuts)
            seed = _seed(self.batch.device)
            singles = self._run([own], batches)
            drew = not all(map(torch.equal, seed, _seed(self.batch.device)))
            random = drew or any(isinstance(operand, torch.Generator) for operand in self.operands)
            other, others = (self.vary and not random and self._varied(own, batches, singles)) or (
                own,
                singles,
            )
            rest = max(copies, 2) - 1
            repeated = self._run([own, *[other] * rest], batches)
            if len(singles) != len(repeated):
                return None
            places: list[Any] = []
            for single, second, many in zip(singles, others, repeated, strict=True):
                if is_ordinary(single):
                    places.append(self._place(item, [single, *[second] * rest], many, random))
                elif single != many:
                    return None
            if None in places:
                return None
            if -1 not in places:
                break
        # A place is still open if every item came out empty, as from an all-false mask.
        pairs = zip(filter(is_ordinary, singles), places, strict=True)
        return [TrialResult(out.shape.index(0) if at == -1 else at, out) for out, at in pairs]

    def _place(self, item: int, parts: list[Tensor], many: Any, random: bool) -> int | None:
        """The batch dimension of one result; -1 if it is empty and cannot tell."""
        single = parts[0]
        if single.dim() != many.dim():
            return None
        grown = [dim for dim, size in enumerate(single.shape) if size != many.shape[dim]]
        if not grown and single.numel() == 0:
            return -1 if name_of(self.func) in RESIZES_BATCH or not self.extents[item] else None
        if len(grown) != 1 or many.shape[grown[0]] != len(parts) * single.shape[grown[0]]:
            return None
        (dim,) = grown
        if single.shape[dim] != self.extents[item] and name_of(self.func) not in RESIZES_BATCH:
            return None
        return dim if random or _agree(torch.cat(parts, dim), many) else None

    def _operands_of(self, item: int, cuts: Sequence[_BatchAxis]) -> tuple[list[Any], dict[int, int]]:
        """The operands for one item, and by their positions, the batch dimension of those that have one."""
        operands = list(self.operands)
        for position, dim in cuts:
            operands[position] = cut(operands[position], dim, self.batch)
        batches = {}
        for position, operand in enumerate(operands):
            if isinstance(operand, Ragged):
                (part,) = operand._data.subset(item, item + 1).slices()
                if operand._placement is None:
                    operands[position] = part.contiguous()
                else:
                    shadow = operand._placement.shadow(item)
                    operands[position] = dense_like(shadow, dtype=part.dtype, device=part.device).copy_(part)
                if operand._batch is not None:
                    batches[position] = operand._batch
            elif isinstance(operand, RaggedSize):
                operands[position] = operand.values[item]
        return operands, batches

    def _varied(
        self, own: list[Any], batches: dict[int, int], singles: list[Any]
    ) -> tuple[list[Any], list[Any]] | None:
        """The operands for an item with other values, and its results; None if it is no fit for a batch."""
        other = list(own)
        for position in batches:
            if own[position].is_floating_point() or own[position].is_complex():
                # Probabilities, sorted values and positive definite matrices all stay what they are.
                other[position] = own[position] * 0.57 + 0.31
        try:
            results = self._run([other], batches)
        except _FAILURES:
            return None
        shapes = [[getattr(out, "shape", out) for out in outs] for outs in (singles, results)]
        return (other, results) if shapes[0] == shapes[1] else None

    def _run(self, items: Sequence[list[Any]], batches: dict[int, int]) -> list[Any]:
        values = []
        for position, operand in enumerate(items[0]):
            if position in batches and len(items) > 1:
                operand = torch.cat([item[position] for item in items], batches[position])
            elif isinstance(operand, torch.Generator):
                operand = operand.clone_state()
            elif isinstance(operand, Tensor):
                operand = operand.clone()  # Running statistics, for one, change without notice.
            values.append(operand)
        replacements = iter(values)
        args, kwargs = substitute(self.call, lambda _: next(replacements))
        if "out" in kwargs:
            del kwargs["out"]
        result = self.func(*args, **kwargs)
        written = written_by(self.func, args, kwargs)
        return list(leaves(result if written is None else written))


def _checks_shapes(func: TorchOp) -> bool:
    """Whether wrong shapes are sure to raise. Private and third-party kernels may read out of bounds."""
    name = name_of(func)
    private = name.startswith("_") and not name.endswith("__")
    return not private and name not in UNCHECKED and not is_foreign_operator(func)


def _agree(expected: Tensor, actual: Tensor) -> bool:
    """Loosely equal: another batch size may pick another kernel, but mixing the items changes far more."""
    if type(actual) is not Tensor or actual.is_meta or actual.numel() == 0:
        return True
    if actual.layout != torch.strided:
        return False
    if not (actual.is_floating_point() or actual.is_complex()):
        return torch.equal(expected, actual)
    if actual.is_floating_point() and torch.equal(expected, actual):
        return True
    scale = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(actual, expected, rtol=0, atol=0.05 * scale + 1e-4, equal_nan=True)


def _seed(device: torch.device) -> list[Tensor]:
    on_device = (
        [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    )
    return [torch.get_rng_state(), *on_device]


@contextlib.contextmanager
def seed_restored(device: torch.device) -> Iterator[None]:
    host, *on_device = _seed(device)
    try:
        yield
    finally:
        torch.set_rng_state(host)
        for state in on_device:
            torch.get_device_module(device).set_rng_state(state, device)
