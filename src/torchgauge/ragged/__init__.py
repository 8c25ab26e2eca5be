"""Batches of tensors of unequal sizes that pass through unmodified models. See docs/ragged.md."""

from . import compiling, layouts, nesting, ops  # noqa: F401 (importing these registers their handlers)
from .batch import Ragged
from .dispatch import fallbacks
from .errors import RaggedError
from .loading import TokenCollator, collate_fn
from .sizes import RaggedSize
from .slicing import ragged_slices

__all__ = [
    "Ragged",
    "RaggedError",
    "RaggedSize",
    "TokenCollator",
    "collate_fn",
    "fallbacks",
    "layouts",
    "ragged_slices",
]
