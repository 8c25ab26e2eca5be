"""The sparse gradients of embeddings, and what optimizers do with them, in terms of their dense parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.fakes import Operator

aten = torch.ops.aten
# These only wrap or unwrap the indices and the values.
WITHOUT_WORK = frozenset(
    f"aten::{name}"
    for name in (
        "_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "indices", "values", "_nnz",
        "detach", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_",
    )
)  # fmt: skip


def _like(model: Tensor, indices: Tensor, values: Tensor, coalesced: bool) -> Tensor:
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        1, model.dim() - 1, model.shape, indices, values, dtype=values.dtype, layout=torch.sparse_coo,
        device=values.device, is_coalesced=coalesced,
    )  # fmt: skip


def _on_values(operator: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not x.is_sparse or any(isinstance(each, Tensor) and each.dim() for each in args):
        return NotImplemented
    values = operator(x._values(), *args, **kwargs)
    return (
        x
        if operator.__name__.partition(".")[0].endswith("_")
        else _like(x, x._indices().clone(), values, x.is_coalesced())
    )


def _add(operator: Operator, x: Tensor, y: Tensor, alpha: Any = 1) -> Any:
    in_place = operator is aten.add_.Tensor
    if not y.is_sparse:
        return NotImplemented
    if not x.is_sparse:
        return (x if in_place else x.clone()).index_add_(0, y._indices()[0], y._values(), alpha=alpha)
    both = _like(x, torch.cat([x._indices(), y._indices()], 1), torch.cat([x._values(), y._values()]), False)
    if not in_place:
        return both
    x.data = both
    return x


def _coalesce(_: Operator, x: Tensor) -> Tensor:
    rows, places = x._indices()[0].unique(return_inverse=True)
    values = x._values().new_empty((len(rows), *x.shape[1:])).index_add_(0, places, x._values())
    return _like(x, rows[None], values, True)


def _mask(_: Operator, dense: Tensor, x: Tensor) -> Tensor:
    return _like(x, x._indices().clone(), dense.index_select(0, x._indices()[0]), x.is_coalesced())


def _to_dense(_: Operator, x: Tensor, *__: Any) -> Tensor:
    return x._values().new_zeros(x.shape).index_add_(0, x._indices()[0], x._values())


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": _on_values
        for name in ("clone", "_to_copy", "mul", "mul_", "div", "div_", "neg", "pow")
    },
    "aten::add": _add,
    "aten::add_": _add,
    "aten::_coalesce": _coalesce,
    "aten::sparse_mask": _mask,
    "aten::_to_dense": _to_dense,
}


def _bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *args: Any) -> Any:
    rows, sparse = args[2], args[5]
    if not sparse:
        return NotImplemented
    picked = grad.index_select(0, bags if bags.numel() else torch.empty_like(indices))
    return aten.embedding_sparse_backward(picked, indices, rows, -1, False)


ROUTES: dict[Operator, Callable[..., Any]] = {aten._embedding_bag_backward.default: _bag_backward}


def on_sparse_rows(operator: Operator, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
    """The operator's result, or `NotImplemented` unless it is one of the few that are defined here."""
    define = _DEFINITIONS.get(operator._schema.name)
    if not define or any(each.is_sparse and each.sparse_dim() != 1 for each in tensors):
        return NotImplemented
    return define(operator, *args, **kwargs)
