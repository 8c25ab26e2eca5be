"""Applying transforms to the models that a setup has built."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, assert_never

import torch
import torch.utils.checkpoint

from torchgauge import modes
from torchgauge._torch.living import alive
from torchgauge.errors import unknown
from torchgauge.records.transforms import Autocasting, Checkpointing, Compiling, Transform


def apply(transforms: Sequence[Transform], device: torch.device) -> None:
    """Each wraps what the earlier ones made. A worker holds one case, so every living module is its own."""
    gc.collect()
    modules = alive(torch.nn.Module)
    inner = {id(child) for each in modules for child in each.children()}
    for transform in transforms:
        named = [each for each in modules if type(each).__name__ == transform.of]
        if transform.of and not named:
            raise unknown("class of module", transform.of, sorted({type(each).__name__ for each in modules}))
        for module in named or [each for each in modules if id(each) not in inner]:
            module.forward = _wrapped(module.forward, transform, device)


def _wrapped(forward: Callable[..., Any], transform: Transform, device: torch.device) -> Callable[..., Any]:
    match transform:
        case Autocasting():
            return torch.autocast(device.type, getattr(torch, transform.dtype))(forward)
        case Compiling():
            return modes.compile(forward, mode=transform.mode, backend=transform.backend)
        case Checkpointing():
            return partial(torch.utils.checkpoint.checkpoint, forward, use_reentrant=False)
    assert_never(transform)
