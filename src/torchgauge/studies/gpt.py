"""What does one training step of a small GPT cost, with and without activation checkpointing?

The step is forward, cross entropy, backward, Adam and `zero_grad`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import checkpoint as checkpointing

import torchgauge as tg


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.drop.p if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.drop(self.proj(mixed.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.down = nn.Linear(4 * width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.down(self.act(self.up(x))))


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads, dropout)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = FeedForward(width, dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(
        self, layers: int, width: int, heads: int, vocab: int, length: int, dropout: float, checkpoint: bool
    ) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(length, width)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(DecoderBlock(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        places = torch.arange(tokens.size(1), device=tokens.device)
        x = self.drop(self.tokens(tokens) + self.positions(places))
        for block in self.blocks:
            x = checkpointing.checkpoint(block, x, use_reentrant=False) if self.checkpoint else block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


SMALL = {"layers": 2, "width": 128, "heads": 4, "vocab": 1024, "batch": 8, "length": 64, "dropout": 0.01}
FULL = {"layers": 6, "width": 768, "heads": 12, "vocab": 8192, "batch": 64, "length": 512}


@tg.workload(
    compare={"checkpoint": [False, True]},
    sweep={axis: [value] for axis, value in SMALL.items()},
    presets={"full": {axis: [value] for axis, value in FULL.items()}},
)
def gpt(
    checkpoint: bool,
    layers: int,
    width: int,
    heads: int,
    vocab: int,
    batch: int,
    length: int,
    dropout: float,
    device: torch.device,
) -> tg.Step:
    model = GPT(layers, width, heads, vocab, length, dropout, checkpoint).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, foreach=True)
    tokens, targets = torch.randint(vocab, (2, batch, length), device=device)

    def step() -> Tensor:
        loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return tg.Step(step, items=batch * length)
