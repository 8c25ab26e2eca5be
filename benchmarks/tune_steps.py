"""The steps of `tune_grid.py`, each with its switches written by hand, and a place for pasted lines.

As a script, it trains the step named `script` in a loop of its own.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import torchgauge as tg
from torchgauge._torch.settings import half_dtypes


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=width), nn.BatchNorm2d(width), nn.SiLU(),
            nn.Conv2d(width, width, 1),
        )  # fmt: skip

    def forward(self, x):
        return functional.relu(x + self.body(x))


class Stack(nn.Module):
    def __init__(self, first, blocks, width, axes):
        super().__init__()
        self.first, self.blocks, self.head, self.axes = (
            first,
            nn.ModuleList(blocks),
            nn.Linear(width, 10),
            axes,
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(self.axes))


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(4000, width), nn.Linear(width, 10)
        self.cell = kind(width, width, 2, batch_first=True)

    def forward(self, ids):
        return self.head(self.cell(self.tokens(ids))[0][:, -1])


def convolutional():
    net = Stack(nn.Conv2d(3, 32, 3), [Residual(32) for _ in range(3)], 32, (2, 3))
    return net, torch.randn(8, 3, 40, 40)


def transformer(layers=3, batch=4):
    blocks = [
        nn.TransformerEncoderLayer(96, 3, 384, batch_first=True, activation="gelu") for _ in range(layers)
    ]
    return Stack(nn.Embedding(4000, 96), blocks, 96, 1), torch.randint(4000, (batch, 48))


def recurrent(kind):
    return Recurrent(kind, 96), torch.randint(4000, (8, 24))


# How to make each, and whether it trains.
STEPS = {
    "convolutional_inference": (convolutional, False),
    "convolutional_training": (convolutional, True),
    "transformer_inference": (transformer, False),
    "transformer_training": (transformer, True),
    "lstm_inference": (lambda: recurrent(nn.LSTM), False),
    "lstm_training": (lambda: recurrent(nn.LSTM), True),
    "gru_training": (lambda: recurrent(nn.GRU), True),
    "script": (
        lambda: (nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 10)), torch.randn(32, 256)),
        True,
    ),
    "deep_transformer": (lambda: transformer(12, 16), True),
}


def grid(name):
    """Every combination of the switches that apply on this CPU."""
    axes = [
        ["", *["bfloat16"] * ("bfloat16" in half_dtypes("cpu"))],
        ["", "model", *["blocks"] * name.startswith(("conv", "trans"))],
        ["", *["channels_last"] * name.startswith("conv"), *["math"] * name.startswith("trans")],
        ["", "foreach", "fused"] if STEPS[name][1] else ["", "inference_mode"],
    ]
    return ["+".join(filter(None, each)) or "plain" for each in itertools.product(*axes)]


def in_bfloat16(model):
    return torch.autocast("cpu", torch.bfloat16)(lambda x: model(x).float())


def build(name, switches):
    make, trains = STEPS[name]
    model, x = make()
    model.train(trains)
    labels = torch.randint(10, (len(x),))
    kinds = {kind: True for kind in ("foreach", "fused") if kind in switches}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, **kinds) if trains else None
    if "channels_last" in switches:
        model.to(memory_format=torch.channels_last)
    torch.backends.cuda.enable_flash_sdp("math" not in switches)
    for block in model.blocks if "blocks" in switches else ():
        block.forward = torch.compile(block.forward)
    for block in model.blocks if "checkpoints" in switches else ():
        block.forward = lambda x, f=block.forward: torch.utils.checkpoint.checkpoint(
            f, x, use_reentrant=False
        )
    if "pasted" in switches:
        exec(Path(os.environ["PASTED"]).read_text(), {"model": model, "optimizer": optimizer})
    model = torch.compile(model) if "model" in switches else model
    model = in_bfloat16(model) if "bfloat16" in switches else model

    def train():
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def infer():
        with torch.inference_mode() if "inference_mode" in switches else torch.no_grad():
            return model(x)

    return train if trains else infer


@tg.workload(sweep={"name": list(STEPS)}, compare={"switches": ["plain"]})
def steps(name, switches):
    return build(name, switches.split("+"))


@tg.workload(sweep={"size": [384]})
def product(size):
    """Nothing helps one matrix product."""
    model, x = nn.Linear(size, size, bias=False).requires_grad_(False), torch.randn(size, size)
    return lambda: model(x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", default="plain")
    step = build("script", parser.parse_args().switches.split("+"))
    for _ in range(10**6):
        step()
