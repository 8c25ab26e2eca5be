"""The methods of `Ragged`, prepared for Dynamo.

It hands torch's functions to `__torch_function__`, but follows only methods that are written in Python.
And it must not follow those that read the sizes.
"""

import inspect
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchgauge._torch.tracing import constant, never_traced, only_inlined, run_eagerly, traced_calls

from .. import tables
from ..batch import Ragged
from ..dispatch import TorchOp
from ..nesting import Nest
from ..sizes import RaggedSize, Shape
from .rules import has_rule, traced
from .streams import Stream, stream_of

_REFLECTED = {
    f"__r{name}__": f"__{name}__"
    for name in ["add", "and", "floordiv", "mod", "mul", "or", "pow", "sub", "truediv", "xor"]
}


@constant
def _leave_slicing_methods() -> bool:
    """Dynamo garbles a slice that has a ragged size in it, even at a graph break."""
    if tables.slices_tables(call for call in traced_calls() if call[0] is not _shape.__code__):
        run_eagerly("a method that reads a ragged size may slice a plain tensor with it")
    return True


def _shape(stream: Stream) -> Shape:
    if isinstance(stream.ruler.size, RaggedSize):
        _leave_slicing_methods()
    return Shape(stream.shape())


_ANSWERS: dict[str, TorchOp] = {
    "dim": lambda stream: stream.values.dim() + 1,
    "ndim": lambda stream: stream.values.dim() + 1,
    "numel": lambda stream: stream.values.numel(),
    "shape": _shape,
    "__len__": lambda stream: stream.shape()[0],
    **{
        name: lambda stream, name=name: getattr(stream.values, name)
        for name in ["device", "dtype", "is_cpu", "is_cuda", "is_nested", "layout", "requires_grad"]
    },
}


def _forwarded(func: TorchOp) -> TorchOp:
    @only_inlined
    def method(self: Ragged, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return type(self).__torch_function__(func, (), (self, *args), kwargs)
        return func(self, *args, **kwargs)

    method.__name__, method.__doc__ = func.__name__, func.__doc__
    return method


def _reflected(func: TorchOp, direct: TorchOp) -> TorchOp:
    """Python asks a subclass's own `__rpow__` before a tensor's `__pow__`. torch's suits only numbers."""
    for_numbers = _forwarded(func)

    @only_inlined
    def method(self: Ragged, other: Any) -> Any:
        return direct(other, self) if isinstance(other, Tensor) else for_numbers(self, other)

    return method


def _answered(eager: TorchOp, answer: TorchOp) -> TorchOp:
    @only_inlined
    def method(self: Ragged) -> Any:
        if is_dynamo_compiling() and (stream := stream_of(self)) is not None:
            return answer(stream)
        return eager(self)

    method.__doc__ = eager.__doc__
    return method


def _prepare() -> None:
    for owner in (Ragged, Nest, RaggedSize):
        for name, member in vars(owner).items():
            wrapped = (getattr(member, place, None) for place in ("fget", "func", "__func__"))
            if inspect.isfunction(function := next(filter(None, wrapped), member)):
                followed = owner is Ragged and name in ("__torch_function__", "size", "mT")
                (only_inlined if followed else never_traced)(function)
    for name in set(dir(Tensor)) - set(vars(Ragged)):
        member = inspect.getattr_static(Tensor, name)
        if name in _REFLECTED:
            setattr(Ragged, name, _reflected(member, getattr(Tensor, _REFLECTED[name])))
        elif callable(member) and has_rule(member):
            setattr(Ragged, name, _forwarded(member))
    for name, answer in _ANSWERS.items():
        member = vars(Ragged)[name]
        if isinstance(member, property):
            setattr(Ragged, name, member.getter(_answered(member.fget, answer)))  # type: ignore[arg-type]
        else:
            setattr(Ragged, name, _answered(member, answer))
    Ragged._traced = staticmethod(traced)


_prepare()
