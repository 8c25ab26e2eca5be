"""Losses. A mean or a sum is over the real elements of all items together, and is a plain tensor."""

from typing import Any

import torch.nn.functional as F

from ..batch import Ragged, from_rows, is_ordinary
from ..dispatch import TorchOp, handles, name_of, named
from ..errors import RaggedError
from ..fallback import item_by_item
from ..sizes import total
from ..storage import FEW_CLASSES, is_planar, tail_of
from .pointwise import pointwise
from .rowwise import is_shared

_ELEMENTWISE = """
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
"""
_PER_ROW = """
    cosine_embedding_loss gaussian_nll_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss
"""


def _reduction(options: dict[str, Any]) -> str:
    """Take the reduction out of a loss's options, where the deprecated pair of flags may stand for it."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    reduction = options.pop("reduction", "mean")
    if average is None and reduce is None:
        return str(reduction)
    return "none" if reduce is False else "sum" if average is False else "mean"


def _reduced(func: TorchOp, losses: Any, reduction: str, weight: Any = None) -> Any:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.mean() if weight is None else losses.sum() / weight.sum()
    if reduction == "batchmean" and func is F.kl_div:
        if isinstance(losses, Ragged) and losses._batch == 0:
            return losses.sum() / total(losses._data.dims[0], losses._data.n)
        return losses.sum() / len(losses)
    raise RaggedError(f"{name_of(func)}: {reduction!r} is not a valid reduction")


@handles(*named(_ELEMENTWISE, F))
def _elementwise(func: TorchOp, *args: Any, **options: Any) -> Any:
    reduction = _reduction(options)
    weight = options.get("weight")
    if weight is not None and func in (F.mse_loss, F.l1_loss, F.huber_loss):
        # These three weigh by element, and two of them divide their mean by the weights.
        losses = _elementwise(func, *args, **{**options, "weight": None}, reduction="none") * weight
        return _reduced(func, losses, reduction, None if func is F.huber_loss else weight)
    losses = pointwise(func, *args, **options, reduction="none")
    if losses is NotImplemented:
        losses = item_by_item(func, *args, **options, reduction="none")
    return _reduced(func, losses, reduction)


@handles(*named(_PER_ROW, F))
def _per_row(func: TorchOp, *args: Any, **options: Any) -> Any:
    reduction = _reduction(options)
    return _reduced(func, item_by_item(func, *args, **options, reduction="none"), reduction)


@handles(F.cross_entropy, F.nll_loss)
def _cross_entropy(func: TorchOp, x: Any, target: Any, **options: Any) -> Any:
    if isinstance(x, Ragged) and x._is_plain() and 1 in x.ragged_dims and options.get("weight") is None:
        # The classes are the positions, as where a model points at the start of an answer.
        reduction = _reduction(options)
        losses = item_by_item(func, x, target, **options, reduction="none")
        counted = None if target.is_floating_point() else target != options.get("ignore_index", -100)
        return _reduced(func, losses, reduction, counted)
    if not isinstance(x, Ragged) or x._batch != 0 or not x._is_uniform([1]) or not is_shared(options):
        return NotImplemented
    if is_ordinary(target) and x._fits(target, 0):
        target = x._split_like(target, 0)
    if not isinstance(target, Ragged) or target._batch != 0:
        return NotImplemented
    dims = x._data.dims
    probabilities = target.dim() == x.dim()
    if (target._data.n, target._data.dims) != (x._data.n, dims if probabilities else (dims[0], *dims[2:])):
        raise RaggedError(
            f"{name_of(func)}: a target of shape {target.shape} does not fit an input of {x.shape}"
        )
    rows = x._rows(keep=[1])
    tail = tail_of(x.dim(), rows)
    if tail[0] != 1:
        rows = (0, *range(2, x.dim()))
    target_rows = rows if probabilities else tuple(max(dim - 1, 0) for dim in rows)
    scores, labels = x._data.pack(rows), target._data.pack(target_rows)
    short = func is F.cross_entropy and x.is_cpu and scores.dim() == 2 and scores.shape[1] < FEW_CLASSES
    if short or is_planar(scores):
        out = func(scores.T[None], labels.t()[None], **options).squeeze(0)
    else:
        out = func(scores, labels, **options)
    return from_rows(out, x, rows, dropped=[1]) if out.dim() else out
