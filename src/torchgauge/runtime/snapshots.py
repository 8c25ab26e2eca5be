"""Copying what a step returned into a file, where the parent can compare it without torch."""

import dataclasses
import hashlib
import numbers
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from pathlib import Path
from typing import Any

import numpy
import torch

from torchgauge.records.measurements import Output

_DEEPEST = 32
_WIDER = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def store(value: Any, folder: str) -> tuple[list[Output], list[str]]:
    """The outputs found in `value`, and the names of the parts that are neither tensors nor numbers.

    Calls that return the same values share one file.
    """
    found, unreadable, whole = [], [], hashlib.sha1(usedforsecurity=False)
    draft = Path(folder, uuid.uuid4().hex)
    with draft.open("wb") as file:
        for name, leaf in _leaves(value, "output", 0):
            if (converted := _as_array(leaf)) is None:
                unreadable.append(f"{name} ({type(leaf).__name__})")
                continue
            array, dtype = converted
            data = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data
            digest = hashlib.sha1(data, usedforsecurity=False).hexdigest()
            found.append(Output(name, dtype, array.shape, array.dtype.str, digest, "", file.tell()))
            whole.update(digest.encode())
            file.write(data)
    path = os.fspath(draft.replace(Path(folder, whole.hexdigest())))
    for output in found:
        output.file = path
    return found, unreadable


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    parts: Any
    if value is None:
        return
    if depth > _DEEPEST or isinstance(value, str | bytes):
        parts = None
    elif isinstance(value, torch.Tensor):
        parts = enumerate(value.unbind()) if value.is_nested else None
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, Sequence | ValuesView):
        parts = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif callable(getattr(type(value), "unbind", None)):  # a Ragged batch
        parts = enumerate(value.unbind())
    else:
        parts = None
    if parts is None:
        yield name, value
        return
    for key, part in parts:
        yield from _leaves(part, f"{name}[{key!r}]", depth + 1)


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
    if isinstance(leaf, str | bytes):
        data = leaf.encode(errors="backslashreplace") if isinstance(leaf, str) else leaf
        return numpy.frombuffer(data, numpy.uint8), "text"
    if isinstance(leaf, numpy.ndarray | numpy.generic | numbers.Number):
        array = numpy.asarray(leaf)
        if array.dtype.kind in "biufc":
            # A Python float has usually come from `.item()`, and is no more exact than its tensor was.
            return array, "float" if type(leaf) in (float, complex) else array.dtype.name
    return None
