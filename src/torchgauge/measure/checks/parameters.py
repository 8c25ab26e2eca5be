"""Finding the tensors that a step could train, and the optimizers around them."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchgauge._torch import modes
from torchgauge._torch.living import alive


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def is_plain(x: torch.Tensor) -> bool:
    """Whether its values are ordinary floating-point numbers that can be read."""
    ordinary = type(x) is torch.Tensor or (
        issubclass(type(x), nn.Parameter) and not nn.parameter.is_lazy(x)  # type: ignore[attr-defined]
    )
    if not ordinary or x.layout != torch.strided or x.is_meta or x.is_nested:
        return False
    try:
        return (x.is_floating_point() or x.is_complex()) and x.untyped_storage().nbytes() > 0
    except (RuntimeError, NotImplementedError):  # inside a transform such as vmap, it has no storage
        return False


def trainable() -> list[torch.Tensor]:
    """Parameters, frozen ones too, and any other leaf that wants a gradient."""
    leaves = (x for x in alive(torch.Tensor) if is_plain(x) and x.is_leaf)
    return [x for x in leaves if x.requires_grad or isinstance(x, nn.Parameter)]


def is_sharded(x: Any) -> bool:
    """Whether it is a `DTensor` with values, as FSDP2 and tensor parallelism make of parameters."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(x, kind) and x.is_floating_point() and not x.is_meta


def is_readable(x: torch.Tensor) -> bool:
    return is_plain(x) or is_sharded(x)


def whole(x: Any) -> torch.Tensor:
    """All its values. For a sharded tensor this is a collective, which every rank must join."""
    if not is_sharded(x):
        return x
    with modes.only_subclasses():
        return x.detach().full_tensor()


def sharded(names: Mapping[int, str], held: set[int]) -> list[torch.Tensor]:
    """Sharded parameters in the same order on every rank, without those that no order tells apart."""
    found = [x for x in alive(torch.Tensor) if is_sharded(x) and isinstance(x, nn.Parameter)]
    keys = [(names.get(id(x), ""), tuple(x.shape), id(x) in held) for x in found]
    counts = Counter(keys)
    unique = {key: x for key, x in zip(keys, found, strict=True) if counts[key] == 1}
    return [unique[key] for key in sorted(unique)]


def any_unwatchable() -> bool:
    """Whether a leaf wants a gradient, and is of a kind whose values cannot be read."""
    return any(
        x.requires_grad and x.is_leaf and (x.is_nested or x.layout != torch.strided)
        for x in alive(torch.Tensor)
    )
