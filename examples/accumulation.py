"""Does a batch in two halves train as the whole batch does? One variant forgets to average its losses."""

import torch
import torch.nn.functional as F
from torch import nn

import torchgauge as tg


@tg.workload(compare={"batch": ["whole", "halves", "unaveraged"]})
def train(batch, device):
    net = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    x, y = torch.randn(128, 256, device=device), torch.randint(10, (128,), device=device)
    parts = 1 if batch == "whole" else 2

    def step():
        for inputs, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
            loss = F.cross_entropy(net(inputs), labels)
            (loss if batch == "unaveraged" else loss / parts).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
