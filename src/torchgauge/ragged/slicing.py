"""Ragged sizes in the few places where torch does not ask them what to do."""

from typing import Any

from torch.overrides import TorchFunctionMode

from . import dispatch
from .arguments import leaves
from .batch import Ragged
from .sizes import RaggedSize


class ragged_slices(TorchFunctionMode):
    """A block in which a ragged size may slice or resize a plain tensor, as in `table[:, :x.size(1)]`.

    Models cut their position embeddings to length that way. torch reads the bounds of a slice as integers
    before any argument has a say, so this has to watch every call, at a few microseconds each.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Ragged in types:
            return func(*args, **kwargs)
        kinds = set(map(type, leaves((args, kwargs))))
        has_size, has_batch = (any(issubclass(kind, base) for kind in kinds) for base in (RaggedSize, Ragged))
        if has_size and not has_batch:
            return dispatch.call(func, args, kwargs)
        return func(*args, **kwargs)
