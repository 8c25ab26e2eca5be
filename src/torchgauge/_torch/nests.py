"""Tensors inside nests of tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree


def tensors(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], nest: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, nest)
