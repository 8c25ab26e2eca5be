"""Any operation without a fast path: run on each item, once it is known to treat the items separately.

Three things must be found out about an unknown operation: which of its plain tensor arguments run along the
batch (an LSTM's initial state does, its weights do not), where the batch is in its results, and whether it
mixes the items. A *trial* answers them: the operation runs on one small item, and on a batch of copies of it.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import is_foreign_operator, view_base

from . import dispatch
from .arguments import count_items, leaves, named_dims, per_item, rebuild, substitute, written_by
from .batch import Ragged, is_ordinary, wrap
from .dispatch import Function, name_of
from .errors import RaggedError
from .sizes import RaggedSize, dims_of, each, product, total
from .storage import Loose

# Their dimension argument counts in the result, or leaves each item's rows together.
_DIM_IS_HARMLESS = frozenset(["stack", "diag_embed", "repeat_interleave", "unsqueeze_copy"])
# These may change how many rows of the batch dimension an item has, and keep the items in order.
_RESIZES_BATCH = frozenset(["__getitem__", "masked_select", "repeat_interleave"])
# A trial cannot see that these depend on the other items, or on an item's position among them.
_ACROSS = re.compile(
    r"argwhere|bincount|nonzero(_static)?|put_?|renorm_?|take|unique(_consecutive)?|where|item|numpy|__(array|bool|complex|contains|dlpack|float|index|int)__"
    r"|.*batch_norm.*|.*roi_(align|pool)"
)
# These work along dimensions that no argument names.
_IMPLIED_DIMS: dict[str, Sequence[int]] = {"flipud": [0], "fliplr": [1], "msort": [0]} | dict.fromkeys(
    ["tril", "tril_", "triu", "triu_"], (-2, -1)
)
_MOST_TRIALS = 64

_Cut = tuple[int, int]
"""An argument, by its position among the leaves, and its dimension that runs along the batch."""


def run_each(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], n: int, writable: Any = None
) -> list[Any]:
    """The result for each item, with no questions asked. Views of the batch `writable` can be written to."""
    written = written_by(func, args, kwargs)
    if isinstance(written, Ragged):
        written._check_writable(func)
        writable = written
    results: list[Any] = []
    calls = zip(per_item(tuple(args), n, writable), per_item(kwargs, n, writable), strict=True)
    # Views of one tensor share a version counter, so writing to the next item would void what autograd saved
    # of this one.
    aside = written is not None and written is args[0] and torch.is_grad_enabled()
    aside = aside and any(isinstance(x, Tensor) and x.requires_grad for x in leaves((args, kwargs)))
    try:
        for item_args, item_kwargs in calls:
            if aside and view_base(item_args[0]) is not None:
                target, copy = item_args[0], item_args[0].clone()
                results.append(func(copy, *item_args[1:], **item_kwargs))
                target.copy_(copy)
            else:
                results.append(func(*item_args, **item_kwargs))
    except Exception as error:
        error.add_note(f"in {name_of(func)}, on item {len(results)} of a Ragged batch")
        raise
    return results


def across(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operation that mixes the items. It has its usual meaning if they have one size, and else none."""
    written = written_by(func, args, kwargs)
    for leaf in leaves((args, kwargs)):
        if isinstance(leaf, RaggedSize) or (isinstance(leaf, Ragged) and not leaf._is_dense()):
            if is_ordinary(written):
                problem = "writes values that differ in size by item into a plain tensor"
            else:
                problem = "works across the batch dimension, which has no meaning for items of unequal sizes"
            found = f"shape {leaf.shape}" if isinstance(leaf, Ragged) else f"size {leaf}"
            raise RaggedError(
                f"{name_of(func)} {problem} (got {found}). Use Ragged.map to run it on each item, "
                "or to_packed or to_padded to get a plain tensor."
            )
    args, kwargs = substitute(
        (args, kwargs), lambda leaf: leaf.to_dense() if isinstance(leaf, Ragged) else leaf
    )
    if not isinstance(written, Ragged):
        return func(*args, **kwargs)
    func(*args, **kwargs)
    changed = written_by(func, args, kwargs)  # Perhaps a copy.
    return written.copy_(changed.clone())


@dispatch.handles(dispatch.OTHERWISE)
def item_by_item(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    if name_of(func) in ("__get__", "__set__", "__delete__"):
        return _attribute(func, args[0])
    operands = list(leaves((args, kwargs)))
    if not any(isinstance(leaf, Ragged | RaggedSize) for leaf in operands):
        raise RaggedError(f"{name_of(func)} got a Ragged inside an argument that cannot be split by item")
    batches = [leaf for leaf in operands if isinstance(leaf, Ragged) and leaf._batch is not None]
    written = written_by(func, args, kwargs)
    if (written is not None and not isinstance(written, Ragged)) or (batches and _mixes(func, args, kwargs)):
        return across(func, args, kwargs)
    if len({batch._data.n for batch in batches}) > 1 and all(batch._is_dense() for batch in batches):
        return across(func, args, kwargs)
    n = count_items(func, operands)
    places: Iterator[int | None] = itertools.repeat(None)
    if batches:
        if written is not None and written._batch is None:
            raise RaggedError(f"{name_of(func)} writes a batch into a tensor that has no batch dimension")
        found = _Trial(func, args, kwargs, batches[0]).search()
        if found is None:
            return across(func, args, kwargs)
        for position, dim in found[0]:
            operands[position] = cut(operands[position], dim, batches[0])
        replacements = iter(operands)
        args, kwargs = substitute((args, kwargs), lambda _: next(replacements))
        places = iter(found[1])
    dispatch.note_fallback(func)
    results = run_each(func, args, kwargs, n)
    if written is not None:
        return None if results[0] is None else written
    source = next((leaf for leaf in operands if isinstance(leaf, Ragged)), None)
    return _gather(func, results, places, source, lambda: run_each(func, args, kwargs, n, writable=source))


def _attribute(accessor: Any, x: Ragged) -> Any:
    """A tensor attribute that `Ragged` does not define: flags such as `is_sparse` hold for every item."""
    name = getattr(accessor.__self__, "__name__", "")
    if name_of(accessor) == "__get__" and name.startswith("is_"):
        return accessor(x._data.tensors[0])
    raise AttributeError(f"a Ragged has no attribute {name!r} to read or set")


def cut(operand: Tensor | Ragged, dim: int, batch: Ragged) -> Ragged:
    """Give each item its own part of an operand whose dimension `dim` runs along the batch."""
    if not isinstance(operand, Ragged):
        return batch._split_like(operand, dim)
    assert batch._batch is not None
    extents = each(batch._data.dims[batch._batch], batch._data.n)
    pairs = enumerate(zip(operand._data.slices(), extents, strict=True))
    return wrap(Loose([part.narrow(dim, item * extent, extent) for item, (part, extent) in pairs]), dim)


def runs_along(operand: Any, dim: int, batch: Ragged) -> bool:
    """Whether a dimension of an operand without a batch dimension is as long as the batch."""
    if is_ordinary(operand):
        return batch._fits(operand, dim)
    assert batch._batch is not None
    return bool(operand._data.dims[dim] == product([batch._data.dims[batch._batch], batch._data.n]))


def _mixes(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the name and the arguments already tell that a call works across the batch."""
    name = name_of(func).split(".")[0]
    if isinstance(func, torch.ScriptMethod):
        raise RaggedError(f"the scripted method {name} cannot see inside a Ragged; use Ragged.map")
    if _ACROSS.fullmatch(name) and (name != "where" or len(args) + len(kwargs) == 1):
        return True
    if name == "isin":
        return not isinstance(args[0] if args else kwargs.get("elements"), Ragged)
    if name.startswith("masked_scatter"):
        return not isinstance(args[2] if len(args) > 2 else kwargs.get("source"), Ragged)
    dims = named_dims(func, args, kwargs) or _IMPLIED_DIMS.get(name, [])
    if name in ("roll", "fft_fftshift", "fft_ifftshift") and not dims:
        return True
    subjects = [leaf for leaf in leaves(args[:1]) if isinstance(leaf, Ragged) and leaf._batch is not None]
    if name in _DIM_IS_HARMLESS:
        return False
    return any(dim % subject.dim() == subject._batch for subject in subjects for dim in dims)


def _gather(
    func: Function,
    results: Sequence[Any],
    places: Iterator[int | None],
    source: Ragged | None,
    again: Callable[[], Sequence[Any]],
) -> Any:
    """`again` gives the results anew, as writable views of `source`."""
    first = results[0]
    if is_ordinary(first):
        if len({result.dim() for result in results}) > 1:
            raise RaggedError(f"{name_of(func)} gives results whose rank differs by item")
        dims = dims_of([result.shape for result in results])
        if source is None or not _is_view(first, source._data.tensors[0]):
            return wrap(Loose(results, dims), next(places))
        tracked = torch.is_grad_enabled() and source.requires_grad
        view = source._view(Loose(results, dims, rederive=again if tracked else None), next(places))
        view._order = ()
        return view
    if isinstance(first, list | tuple):
        if len(set(map(len, results))) > 1:
            raise RaggedError(
                f"{name_of(func)} gives a number of results that differs by item; use Ragged.map"
            )

        def column(at: int) -> Any:
            own = [result[at] for result in results]
            return _gather(func, own, places, source, lambda: [result[at] for result in again()])

        return rebuild(first, list(map(column, range(len(first)))))
    if any(result != first for result in results):
        raise RaggedError(
            f"{name_of(func)} gives a {type(first).__name__} that differs by item; use Ragged.map"
        )
    return first


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    base = view_base(tensor)
    return base is not None and (base is of or base is view_base(of))


class _Trial:
    """Runs of one call on copies of a single item, which leave no trace in its arguments or in the seed."""

    def __init__(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], batch: Ragged) -> None:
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

    def search(self) -> tuple[Sequence[_Cut], list[int]] | None:
        """The fewest arguments to cut along the batch, and the batch dimension of each result."""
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
        with torch.no_grad(), _seed_restored(self.batch.device):
            for cuts in itertools.islice(choices, _MOST_TRIALS):
                try:
                    places = self._places(cuts)
                except (RuntimeError, ValueError, IndexError, AssertionError) as error:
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

    def _places(self, cuts: Sequence[_Cut]) -> list[int] | None:
        """Where the batch is in each result, or None if the results show that the items are mixed."""
        # More copies than items, so that an argument that is wrongly left whole can never fit.
        copies = total(self.extents, 0) // max(self.extents[self.order[0]], 1) + 1 if self.candidates else 2
        for item in self.order:
            seed = _seed(self.batch.device)
            singles = self._run(item, 1, cuts)
            drew = not all(map(torch.equal, seed, _seed(self.batch.device)))
            random = drew or any(isinstance(operand, torch.Generator) for operand in self.operands)
            repeated = self._run(item, max(copies, 2), cuts)
            if len(singles) != len(repeated):
                return None
            places: list[Any] = []
            for single, many in zip(singles, repeated, strict=True):
                if is_ordinary(single):
                    places.append(self._place(item, single, many, max(copies, 2), random))
                elif single != many:
                    return None
            if None in places:
                return None
            if -1 not in places:
                return places
        # Every item came out empty, as from an all-false mask.
        tensors = [single for single in singles if is_ordinary(single)]
        return [out.shape.index(0) if at == -1 else at for out, at in zip(tensors, places, strict=True)]

    def _place(self, item: int, single: Tensor, many: Any, copies: int, random: bool) -> int | None:
        """The batch dimension of one result; -1 if it is empty and cannot tell."""
        if single.dim() != many.dim():
            return None
        grown = [dim for dim in range(single.dim()) if single.shape[dim] != many.shape[dim]]
        if not grown and single.numel() == 0:
            return -1 if name_of(self.func) in _RESIZES_BATCH or not self.extents[item] else None
        if len(grown) != 1 or many.shape[grown[0]] != copies * single.shape[grown[0]]:
            return None
        (dim,) = grown
        if single.shape[dim] != self.extents[item] and name_of(self.func) not in _RESIZES_BATCH:
            return None
        return dim if random or _agree(torch.cat([single] * copies, dim), many) else None

    def _run(self, item: int, copies: int, cuts: Sequence[_Cut]) -> list[Any]:
        cut_dims = dict(cuts)
        values = []
        for position, operand in enumerate(self.operands):
            if position in cut_dims:
                operand = cut(operand, cut_dims[position], self.batch)
            if isinstance(operand, Ragged):
                (part,) = operand._data.subset(item, item + 1).slices()
                operand = (
                    part.clone() if operand._batch is None else torch.cat([part] * copies, operand._batch)
                )
            elif isinstance(operand, RaggedSize):
                operand = operand.values[item]
            elif isinstance(operand, torch.Generator):
                operand = operand.clone_state()
            elif is_ordinary(operand):
                operand = operand.clone()  # Running statistics, for one, change without notice.
            values.append(operand)
        replacements = iter(values)
        args, kwargs = substitute(self.call, lambda _: next(replacements))
        if "out" in kwargs:
            del kwargs["out"]
        result = self.func(*args, **kwargs)
        written = written_by(self.func, args, kwargs)
        return list(leaves(result if written is None else written))


def _checks_shapes(func: Function) -> bool:
    """Whether wrong shapes are sure to raise. Private and third-party kernels may read out of bounds."""
    name = name_of(func)
    private = name.startswith("_") and not name.endswith("__")
    return not private and name != "linalg_ldl_solve" and not is_foreign_operator(func)


def _agree(expected: Tensor, actual: Tensor) -> bool:
    """Loosely equal: another batch size may pick another kernel, but mixing the items changes far more."""
    if type(actual) is not Tensor or actual.is_meta or actual.numel() == 0:
        return True
    if not (actual.is_floating_point() or actual.is_complex()):
        return torch.equal(expected, actual)
    scale = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(actual, expected, rtol=0, atol=0.05 * scale + 1e-4, equal_nan=True)


def _seed(device: torch.device) -> list[Tensor]:
    on_device = (
        [] if device.type in ("cpu", "meta") else [torch.get_device_module(device).get_rng_state(device)]
    )
    return [torch.get_rng_state(), *on_device]


@contextlib.contextmanager
def _seed_restored(device: torch.device) -> Iterator[None]:
    host, *on_device = _seed(device)
    try:
        yield
    finally:
        torch.set_rng_state(host)
        for state in on_device:
            torch.get_device_module(device).set_rng_state(state, device)
