"""The kernels of `SyncBatchNorm`, which only CUDA has, as others that pass over the same memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.fakes import Operator


def _per_channel(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.dim())], dtype=torch.float32)


def _stats(values: Tensor, _: float) -> tuple[Tensor, Tensor]:
    mean = _per_channel(values)
    return mean, torch.empty_like(mean)


def _gather_stats(_: Tensor, means: Tensor, spreads: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    mean = means.mean(0)
    return mean, spreads.new_empty(mean.shape)


def _backward_reduce(gradient: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
    first, second = _per_channel(gradient), _per_channel(values)
    return first, second, torch.empty_like(first), torch.empty_like(second)


_ATEN = torch.ops.aten
ROUTES: dict[Operator, Callable[..., Any]] = {
    _ATEN.batch_norm_stats.default: _stats,
    _ATEN.batch_norm_gather_stats_with_counts.default: _gather_stats,
    _ATEN.batch_norm_elemt.default: lambda values, *_: values.neg(),
    _ATEN.batch_norm_backward_reduce.default: _backward_reduce,
    _ATEN.batch_norm_backward_elemt.default: lambda gradient, values, *_: gradient + values,
}
