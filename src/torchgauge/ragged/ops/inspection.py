"""Questions about a batch whose answers are not tensors, and those that have no answer."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..arguments import count_items, per_item
from ..batch import Ragged
from ..dispatch import TorchOp, handles, name_of, named
from ..errors import RaggedError
from .views import spellings


@handles(*spellings("is_floating_point", "is_complex", "is_signed", "is_conj", "is_inference"))
@handles(*spellings("element_size", "get_device", "is_pinned", "is_shared"))
def _of_any_tensor(func: TorchOp, x: Ragged) -> Any:
    return func(x._data.tensors[0])


@handles(torch.atleast_1d)
def _atleast_1d(func: TorchOp, x: Any) -> Any:
    return x if isinstance(x, Ragged) and x.dim() else NotImplemented


@handles(torch.numel)
def _numel(func: TorchOp, x: Ragged) -> int:
    return x.numel()


@handles(Tensor.tolist)
def _tolist(func: TorchOp, x: Ragged) -> Any:
    return x.to_dense().tolist() if x._is_dense() else [item.tolist() for item in x._items("tolist")]


@handles(*spellings("equal", "allclose"))
def _compare(func: TorchOp, x: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    if not (isinstance(x, Ragged) and isinstance(other, Ragged)):
        x, other = (one.to_dense() if isinstance(one, Ragged) else one for one in (x, other))
        return bool(func(x, other, *args, **kwargs))
    if name_of(func) != "equal":
        return bool(torch.isclose(x, other, *args, **kwargs).all())  # type: ignore[call-overload]
    if (x._data.n, x._batch) != (other._data.n, other._batch):
        return False
    return all(func(*pair) for pair in per_item((x, other), count_items(func, x)))


@handles(torch.as_strided_copy)
def _as_strided_copy(func: TorchOp, x: Ragged, *args: Any, **kwargs: Any) -> Any:
    if not x._is_dense() or x._root is not None or x._placement is not None:
        _refuse(func)
    return func(x.to_dense().clone(memory_format=torch.contiguous_format), *args, **kwargs)


@handles(
    *named(
        "as_strided as_strided_scatter data_ptr resize resize_as set storage storage_offset stride",
        torch,
        Tensor,
    ),
    Tensor.untyped_storage,
    Tensor.register_post_accumulate_grad_hook,
    Tensor.new,
)
def _refuse(func: TorchOp, *args: Any, **kwargs: Any) -> NoReturn:
    raise RaggedError(
        f"{name_of(func)} depends on how a tensor lies in memory, and a Ragged has a layout of its own; "
        "use Ragged.map, or to_packed for the values"
    )
