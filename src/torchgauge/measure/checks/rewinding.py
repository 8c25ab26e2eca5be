"""Putting the caller's own models back where they started, since `tg.compare` has no fresh process."""

import copy
from typing import Any

import psutil
import torch

from torchgauge._torch import nests
from torchgauge._torch.living import alive
from torchgauge.measure.checks import parameters

_MEMORY_SHARE = 0.25


class Start:
    """The parameters, buffers, gradients, optimizers and schedulers of this process, as they are now.

    Nothing is kept if the copies would take over a quarter of the free memory.
    """

    def __init__(self) -> None:
        buffers = (x for each in alive(torch.nn.Module) for x in _own_buffers(each))
        dense = (
            x for x in buffers if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta
        )
        tensors = [
            x
            for x in {id(x): x for x in (*parameters.trainable(), *dense)}.values()
            if x.is_leaf and not x.is_inference()
        ]
        optimizers = [each for each in alive(torch.optim.Optimizer) if hasattr(each, "state")]
        states = nests.tensors([list(each.state.values()) for each in optimizers])
        needed = sum(x.nbytes * (1 if x.grad is None else 2) for x in tensors) + sum(x.nbytes for x in states)
        self.kept = needed < _MEMORY_SHARE * psutil.virtual_memory().available
        if not self.kept:
            tensors, optimizers = [], []
        self._tensors = [(x, _aside(x), x.grad, _aside(x.grad)) for x in tensors]
        self._states = [
            (
                each,
                {x: {name: (v, _aside(v)) for name, v in state.items()} for x, state in each.state.items()},
            )
            for each in optimizers
        ]
        self._groups = [
            (group, {name: (v, _aside(v)) for name, v in group.items() if name != "params"})
            for each in optimizers
            for group in each.param_groups
        ]
        others = alive(torch.optim.lr_scheduler.LRScheduler) + alive(torch.amp.GradScaler)
        self._others = [(each, copy.deepcopy(each.state_dict())) for each in others if self.kept]

    @torch.no_grad()
    def restore(self) -> None:
        for x, values, gradient, gradient_values in self._tensors:
            if x.shape == values.shape:
                _put_back(x, values)
                x.grad = _put_back(gradient, gradient_values)
        for optimizer, states in self._states:
            optimizer.state.clear()
            for x, state in states.items():
                optimizer.state[x] = {name: _put_back(*kept) for name, kept in state.items()}
        for group, settings in self._groups:
            group.update({name: _put_back(*kept) for name, kept in settings.items()})
        for each, saved in self._others:
            each.load_state_dict(copy.deepcopy(saved))


def _own_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    try:
        return list(module.buffers(recurse=False))
    except AttributeError:  # its constructor never finished
        return []


def _aside(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _put_back(original: Any, kept: Any) -> Any:
    """Tensors keep their place in memory, which compiled code and CUDA graphs rely on."""
    if not isinstance(original, torch.Tensor):
        return copy.deepcopy(kept)
    if not torch.equal(original.detach().cpu(), kept):  # an expanded or mapped tensor may refuse any write
        original.data.copy_(kept)
    return original
