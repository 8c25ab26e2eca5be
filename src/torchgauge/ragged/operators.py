"""Python's operators and tensor properties for `Ragged`, each handed to the tensor method of that meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .sizes import RaggedSize


def _method(func: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.__torch_function__(func, (), (self, *args))


def _binary(func: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self.__torch_function__(func, (), (self, other))

    return method


class TensorOperators:
    __slots__ = ()
    __array_priority__ = 1000  # So that `numpy_scalar * batch` comes here.

    __add__, __radd__, __iadd__ = _binary(Tensor.add), _binary(Tensor.add), _binary(Tensor.add_)
    __sub__, __rsub__, __isub__ = _binary(Tensor.sub), _binary(Tensor.__rsub__), _binary(Tensor.sub_)
    __mul__, __rmul__, __imul__ = _binary(Tensor.mul), _binary(Tensor.mul), _binary(Tensor.mul_)
    __truediv__, __rtruediv__ = _binary(Tensor.div), _binary(Tensor.__rtruediv__)
    __floordiv__, __rfloordiv__ = _binary(Tensor.floor_divide), _binary(Tensor.__rfloordiv__)
    __itruediv__, __ifloordiv__ = _binary(Tensor.div_), _binary(Tensor.floor_divide_)
    __mod__, __rmod__ = _binary(Tensor.remainder), _binary(Tensor.__rmod__)
    __pow__, __rpow__ = _binary(Tensor.pow), _binary(Tensor.__rpow__)
    __imod__, __ipow__ = _binary(Tensor.remainder_), _binary(Tensor.pow_)
    __and__, __rand__ = _binary(Tensor.bitwise_and), _binary(Tensor.bitwise_and)
    __or__, __ror__ = _binary(Tensor.bitwise_or), _binary(Tensor.bitwise_or)
    __xor__, __rxor__ = _binary(Tensor.bitwise_xor), _binary(Tensor.bitwise_xor)
    __iand__, __ior__ = _binary(Tensor.bitwise_and_), _binary(Tensor.bitwise_or_)
    __ixor__ = _binary(Tensor.bitwise_xor_)
    __lshift__, __rshift__ = _binary(Tensor.bitwise_left_shift), _binary(Tensor.bitwise_right_shift)
    __eq__, __ne__ = _binary(Tensor.eq), _binary(Tensor.ne)
    __lt__, __le__ = _binary(Tensor.lt), _binary(Tensor.le)
    __gt__, __ge__ = _binary(Tensor.gt), _binary(Tensor.ge)
    __matmul__ = _binary(Tensor.matmul)
    __neg__, __pos__ = _method(Tensor.neg), _method(Tensor.positive)
    __abs__, __invert__ = _method(Tensor.abs), _method(Tensor.bitwise_not)
    __getitem__, __setitem__ = _method(Tensor.__getitem__), _method(Tensor.__setitem__)
    __bool__, __int__, __float__ = (
        _method(Tensor.__bool__),
        _method(Tensor.__int__),
        _method(Tensor.__float__),
    )
    __hash__ = object.__hash__

    T = property(lambda self: self.permute(*reversed(range(self.dim()))))
    mT = property(lambda self: self.transpose(-2, -1))
    mH = property(lambda self: self.mT.conj())
    real = property(_method(torch.real))
    imag = property(_method(torch.imag))
    data = property(_method(Tensor.detach))

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.to_dense().numpy(), dtype=dtype, copy=bool(copy or dtype))


_OPERANDS = (TensorOperators, Tensor, int, float, RaggedSize, complex, np.generic)
