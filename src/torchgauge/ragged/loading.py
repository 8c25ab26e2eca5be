"""Batches from a `DataLoader`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from .arguments import rebuild
from .batch import Ragged
from .errors import RaggedError


def collate_fn(samples: Sequence[Any]) -> Any:
    """Collate as `DataLoader` does, but make a `Ragged` of each field that holds tensors or arrays.

    That is so even where the sizes happen to agree, so that a field has one type in every batch. Numbers and
    tensors of rank 0 become plain tensors.
    """
    if not samples:
        raise RaggedError("collate_fn needs at least one sample, but the list is empty")
    first = samples[0]
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        return Ragged(torch.as_tensor(one) if isinstance(one, np.ndarray) else one for one in samples)
    if isinstance(first, Mapping):
        return {key: collate_fn([sample[key] for sample in samples]) for key in first}
    if isinstance(first, list | tuple):
        for index, sample in enumerate(samples):
            if len(sample) != len(first):
                raise RaggedError(
                    f"sample {index} has {len(sample)} fields, but sample 0 has {len(first)}; "
                    "make a tensor of any list whose length varies"
                )
        return rebuild(first, [collate_fn(field) for field in zip(*samples, strict=True)])
    return default_collate(list(samples))
