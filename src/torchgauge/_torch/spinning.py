"""Keeping a CUDA device busy without touching its memory."""

import torch

_CYCLES_PER_S = 2e9


def spin(seconds: float) -> None:
    """Queue a kernel that only waits, for about this long."""
    torch.cuda._sleep(round(seconds * _CYCLES_PER_S))
