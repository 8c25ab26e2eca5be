"""The one exception of this package."""


class RaggedError(ValueError):
    """The items cannot form a batch, or an operation has no meaning for items of unequal sizes."""
