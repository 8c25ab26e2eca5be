"""Is attention slower when it is written out, and why?"""

import torch
import torch.nn.functional as F

import torchgauge as tg


def written_out(q, k, v):
    return torch.softmax(q @ k.mT / q.size(-1) ** 0.5, -1) @ v


@tg.workload(
    compare={"attend": {"fused": F.scaled_dot_product_attention, "written_out": written_out}},
    sweep={"length": [1024]},
)
def attention(attend, length, device):
    q, k, v = torch.randn(3, 1, 4, length, 16, device=device)
    return lambda: attend(q, k, v)
