"""Copying what a step returned into a file, where the parent can compare it without torch."""

import dataclasses
import enum
import hashlib
import inspect
import numbers
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from torchgauge.measure.checks.witnessed import Output

_DEEPEST, _DEEPEST_IN_OBJECTS = 32, 4
_WIDER = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def store(value: Any, folder: str) -> tuple[list[Output], list[str]]:
    """The outputs found in `value`, and the names of the parts that are neither tensors nor numbers.

    Calls that return the same values share one file.
    """
    found, unreadable, whole = [], [], hashlib.sha1(usedforsecurity=False)
    draft = Path(folder, uuid.uuid4().hex)
    with draft.open("wb") as file:
        for path, leaf in _leaves(value, ()):
            name = "output" + "".join(f"[{key!r}]" for key in path)
            if (converted := _as_array(leaf)) is None:
                unreadable.append(f"{name} ({type(leaf).__name__})")
                continue
            array, dtype = converted
            data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data
            digest = hashlib.sha1(data, usedforsecurity=False).hexdigest()
            keys = tuple(key for key in path if isinstance(key, str))
            found.append(Output(name, dtype, array.shape, array.dtype.str, digest, "", file.tell(), keys))
            whole.update(digest.encode())
            file.write(data)
    stored = os.fspath(draft.replace(Path(folder, whole.hexdigest())))
    for output in found:
        output.file = stored
    return found, unreadable


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if value is None:
        return
    if (parts := _parts(value) if len(path) <= _DEEPEST else None) is None:
        yield path, value
        return
    for key, part in parts:
        yield from _leaves(part, (*path, key))


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, str | bytes | type):
        return None
    if isinstance(value, torch.Tensor):
        return enumerate(value.unbind()) if value.is_nested else None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Sequence | ValuesView):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if callable(getattr(type(value), "unbind", None)):  # a Ragged batch
        return enumerate(value.unbind())
    if not callable(value) and (held := _attributes(value, 0)):
        return enumerate(_cached_so_far(value)) if {"keys", "values"} <= set(held) else held.items()
    return None


def _attributes(value: Any, depth: int) -> dict[Any, Any]:
    """The public attributes of an object, such as a cache, that hold tensors. Its only one needs no name."""
    named = getattr(value, "__dict__", {}).items()
    held = {name: each for name, each in named if not name.startswith("_") and _holds_tensors(each, depth)}
    return {0: next(iter(held.values()))} if len(held) == 1 else held


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if depth > _DEEPEST_IN_OBJECTS or callable(value) or inspect.ismodule(value):
        return False
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(each, depth + 1) for each in parts)
    return bool(_attributes(value, depth + 1))


def _cached_so_far(layer: Any) -> list[Any]:
    """An attention cache's keys and values, less the room that a static one keeps for later tokens."""
    held = {name: each for name, each in _attributes(layer, 0).items() if name != "cumulative_length"}
    if callable(length := getattr(layer, "get_seq_length", None)):
        with suppress(TypeError, IndexError):
            held |= {name: held[name][..., : int(length()), :] for name in ("keys", "values")}
    return list(held.values())


def _as_array(leaf: Any) -> tuple[numpy.ndarray, str] | None:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_meta:
            return None
        dtype = str(leaf.dtype).removeprefix("torch.")
        tensor = leaf.detach()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        narrow = tensor.is_floating_point() and tensor.element_size() == 1
        tensor = tensor.cpu().to(torch.float32 if narrow else _WIDER.get(tensor.dtype, tensor.dtype))
        try:
            # `numpy()` would forbid the user's own storage ever to be resized, so it gets a copy.
            return tensor.clone(memory_format=torch.contiguous_format).numpy(force=True), dtype
        except (RuntimeError, TypeError):  # a wrapper subclass, or a dtype that NumPy lacks
            return None
    leaf = str(leaf) if isinstance(leaf, torch.dtype | torch.device | enum.Enum) else leaf
    if isinstance(leaf, str | bytes):
        data = leaf.encode(errors="backslashreplace") if isinstance(leaf, str) else leaf
        return numpy.frombuffer(data, numpy.uint8), "text"
    if isinstance(leaf, numpy.ndarray | numpy.generic | numbers.Number):
        array = numpy.asarray(leaf)
        if array.dtype.kind in "biufc":
            # A Python float has usually come from `.item()`, and is no more exact than its tensor was.
            return array, "float" if type(leaf) in (float, complex) else array.dtype.name
    return None
