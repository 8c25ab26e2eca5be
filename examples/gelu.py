"""Is a hand-written GELU worth compiling, and at what size?"""

import torch

import torchgauge as tg


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x * 0.7071067811865476))


@tg.workload(compare={"mode": [tg.eager, tg.compile]}, sweep={"size": [64, 1_000_000]})
def activation(mode, size, device):
    run = mode(gelu)
    x = torch.randn(size, device=device)
    return lambda: run(x)
