"""The fast paths, by family. Importing a module registers its handlers."""

from . import (  # noqa: F401
    attention,
    autograd,
    convolution,
    creation,
    indexing,
    inspection,
    losses,
    memory,
    pointwise,
    positions,
    recurrent,
    reductions,
    reshaping,
    rowwise,
    spatial,
    views,
)
