"""The `Ragged` type. Its operations are in `ops`, which registers them with `dispatch`."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchgauge._torch.ragged import hollow_tensor, inside_custom_function, write_count
from torchgauge._torch.tracing import never_traced

from . import convert, dispatch, first_item, tables
from .copies import SharedInLoop, missed_write
from .errors import RaggedError
from .sizes import Dim, Shape, product, public, total, transform
from .storage import Loose, Packed, Rows, Storage, memory_of, tail_of
from .strides import Strides

# The sizes of a Ragged are not all ints, so to a type checker its methods cannot be overrides of a tensor's.
_Tensor: Any = Tensor


def _of_storage(names: str) -> list[Any]:
    """Properties that the stored tensors answer."""
    return [property(lambda self, name=name: getattr(self._data.tensors[0], name)) for name in names.split()]  # type: ignore[misc]


class Ragged(_Tensor):
    """A batch of tensors of equal rank and unequal sizes, which passes through unmodified models.

    Dimension 0 is the batch, and `model(Ragged(items)).unbind()[i]` equals `model(items[i][None])[0]`, values
    and gradients. Operations across the batch (a full reduction, a mean loss, batch norm in training) pool
    the real elements. The items are copied, and gradients flow back to them. Items may also be arrays, or
    lists of numbers such as token ids. A list of lists of tensors, or of `Ragged` batches, gives two levels.

    >>> batch = Ragged([torch.ones(2, 4), torch.ones(3, 4)])
    >>> torch.nn.Linear(4, 8)(batch).shape
    Shape([2, 2..3, 8])
    """

    # This is a tensor, if a hollow one, as torch takes any other sequence in `table[batch]` for a tuple.
    # The batch that this is a view of.
    _root: "Ragged | None" = None
    # Copies that share memory with this batch in the loop. While a twin lives, writes are refused outright.
    _links: tuple[SharedInLoop, ...] = ()
    _twins: "tuple[weakref.ref[Tensor], ...]" = ()
    # Of `x[:1]` inside a model: the call that cut it, and the dimensions of `x`.
    _sampled: tuple[int, tuple[Dim, ...]] | None = None

    # `compiling` gives these their meaning. A batch that a graph made has only `_made`, at first.
    _made: Any
    _given: Any
    _described: Any
    _traced: Any

    @functools.cached_property
    def _data(self) -> Storage:
        return self._made.storage()

    @functools.cached_property
    def _batch(self) -> int | None:
        """Where the batch dimension is now. None for what varies by item but has none, like positions."""
        return self._made.batch

    @functools.cached_property
    def _placement(self) -> Strides | None:
        """How the items lie in memory in the loop; None if they are contiguous."""
        return self._made.placement()

    def __new__(cls, items: "Iterable[Tensor] | Iterable[Iterable[Any]]") -> "Ragged":
        parts = convert.listed(items)
        if convert.holds_numbers(parts):
            return wrap(wrap(convert.from_numbers(parts), 0)._packed(), 0)
        if isinstance(parts[0], Ragged | list | tuple):
            return dispatch.call(Ragged, (parts,), {})  # `nesting` handles this, with a subclass.
        convert.check_items(parts)
        try:
            return wrap(wrap(Loose(parts, bare=True), 0)._packed(), 0)
        except RuntimeError:
            convert.blame_item(parts)
            raise

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() and (result := cls._traced(func, args, kwargs or {})) is not NotImplemented:
            return result
        return _eagerly(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.dim.default:
            return args[0].dim()  # torch's argument parser asks, to rule out an overload for scalars.
        raise RaggedError(
            f"{func} was reached from outside Python (TorchScript, autograd, an extension or a transform), "
            "which cannot see inside a Ragged; use Ragged.map, or give it to checkpoint by keyword"
        )

    # Conversions

    @staticmethod
    def from_packed(values: Tensor, offsets: Tensor | Sequence[int], shape: Shape | None = None) -> "Ragged":
        """The batch whose item `i` is `values[offsets[i]:offsets[i + 1]]`, without a copy.

        To undo `to_packed` where a dimension other than 1 is ragged, give that batch's `shape` as well.
        """
        return wrap(convert.from_packed(values, offsets, shape), 0)

    def to_packed(self) -> tuple[Tensor, Tensor]:
        """The values, with the ragged dimensions flattened into rows, and `len(self) + 1` row offsets."""
        return convert.to_packed(self._plain("to_packed"))

    @staticmethod
    def from_padded(padded: Tensor, mask: Tensor | Sequence[int]) -> "Ragged":
        """The real elements of a padded batch, given a boolean mask (true where real) or the lengths."""
        return Ragged(convert.crop(padded, mask))

    def to_padded(self, fill: float = 0, mask_dims: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """The items padded to the largest, and a mask that is true where real and broadcasts against them.

        The mask has size 1 except in the batch dimension, the ragged ones and `mask_dims`.
        """
        return convert.to_padded(self._plain("to_padded"), fill, mask_dims)

    @staticmethod
    def from_nested(nested: Tensor) -> "Ragged":
        """The items of a `torch.nested` tensor of either layout. A plain jagged one is not copied."""
        return wrap(convert.from_nested(nested), 0)

    def to_nested(self, layout: torch.layout = torch.jagged) -> Tensor:
        """A `torch.nested` tensor: `torch.jagged` (one ragged dimension at most) or `torch.strided`."""
        return convert.to_nested(self._plain("to_nested"), layout)

    def to_dense(self) -> Tensor:
        """The plain tensor that this is once its items have one size, as after global pooling."""
        if not self._is_dense():
            raise RaggedError(
                f"to_dense needs items of one size, but the shape is {self.shape}; use to_padded"
            )
        assert self._batch is not None
        self._check_current("to_dense")
        return self._data.pack((self._batch,)).movedim(0, self._batch)

    def map(self, fn: Callable[..., Any], *others: Any) -> Any:
        """Call `fn` on each item, without a batch dimension, and batch the tensors (or tuples) it returns.

        Other batches give `fn` their matching items; any other argument is passed as it is.
        """
        items = self._items("map")
        columns = [
            other._items("map") if isinstance(other, Ragged) else [other] * len(items) for other in others
        ]
        for position, column in enumerate(columns, 1):
            if len(column) != len(items):
                raise RaggedError(
                    f"map: the batch has {len(items)} items, argument {position} has {len(column)}"
                )
        if self._is_row_major() and all(x._is_row_major() for x in others if isinstance(x, Ragged)):
            return _batch_results(list(map(fn, items, *columns)))
        owned = [True, *(isinstance(other, Ragged) for other in others)]
        return _batch_results([_on_contiguous(fn, args, owned) for args in zip(items, *columns, strict=True)])

    # Sizes and attributes

    @property
    def shape(self) -> Shape:
        """The sizes: an int where the items agree, else a `RaggedSize`."""
        sizes = list(self._data.dims)
        if self._batch is not None:
            # Code that folded the batch into another dimension wrote `batch * k` there, with k per item.
            sizes[self._batch] = transform(sizes[self._batch], self._data.n.__mul__)
        shape = Shape(map(public, sizes))
        if tuple in map(type, sizes):
            tables.expect_slices()
        return shape if self._sampled is None else first_item.shape_of_sample(self, shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self._data.dims)

    ndimension = dim
    ndim = property(dim)

    @property
    def ragged_dims(self) -> tuple[int, ...]:
        """The dimensions in which the items differ."""
        return tuple([dim for dim, size in enumerate(self._data.dims) if isinstance(size, tuple)])

    def numel(self) -> int:
        """The number of real elements in all items."""
        return total(product(self._data.dims), self._data.n)

    nelement = numel

    dtype, device, layout, itemsize = _of_storage("dtype device layout itemsize")
    is_cpu, is_cuda, is_meta, is_nested = _of_storage("is_cpu is_cuda is_meta is_nested")
    grad_fn, is_leaf, retains_grad = _of_storage("grad_fn is_leaf retains_grad")
    T = property(lambda self: self.permute(*reversed(range(self.dim()))))
    mT = property(lambda self: self.transpose(-2, -1))
    mH = property(lambda self: self.mT.conj())
    H = property(lambda self: self.t().conj())
    real, imag = property(torch.real), property(torch.imag)
    data = property(Tensor.detach)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        ragged = [dim - 1 for dim in self.ragged_dims] if self._is_plain() else []
        return first_item.iterated(self.unbind(), ragged)

    def __repr__(self) -> str:
        notes = [f"[{', '.join(map(str, self.shape))}]", f"dtype={self.dtype}"]
        if self._batch != 0:
            notes.append(f"batch_dim={self._batch}")
        if self.device.type != "cpu":
            notes.append(f"device='{self.device}'")
        if self.requires_grad:
            notes.append("requires_grad=True")
        if self._is_plain() and self.numel() == self._data.n and not self.ragged_dims:
            return f"Ragged({', '.join(notes)}, values: {self._scalars()})"
        shown = min(self._data.n, 4)
        sizes = [[k[i] if isinstance(k, tuple) else k for k in self._data.dims] for i in range(shown)]
        if self._batch is not None and self._data.dims[self._batch] == 1:
            sizes = [size[: self._batch] + size[self._batch + 1 :] for size in sizes]
        listing = ", ".join(map(str, sizes)) + ", ..." * (self._data.n > shown)
        return f"Ragged({', '.join(notes)}, items: {listing})"

    def _scalars(self) -> str:
        """The one number of each item, as torch prints a tensor."""
        text = str(self._packed().values.detach().flatten())
        return " ".join(text[text.find("[") : text.find("]") + 1].split()) or "..."

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ragged":
        self._check_current("deepcopy")
        return self._holding(copy.deepcopy(list(self._data.tensors), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self._check_current("pickle")
        data = self._packed()
        values = data.values
        if not values.is_leaf and all(tensor.is_leaf for tensor in self._data.tensors):
            values = values.detach().requires_grad_()
        return _unpickle, (values, data.n, data.dims, data.rows, self._batch)

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self._data.tensors)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> "Ragged":
        for tensor in self._data.tensors:
            tensor.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> "Ragged | None":
        return self._gradient([tensor.grad for tensor in self._data.tensors])

    @grad.setter
    def grad(self, value: "Ragged | None") -> None:
        grads = [None] * len(self._data.tensors) if value is None else self._arranged(value)
        for tensor, grad in zip(self._data.tensors, grads, strict=True):
            tensor.grad = grad

    # For the operations

    def _holding(self, tensors: Sequence[Tensor]) -> "Ragged":
        """A batch like this one, made of tensors shaped like those of its storage."""
        return wrap(self._data.holding(tensors), self._batch)

    def _gradient(self, grads: Sequence[Tensor | None]) -> "Ragged | None":
        if all(grad is None for grad in grads):
            return None
        pairs = zip(grads, self._data.tensors, strict=True)
        return self._holding([torch.zeros_like(tensor) if grad is None else grad for grad, tensor in pairs])

    def _arranged(self, other: "Ragged | Tensor") -> Sequence[Tensor]:
        """The elements of a batch of the same sizes, as tensors shaped like those of this one's storage."""
        if is_ordinary(other) and self._batch is not None and self._fits(other, self._batch):
            other = self._split_like(other, self._batch)
        data = self._data
        if not isinstance(other, Ragged) or (other._data.n, other._data.dims) != (data.n, data.dims):
            raise RaggedError(
                f"expected a gradient of shape {self.shape}, got {getattr(other, 'shape', other)}"
            )
        if isinstance(data, Packed):
            return [other._data.pack(data.rows)]
        return other._data.items() if data.bare else other._data.slices()

    def _rows(self, keep: Iterable[int] = ()) -> Rows:
        """The row dimensions that are cheapest to pack by, leaving out those in `keep`."""
        if isinstance(self._data, Packed):
            rows = self._data.rows
        elif self._batch == 0 and self.dim() > 3 and min(self.ragged_dims, default=0) > 1:
            rows = (0, *range(2, self.dim()))  # Images, most likely: channels last, even if one side is even.
        else:
            rows = self._fewest_rows()
        return tuple([dim for dim in rows if dim not in keep])

    def _fewest_rows(self) -> Rows:
        order = self._data.rows if isinstance(self._data, Packed) else range(self.dim())
        ragged = [dim for dim in order if dim != self._batch and isinstance(self._data.dims[dim], tuple)]
        return (*([] if self._batch is None else [self._batch]), *ragged)

    def _packed(self) -> Packed:
        data = self._data
        if isinstance(data, Packed):
            return data
        rows = self._rows()
        return Packed(data.pack(rows), data.n, data.dims, rows)

    def _by_rows(self, rows: Rows) -> "Ragged":
        """The same batch, packed by these row dimensions. A loose one stays so."""
        data = self._data
        if not isinstance(data, Packed) or data.rows == rows or not self.ragged_dims:
            return self
        return wrap(Packed(data.pack(rows), data.n, data.dims, rows), self._batch)

    def _is_uniform(self, dims: Iterable[int]) -> bool:
        """Whether these dimensions exist, are not the batch, and have one size for all items."""
        sizes = self._data.dims
        for dim in dims:
            if not 0 <= dim < len(sizes) or dim == self._batch or isinstance(sizes[dim], tuple):
                return False
        return True

    def _is_plain(self) -> bool:
        """Whether the batch is dimension 0, and nothing has been folded into it."""
        return self._batch == 0 and self._data.dims[0] == 1

    def _is_folded(self) -> bool:
        """Whether the batch is dimension 0, and holds several rows of each item, as many for all."""
        if self._batch != 0 or (isinstance(self._data, Loose) and self._data.bare):
            return False
        return isinstance(rows := self._data.dims[0], int) and rows > 1

    def _is_row_major(self) -> bool:
        """Whether the items are known to be contiguous."""
        data = self._data
        in_order = isinstance(data, Packed) and data.rows == tuple(range(len(data.rows)))
        return in_order and data.tensors[0].is_contiguous()

    def _is_dense(self) -> bool:
        return self._batch is not None and set(self.ragged_dims) <= {self._batch}

    def _plain(self, operation: str) -> Storage:
        data = self._data
        if self._is_folded():
            self._check_current(operation)
            return Loose([row for part in data.slices() for row in part.unbind()], bare=True)
        if not (self._batch == 0 and ((isinstance(data, Loose) and data.bare) or data.dims[0] == 1)):
            raise RaggedError(
                f"{operation} needs the batch, and only the batch, in dimension 0, but got {self!r}; "
                "transpose or reshape it back first"
            )
        self._check_current(operation)
        return data

    def _items(self, operation: str) -> Sequence[Any]:
        return self._plain(operation).items()

    def _fits(self, tensor: Tensor, dim: int) -> bool:
        """Whether a dimension of a plain tensor is as long as the batch dimension."""
        assert self._batch is not None
        return 0 <= dim < tensor.dim() and tensor.shape[dim] == total(
            self._data.dims[self._batch], self._data.n
        )

    def _split_like(self, tensor: Tensor, dim: int) -> "Ragged":
        """A plain tensor whose dimension `dim` runs along this batch, as a batch."""
        assert self._batch is not None
        return from_dense(tensor, dim, self._data.n, self._data.dims[self._batch])

    def _view(self, data: Storage, batch: int | None, how: Any = None, *args: Any) -> "Ragged":
        """A view of this batch. The loop takes it by `how(slice, *args)`, or has the same strides."""
        view = wrap(data, batch)
        view._root = self if self._root is None else self._root
        placement = self._placement
        view._placement = (
            placement if how is None else (placement or Strides(self._data.dims)).then(how, args)
        )
        return view

    def _view_of_items(self, data: Storage, chosen: Sequence[int]) -> "Ragged":
        view = self._view(data, self._batch)
        view._placement = self._placement and self._placement.then(None, chosen)
        return view

    def _shares_memory(self, tensor: Tensor) -> bool:
        return memory_of(tensor) == memory_of(self._data.tensors[0])

    def _note_copy(self, copy: Tensor, items: Sequence[int] = (0,), refuse_writes: bool = False) -> None:
        """Keep track of a copy that in the loop shares memory with this batch, at least for these items."""
        root = self if self._root is None else self._root
        tensors = copy._data.tensors if isinstance(copy, Ragged) else [copy]
        link = SharedInLoop((root, root._data.tensors), (copy, tensors), self._placement, items)
        root._links = tuple(earlier for earlier in root._links if earlier.matters_to(root))
        for earlier in root._links:
            link.join(earlier)
        for one, other in (root, copy), (copy, root):
            if isinstance(one, Ragged):
                one._links += (link,)
                if refuse_writes:
                    one._twins = (*(twin for twin in one._twins if twin() is not None), weakref.ref(other))

    def _is_outdated(self) -> bool:
        root = self if self._root is None else self._root
        return root._links != () and any(link.outdates(root, self._placement) for link in root._links)

    def _check_current(self, operation: str) -> None:
        if SharedInLoop.count and self._is_outdated():
            raise missed_write(operation)

    def _check_writable(self, func: dispatch.TorchOp) -> None:
        root = self if self._root is None else self._root
        if root._twins and any(twin() is not None for twin in root._twins):
            raise RaggedError(
                f"{dispatch.name_of(func)} writes to a batch that should share memory with a reshaped one, "
                "but the packed layout made that a copy; use the out-of-place form"
            )
        for link in root._links:
            link.note_write(root)


@never_traced
def _eagerly(func: dispatch.TorchOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if inside_custom_function():
        _refuse_lost_gradients(func, (*args, *kwargs.values()))
    if first_item.reader.get() is not None:
        first_item.check_reader(dispatch.name_of(func), args)
    outdated = SharedInLoop.count and _any_outdated((*args, *kwargs.values()))
    result = dispatch.call(func, args, kwargs)
    if outdated and not _only_views(result, args):
        raise missed_write(dispatch.name_of(func))
    if follower := dispatch.followers.get(func):
        follower(result, args, kwargs)
    return result


def wrap(data: Storage, batch: int | None) -> Ragged:
    result: Ragged = hollow_tensor(Ragged)
    result._data = data
    result._batch = batch
    result._placement = None
    return result


def is_ordinary(value: Any) -> TypeGuard[Tensor]:
    """Whether this is a tensor, and no `Ragged`."""
    return isinstance(value, Tensor) and not isinstance(value, Ragged)


def from_dense(tensor: Tensor, batch: int, n: int, extent: Dim = 1) -> Ragged:
    """A view of a plain tensor as `n` items, each `extent` long in dimension `batch`."""
    dims = (*tensor.shape[:batch], extent, *tensor.shape[batch + 1 :])
    return wrap(Packed(tensor.movedim(batch, 0), n, dims, (batch,)), batch)


def from_rows(values: Tensor, like: Ragged, rows: Rows, dropped: Sequence[int] = ()) -> Ragged:
    """The result of an operation on the rows of `like`, which may resize or drop other dimensions."""
    dims = list(like._data.dims)
    batch = like._batch
    if dropped:
        kept = tail_of(len(dims), tuple(dropped))
        dims = [dims[dim] for dim in kept]
        rows = tuple(map(kept.index, rows))
        batch = None if batch is None else kept.index(batch)
    for dim, size in zip(tail_of(len(dims), rows), values.shape[1:], strict=True):
        dims[dim] = size
    return wrap(Packed(values, like._data.n, tuple(dims), rows), batch)


def _on_contiguous(fn: Callable[..., Any], args: Sequence[Any], owned: Sequence[bool]) -> Any:
    """Call `fn` on items laid out as it would find them in the loop, and pass on what it writes to them."""
    copies = [arg.contiguous() if own else arg for arg, own in zip(args, owned, strict=True)]
    pairs = [
        (arg, copy, write_count(copy)) for arg, copy in zip(args, copies, strict=True) if copy is not arg
    ]
    result = fn(*copies)
    for arg, changed, count in pairs:
        if not torch.equal(arg, changed) if count is None else write_count(changed) != count:
            arg.copy_(changed)
    return result


def _batch_results(results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(_batch_results(list(column)) for column in zip(*results, strict=True))
    if isinstance(results[0], Ragged):
        return Ragged(results)
    convert.check_items(results, "the result for item")
    if results[0].dim() > 2:
        # On the CPU, the backward of batch and instance norm misreads a channels-last gradient for one image.
        for result in results:
            if result.grad_fn is not None:
                result.register_hook(_made_contiguous)
    return wrap(Loose(results, bare=True), 0)


def _made_contiguous(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None else grad.contiguous()


def _unpickle(values: Tensor, n: int, dims: tuple[Dim, ...], rows: Rows, batch: int | None) -> Ragged:
    return wrap(Packed(values, n, dims, rows), batch)


torch.serialization.add_safe_globals([_unpickle])


def _any_outdated(operands: Iterable[Any]) -> bool:
    for x in operands:
        if _any_outdated(x) if type(x) in (list, tuple) else isinstance(x, Ragged) and x._is_outdated():
            return True
    return False


def _only_views(result: Any, args: Sequence[Any]) -> bool:
    """Whether a call has read no values. A view may well be of a part that is up to date."""
    outs = result if isinstance(result, tuple) else (result,)
    return all(isinstance(x, Ragged) and x._root is not None and not (args and x is args[0]) for x in outs)


def _refuse_lost_gradients(func: dispatch.TorchOp, operands: Iterable[Any]) -> None:
    if any(isinstance(operand, Tensor) and operand.requires_grad for operand in operands):
        raise RaggedError(
            f"{dispatch.name_of(func)} was called on a Ragged inside a torch.autograd.Function, which "
            "tracks plain tensors only and would lose the gradients. Use batch.map(TheFunction.apply), "
            "checkpoint with use_reentrant=False, or torch.inference_mode() if no gradient is wanted."
        )
