"""Changes to how a step runs, as data. They travel with a case, and `workloads.transforming` applies them."""

from typing import Literal

import msgspec


class Place(msgspec.Struct, frozen=True):
    """A model that the step calls, in words that another process can follow.

    Attributes:
        root: The class of the outermost module that owns it. With none, the place is the step itself.
        path: The way from there to the model.
        size: The number of the root's weights, which tells roots of one class apart.
        variable: What the user's code calls the model.
        parts: Paths in the model, to change in place of the whole. `layers.*` is every child of `layers`.
        returns_floats: Whether it returns one float32 tensor.
        caches: Paths in the model, itself being the empty one, that have Hugging Face's `use_cache` on.
    """

    root: str
    path: str = ""
    size: int | None = None
    variable: str = "model"
    parts: tuple[str, ...] = ()
    returns_floats: bool = False
    caches: tuple[str, ...] = ()


class _Change(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    pass


class OnModels(_Change, frozen=True, kw_only=True):
    """With no `places`, it changes every outermost module."""

    places: tuple[Place, ...] = ()


class Autocasting(OnModels, frozen=True):
    dtype: str = "bfloat16"
    scales_loss: bool = False


class ChannelsLast(OnModels, frozen=True):
    volumes: bool = False


class Compiling(OnModels, frozen=True):
    mode: str | None = None
    backend: str = "inductor"


class Checkpointing(OnModels, frozen=True):
    """Recomputes the forward pass in the backward pass."""


class InferenceMode(OnModels, frozen=True):
    pass


class OptimizerKernels(_Change, frozen=True):
    kind: Literal["fused", "foreach"]
    variables: tuple[str, ...] = ("optimizer",)


class Tf32(_Change, frozen=True):
    pass


class CudnnBenchmark(_Change, frozen=True):
    pass


class AttentionBackend(_Change, frozen=True):
    """Turns the other fused kernels off. The math kernel stays, for what this one cannot run."""

    name: Literal["cudnn", "flash", "mem_efficient", "math"]


class Threading(_Change, frozen=True):
    count: int


class LoaderWorkers(_Change, frozen=True):
    count: int


class PinnedMemory(_Change, frozen=True):
    pass


# In the order in which they are applied: each wraps what the earlier ones made.
Transform = (
    LoaderWorkers | PinnedMemory | Threading | Tf32 | CudnnBenchmark | AttentionBackend | OptimizerKernels
    | ChannelsLast | Compiling | Checkpointing | Autocasting | InferenceMode
)  # fmt: skip
