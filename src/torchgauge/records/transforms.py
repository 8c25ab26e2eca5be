"""Changes to how a step runs, as data. They travel with a case, and `workloads.transforming` applies them."""

import msgspec


class _OnModules(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Changes the forward pass of every module whose class is named `of`, or else of each outermost one."""

    of: str | None = None


class Autocasting(_OnModules, frozen=True):
    dtype: str = "bfloat16"


class Compiling(_OnModules, frozen=True):
    mode: str | None = None
    backend: str = "inductor"


class Checkpointing(_OnModules, frozen=True):
    """Recomputes the forward pass in the backward pass."""


Transform = Autocasting | Compiling | Checkpointing
