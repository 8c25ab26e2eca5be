"""Any operation without a fast path: run on each item, once it is known to treat the items separately."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.ragged import view_base

from . import dispatch
from .arguments import count_items, cut, leaves, named_dims, per_item, rebuild, substitute, written_by
from .batch import Ragged, from_dense, is_ordinary, wrap
from .dispatch import TorchOp, name_of
from .errors import RaggedError
from .pieces import write_together
from .sizes import RaggedSize, dims_of
from .storage import Loose, memory_of
from .strides import Strides, placed_like
from .trial import RESIZES_BATCH, BatchTrial, TrialResult

# Their dimension argument counts in the result, or leaves each item's rows together.
_DIM_IS_HARMLESS = frozenset(["stack", "diag_embed", "repeat_interleave", "unsqueeze_copy"])
# A trial cannot see that these depend on the other items, or on an item's position among them.
_ACROSS = re.compile(
    r"argwhere|bincount|nonzero(_static)?|put_?|renorm_?|take|unique(_consecutive)?|where|item|numpy|__(array|bool|complex|contains|dlpack|float|index|int)__"
    r"|.*batch_norm.*|.*roi_(align|pool)"
)
# These work along dimensions that no argument names.
_IMPLIED_DIMS: dict[str, Sequence[int]] = {
    "flipud": [0],
    "fliplr": [1],
    "msort": [0],
    "local_response_norm": [1],
    **dict.fromkeys(["tril", "tril_", "triu", "triu_"], (-2, -1)),
}
_POOLING = re.compile(r".*pool([123])d(_with_indices)?(_backward)?")
# The dimension of the keys along which these attend. With dropout on, a trial has nothing to compare.
_ATTENDED_DIM = {"scaled_dot_product_attention": -2, "multi_head_attention_forward": 0}


def run_each(
    func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any], n: int, writable: Any = None
) -> list[Any]:
    """The result for each item, with no questions asked. Views of the batch `writable` can be written to."""
    written = written_by(func, args, kwargs)
    if isinstance(written, Ragged):
        written._check_writable(func)
    results: list[Any] = []
    calls = list(zip(per_item(tuple(args), n, writable), per_item(kwargs, n, writable), strict=True))
    # Views of one tensor share a version counter, so writing to the next item would void what autograd saved
    # of this one.
    aside = written is not None and bool(args) and written is args[0] and torch.is_grad_enabled()
    aside = aside and any(isinstance(x, Tensor) and x.requires_grad for x in leaves((args, kwargs)))
    targets = [item_args[0] for item_args, _ in calls] if aside else []
    copies = [target.clone() for target in targets] if aside and view_base(targets[0]) is not None else []
    try:
        for item, (item_args, item_kwargs) in enumerate(calls):
            results.append(func(*((copies[item], *item_args[1:]) if copies else item_args), **item_kwargs))
    except Exception as error:
        error.add_note(f"in {name_of(func)}, on item {len(results)} of a Ragged batch")
        raise
    if copies and not write_together(targets, copies):
        for target, copy in zip(written._data.slices(writable=True), copies, strict=True):
            target.copy_(copy)
    return results


def across(func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
    changed = [x for x in leaves(written) if isinstance(x, Ragged)]
    for x in changed:
        x._check_writable(func)
    result, dense = _on_dense(func, args, kwargs)
    for x, values in dense:
        if x._shares_memory(values):
            continue
        if any(x is one for one in changed):
            x.copy_(values)
            continue
        for out in leaves(result):
            if _is_alias(out, values):
                x._note_copy(out, refuse_writes=True)
    return written if changed and result is not None else result


def _on_dense(
    func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[tuple[Ragged, Tensor]]]:
    """The result of a call on the plain tensors that some batches are, and each batch with its tensor."""
    dense: dict[int, tuple[Ragged, Tensor]] = {}

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, Ragged):
            return leaf
        if id(leaf) not in dense:
            dense[id(leaf)] = leaf, leaf.to_dense()
        return dense[id(leaf)][1]

    args, kwargs = substitute((args, kwargs), plain)
    return func(*args, **kwargs), list(dense.values())


@dispatch.handles(dispatch.OTHERWISE)
def item_by_item(func: TorchOp, /, *args: Any, **kwargs: Any) -> Any:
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
    tried: Iterator[TrialResult | None] = itertools.repeat(None)
    if batches:
        if written is not None and written._batch is None:
            raise RaggedError(f"{name_of(func)} writes a batch into a tensor that has no batch dimension")
        at_once = written is None and _can_run_at_once(func, operands, kwargs)
        # Two levels have their batch in dimension 1, and must know of mixing even if it has a meaning here.
        found = BatchTrial(
            func, args, kwargs, batches[0], vary=not at_once or batches[0]._batch == 1
        ).search()
        if found is None:
            return across(func, args, kwargs)
        tried = iter(found[1])
        if at_once:
            result, dense = _on_dense(func, args, kwargs)
            # A view must be one of the batch itself, and its plain tensor may be a copy.
            if not any(_is_alias(out, values) for out in leaves(result) for _, values in dense):
                return substitute(
                    result, lambda out: _as_batch(out, next(tried), batches[0]) if is_ordinary(out) else out
                )
        for position, dim in found[0]:
            operands[position] = cut(operands[position], dim, batches[0])
        replacements = iter(operands)
        args, kwargs = substitute((args, kwargs), lambda _: next(replacements))
    dispatch.note_fallback(func)
    results = run_each(func, args, kwargs, n)
    if written is not None:
        return None if results[0] is None else written
    return _gather(func, (args, kwargs), results, tried)


def _can_run_at_once(func: TorchOp, operands: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the items have one size. A call on all of them is then right, whether it mixes them or not."""
    if name_of(func) in RESIZES_BATCH or kwargs.get("scale_grad_by_freq"):
        return False
    return all(x._is_dense() if isinstance(x, Ragged) else not isinstance(x, RaggedSize) for x in operands)


def _as_batch(out: Tensor, tried: TrialResult | None, like: Ragged) -> Tensor:
    assert like._batch is not None
    if tried is None or not like._fits(out, tried.place):
        return out
    batch = from_dense(out, tried.place, like._data.n, like._data.dims[like._batch])
    batch._placement = placed_like(tried.specimen, batch._data.dims)
    return batch


def _attribute(accessor: Any, x: Ragged) -> Any:
    """A tensor attribute that `Ragged` does not define: flags such as `is_sparse` hold for every item."""
    name = getattr(accessor.__self__, "__name__", "")
    if name_of(accessor) == "__get__" and name.startswith("is_"):
        return accessor(x._data.tensors[0])
    raise AttributeError(f"a Ragged has no attribute {name!r} to read or set")


def _mixes(func: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the name and the arguments already tell that a call works across the batch."""
    name = name_of(func).split(".")[0]
    if isinstance(func, torch.ScriptMethod):
        raise RaggedError(f"the scripted method {name} cannot see inside a Ragged; use Ragged.map")
    if _ACROSS.fullmatch(name) and (name != "where" or len(args) + len(kwargs) == 1):
        return True
    if name.endswith("_backward") and _can_run_at_once(func, list(leaves((args, kwargs))), kwargs):
        return True  # These kernels trust their caller, and a trial could make them write out of bounds.
    if name == "isin":
        return not isinstance(args[0] if args else kwargs.get("elements"), Ragged)
    if name.startswith("masked_scatter"):
        return not isinstance(args[2] if len(args) > 2 else kwargs.get("source"), Ragged)
    if name in _ATTENDED_DIM:
        key = args[1] if len(args) > 1 else kwargs.get("key")
        return isinstance(key, Ragged) and key._batch == _ATTENDED_DIM[name] % key.dim()
    dims = named_dims(func, args, kwargs) or _IMPLIED_DIMS.get(name, [])
    if pooling := _POOLING.fullmatch(name):
        images = [x for x in args if isinstance(x, Ragged) and x._batch is not None]
        return any(x.dim() - (x._batch or 0) <= int(pooling[1]) for x in images)
    if name in ("roll", "fft_fftshift", "fft_ifftshift") and not dims:
        return True
    subjects = [leaf for leaf in leaves(args[:1]) if isinstance(leaf, Ragged) and leaf._batch is not None]
    if name in _DIM_IS_HARMLESS:
        return False
    return any(dim % subject.dim() == subject._batch for subject in subjects for dim in dims)


def _gather(
    func: TorchOp,
    call: tuple[Sequence[Any], dict[str, Any]],
    results: Sequence[Any],
    tried: Iterator[TrialResult | None],
    path: tuple[int, ...] = (),
) -> Any:
    """Batch what a call returned for each item. `path` leads to these results, if it returned several."""
    first = results[0]
    if is_ordinary(first):
        if len({result.dim() for result in results}) > 1:
            raise RaggedError(f"{name_of(func)} gives results whose rank differs by item")
        dims = dims_of([result.shape for result in results])
        place, specimen = next(tried) or (None, first)
        for source in leaves(call):
            if isinstance(source, Ragged) and _is_alias(first, source._data.tensors[0]):
                return _as_view(func, call, path, source, Loose(results, dims), place)
        batch = wrap(Loose(results, dims), place)
        batch._placement = placed_like(specimen, dims)
        return batch
    if isinstance(first, list | tuple):
        if len(set(map(len, results))) > 1:
            raise RaggedError(
                f"{name_of(func)} gives a number of results that differs by item; use Ragged.map"
            )
        columns = enumerate(zip(*results, strict=True))
        return rebuild(first, [_gather(func, call, column, tried, (*path, at)) for at, column in columns])
    if any(result != first for result in results):
        raise RaggedError(
            f"{name_of(func)} gives a {type(first).__name__} that differs by item; use Ragged.map"
        )
    return first


def _as_view(
    func: TorchOp,
    call: tuple[Sequence[Any], dict[str, Any]],
    path: tuple[int, ...],
    source: Ragged,
    data: Loose,
    place: int | None,
) -> Ragged:
    """The batch of some results that are views of `source`."""

    def rederive(writable: bool) -> list[Tensor]:
        return [_follow(path, out) for out in run_each(func, *call, data.n, source if writable else None)]

    data = Loose(data.tensors, data.dims, rederive=rederive if torch.is_grad_enabled() else None)
    view = source._view(data, place)
    operands = list(leaves(call))
    if view.dtype != source.dtype or sum(isinstance(operand, Tensor) for operand in operands) > 1:
        view._placement = placed_like(data.tensors[0], data.dims)
        return view
    # The step must not hold the batch, as later results inherit it.
    blank = substitute(call, lambda _: None)
    at = next(position for position, operand in enumerate(operands) if operand is source)

    def step(shadow: Tensor, *others: Any) -> Tensor:
        values = iter([*others[:at], shadow, *others[at:]])
        args, kwargs = substitute(blank, lambda _: next(values))
        return _follow(path, func(*args, **kwargs))

    del operands[at]
    view._placement = (source._placement or Strides(source._data.dims)).then(step, tuple(operands))
    return view


def _follow(path: Sequence[int], result: Any) -> Any:
    for at in path:
        result = result[at]
    return result


def _is_alias(value: Any, of: Tensor) -> bool:
    return is_ordinary(value) and value.layout == torch.strided and memory_of(value) == memory_of(of)
