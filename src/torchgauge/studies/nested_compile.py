"""Does compiling make up for the overhead of nested tensors, and how do they compare with packed rows?

Two batches of three sequences are added and go through `units` rounds of sin, cos, linear, sin, cos, linear,
all with the same two matrices. The step takes the gradients of both inputs. In `new_lengths` every call
gets other lengths, as in a real loop.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import torchgauge as tg
from torchgauge.ragged import layouts
from torchgauge.ragged.layouts import Layout
from torchgauge.studies import _ragged

LENGTHS = (20, 30, 40)
HIDDEN = 256


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return tg.compile(function, fullgraph=True, dynamic=True)


def stack(units: int, width: int, device: torch.device) -> Callable[[Any, Any], Any]:
    # Unscaled, the network is chaotic, and correct variants disagree.
    down = torch.randn(HIDDEN, width, device=device) / width**0.5
    up = torch.randn(width, HIDDEN, device=device) / HIDDEN**0.5

    def network(a: Any, b: Any) -> Any:
        x = a + b
        for _ in range(units):
            x = F.linear(F.linear(x.sin().cos(), down).sin().cos(), up)
        return x

    return network


@tg.workload(
    compare=[
        {"layout": layouts.packed, "mode": tg.eager},
        {"layout": layouts.jagged, "mode": tg.eager},
        {"layout": layouts.jagged, "mode": compiled},
        {"layout": layouts.strided, "mode": tg.eager},
        {"layout": layouts.ragged, "mode": tg.eager},
        {"layout": layouts.ragged, "mode": compiled},
    ],
    sweep={"units": [1, 5], "width": [2**10]},
    presets={"full": {"units": [1, 2, 5, 10, 20], "width": [2**power for power in range(10, 21, 2)]}},
)
def nested_compile(
    layout: Layout, mode: Callable[..., Any], units: int, width: int, device: torch.device
) -> tg.Step:
    first, second, seeds = ([torch.randn(rows, width, device=device) for rows in LENGTHS] for _ in range(3))
    network = mode(stack(units, width, device))
    a, b, seed = _ragged.pack(layout, first, second, seeds)
    inputs = (a.requires_grad_(), b.requires_grad_())

    def run() -> Any:
        return torch.autograd.grad(network(*inputs), inputs, seed)

    # Trying the compiled variant in advance would hide its first call, so its errors make a failed row.
    checked = layout if mode is tg.eager else layouts.packed
    return _ragged.step(checked, first, run, lambda grads: [layout.unpack(grad, first) for grad in grads])


@tg.workload(
    compare=[
        {"layout": layouts.ragged, "mode": tg.eager},
        {"layout": layouts.jagged, "mode": compiled},
        {"layout": layouts.ragged, "mode": compiled},
    ],
    sweep={"units": [5], "width": [2**10]},
    presets={"full": {"units": [1, 5, 20], "width": [2**10, 2**14]}},
)
def new_lengths(
    layout: Layout, mode: Callable[..., Any], units: int, width: int, device: torch.device
) -> tg.Step:
    rows = torch.randn(3, len(LENGTHS), max(LENGTHS), width, device=device)
    network, draw = mode(stack(units, width, device)), random.Random(0)
    batches: list[Any] = []

    def next_batch() -> None:
        lengths = draw.sample(range(min(LENGTHS), max(LENGTHS) + 1), len(LENGTHS))
        items = [[item[:length] for item, length in zip(own, lengths, strict=True)] for own in rows]
        a, b, seed = _ragged.pack(layout, *items)
        batches[:] = a.requires_grad_(), b.requires_grad_(), seed

    def run() -> Any:
        return torch.autograd.grad(network(*batches[:2]), batches[:2], batches[2])

    next_batch()
    return tg.Step(run, lambda grads: [list(grad.unbind()) for grad in grads], next_batch)
