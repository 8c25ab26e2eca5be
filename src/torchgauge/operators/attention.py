"""Which kernel `scaled_dot_product_attention` runs on a GPU."""

from collections.abc import Sequence

from torchgauge.operators.work import AttentionShape, Work

PREFERRED_CUDNN = "preferred cudnn"
"""Heads a list of kernels whose order the user has not set. Some GPUs then try cuDNN first."""

_BEFORE_AMPERE = ("pascal", "volta", "turing")
_PREFER_CUDNN = ("hopper", "blackwell")


def first_that_runs(backends: Sequence[str], architecture: str, dtype: str, width: int) -> str:
    """The first of the allowed kernels that the GPU has for this dtype and width of a head."""
    old, amd = architecture in (*_BEFORE_AMPERE, "cdna1"), architecture.startswith("cdna")
    cudnn = not old and not amd and width <= (256 if architecture == "hopper" else 128)
    runs = {
        PREFERRED_CUDNN: cudnn and architecture in _PREFER_CUDNN,
        "cudnn": cudnn,
        "flash": not old,
        "efficient": not (old and dtype == "bfloat16"),
    }
    return next((name.split()[-1] for name in backends if runs.get(name, True)), "math")


def kernel_on(work: Work, architecture: str) -> str:
    """`flash`, `cudnn`, `efficient`, `math` or `flex`."""
    shape = work.geometry
    assert isinstance(shape, AttentionShape)
    return first_that_runs(shape.backends, architecture, work.dtype, max(shape.width, shape.value_width))
