"""Batches from a `DataLoader`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class TokenCollator:
    """The `data_collator` for a Hugging Face `Trainer`: a tokenizer's samples, as batches with no padding.

    Each field that has a value per token becomes a `Ragged`, and any other a plain tensor. `attention_mask`
    is used to take out padding, and then dropped. `label` and `label_ids` become `labels`. With `causal_lm`,
    samples without labels get their own tokens, which the model shifts.

    >>> TokenCollator()([{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}])["labels"]
    tensor([1, 0])
    """

    causal_lm: bool = False

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not samples:
            raise RaggedError("TokenCollator needs at least one sample, but the list is empty")
        for index, sample in enumerate(samples):
            if "input_ids" not in sample or sample.keys() != samples[0].keys():
                raise RaggedError(
                    f"sample {index} has the fields {sorted(sample)}, but all samples need the same ones, "
                    "with input_ids among them; tokenize the texts first"
                )
        fields = {name: [_tensor(sample[name], name) for sample in samples] for name in samples[0]}
        shapes = [ids.shape[:1] for ids in fields["input_ids"]]
        masks = fields.pop("attention_mask", None)
        batch: dict[str, Any] = {}
        for name, values in fields.items():
            if [value.shape[:1] for value in values] == shapes and name != "label":
                real = values if masks is None else [v[m.bool()] for v, m in zip(values, masks, strict=True)]
                field: Any = Ragged(real)
            elif len({value.shape for value in values}) == 1:
                field = torch.stack(values)
            else:
                field = Ragged(values)  # Such as the targets of a translation.
            batch["labels" if name in ("label", "label_ids") else name] = field
        if self.causal_lm and "labels" not in batch:
            batch["labels"] = batch["input_ids"].clone()
        return batch


def _tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.long if isinstance(value, list) and not value else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RaggedError(
            f"the field {name!r} holds a {type(value).__name__}, not numbers; remove it"
        ) from error
