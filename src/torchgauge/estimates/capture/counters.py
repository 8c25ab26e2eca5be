"""Whether a step keeps count of its calls, which is how work comes round every so often."""

import collections
import functools
import io
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_DEEPEST, _WIDEST, _MOST_OBJECTS = 6, 64, 5000
# Schedulers and our own drivers count calls too, and decide nothing by it.
_IGNORED = ("torch.optim.", "torchgauge.workloads.", "logging", "torch.nn.parallel.", "torch.distributed.")
_OPAQUE = (str, bytes, float, type, types.ModuleType, torch.Tensor, io.IOBase)


def counters(step: Callable[[], Any]) -> list[object]:
    """The whole numbers and lengths that the step can reach. Two such lists differ if it has counted.

    An iterator does not show its position, so it always counts.
    """
    found: list[object] = []
    seen: set[int] = set()
    level: list[Any] = [step]
    for _ in range(_DEEPEST):
        following: list[Any] = []
        for value in level:
            kind = type(value)
            if kind in (int, bool):
                found.append(value)
            elif _counts_unseen(value):
                found.append(object())
            elif id(value) in seen or len(seen) > _MOST_OBJECTS or issubclass(kind, _OPAQUE):
                continue
            elif issubclass(kind, Iterator):
                found.append(object())
            elif not str(kind.__module__).startswith(_IGNORED):
                seen.add(id(value))
                following += itertools.islice(_parts(value), _WIDEST)
        level = following
    return found


def _counts_unseen(value: Any) -> bool:
    """Whether this is a tensor of one whole number, or code that reads a count that torch keeps."""
    if type(value) is types.FunctionType:
        names, constants = value.__code__.co_names, value.__code__.co_consts
        return "last_epoch" in names or ("state" in names and "step" in constants)
    return type(value) is torch.Tensor and value.shape.numel() == 1 and not value.dtype.is_floating_point


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        names = (value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__)
        return (*(value.__closure__ or ()), value.__dict__, value.__defaults__, *names)
    if kind is types.CellType:
        try:
            return (value.cell_contents,)
        except ValueError:  # a variable that has no value yet
            return ()
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if kind in (list, tuple, collections.deque):
        return itertools.chain([len(value)], value)
    if kind in (dict, collections.defaultdict, collections.Counter):
        return list(value.values())
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    own = [each for name, each in attributes.items() if name not in _MODULE_INTERNALS]
    return sorted(own, key=lambda each: type(each) is not int)


_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
