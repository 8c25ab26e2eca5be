"""What does it take to train this encoder on a GPU? The code is for CUDA, and `estimate` needs none."""

import torch
from torch import nn

import torchgauge as tg


@tg.workload(sweep={"batch": [64]})
def train(batch):
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    net = nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(net.parameters())
    x = torch.randn(batch, 1024, 1024, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
