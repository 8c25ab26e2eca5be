"""Batches of tensors of unequal sizes that pass through unmodified models. See docs/ragged.md."""

from . import layouts, nesting, ops  # noqa: F401 (importing the last two registers their handlers)
from .batch import Ragged
from .dispatch import fallbacks
from .errors import RaggedError
from .loading import collate_fn
from .sizes import RaggedSize
from .slicing import ragged_slices

__all__ = ["Ragged", "RaggedError", "RaggedSize", "collate_fn", "fallbacks", "layouts", "ragged_slices"]
