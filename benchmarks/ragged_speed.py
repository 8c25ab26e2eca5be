"""`Ragged` against the loop and against padding, packing included, on one thread.

Prints a row for each point. The file is also a target for `torchgauge bench`.
"""

import argparse
import itertools
import random

import torch
from torch import nn

import torchgauge as tg
from torchgauge.ragged import Ragged, layouts
from torchgauge.units import seconds, size


def sentences(width):
    lengths = (20 * torch.randn(64).exp()).round().clamp(1, 256).int().tolist()
    return [torch.randn(length, width) for length in lengths]


def encoder_layer(width):
    return nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)


@tg.workload(
    compare={"layout": [layouts.loop, layouts.padded, layouts.ragged]},
    sweep={"width": [256, 64], "training": [False, True]},
)
def encoder(layout, width, training):
    items = sentences(width)
    seeds = layout.pack([torch.randn_like(item) for item in items])
    layer = encoder_layer(width).train(training)

    def run():
        mask = layouts.padding_mask(items) if layout is layouts.padded else None
        out = layout.apply(lambda x: layer(x, src_key_padding_mask=mask), layout.pack(items))
        grads = torch.autograd.grad(out, list(layer.parameters()), seeds) if training else ()
        return layout.unpack(out, items), grads

    with torch.set_grad_enabled(training):
        yield tg.Step(run, notes={"padding": round(layouts.padding_share(items), 2)})


@tg.workload(compare={"layout": [layouts.loop, layouts.ragged]}, sweep={"width": [256, 64]})
def replanned(layout, width):
    """Inference with the items in a new order on every call, so that no plan of buckets is used twice."""
    items, layer = sentences(width), encoder_layer(width).eval()
    with torch.no_grad():
        yield tg.Step(
            lambda: layout.unpack(layout.apply(layer, layout.pack(items)), items),
            reset=lambda: random.shuffle(items),
        )


@tg.workload(compare={"way": ["loop", "ragged"]}, sweep={"loop": ["plain", "channels-last"]})
def resnet18(way, loop):
    """`Ragged` stores images channels last, so part of its gain is open to a loop that does the same."""
    import torchvision

    model = torchvision.models.resnet18().eval()
    items = [torch.randn(3, *size) for size in torch.randint(32, 97, (32, 2)).tolist()]
    form = torch.channels_last if (way, loop) == ("loop", "channels-last") else torch.contiguous_format
    model.to(memory_format=form)

    def one_by_one():
        return [model(item[None].contiguous(memory_format=form))[0] for item in items]

    with torch.no_grad():
        yield tg.Step(
            (lambda: list(model(Ragged(items)))) if way == "ragged" else one_by_one, items=len(items)
        )


@tg.workload(compare={"layout": [layouts.loop, layouts.ragged]})
def one_long_item(layout):
    """For the peak memory: one item is 100 times as long as the other 63."""
    items = [torch.randn(length, 64) for length in [20] * 63 + [2000]]
    layer = encoder_layer(64).eval()
    with torch.no_grad():
        yield lambda: layout.unpack(layout.apply(layer, layout.pack(items)), items)


@tg.workload(compare={"layout": [layouts.packed, layouts.ragged]}, sweep={"op": ["sin", "product", "matmul"]})
def rows(layout, op):
    """Already packed, against plain dense rows."""
    items = [torch.randn(length, 256) for length in torch.randint(10, 31, (2000,)).tolist()]
    x, y = layout.pack(items), layout.pack([item.cos() for item in items])
    matrix = torch.randn(256, 256)
    steps = {"sin": x.sin, "product": lambda: x * y, "matmul": lambda: x @ matrix}
    return tg.Step(steps[op], result=lambda out: layout.unpack(out, items))


def ratio(result):
    if result.speedup is None:
        return result.status
    return f"{result.speedup.value:.2f} ({result.speedup.low:.2f}–{result.speedup.high:.2f})"


def row(baseline, *others):
    *padded, ragged = others
    point = ", ".join([baseline.workload, *(f"{axis}={label}" for axis, label in baseline.point.items())])
    if baseline.status != "ok" or ragged.status != "ok":
        return f"| {point} | {baseline.status} | {ragged.status} | | | |"
    times = f"{seconds(baseline.median_s)} | {seconds(ragged.median_s)}"
    peaks = f"{size(baseline.peak_bytes)}, {size(ragged.peak_bytes)}"
    return f"| {point} | {times} | {ratio(ragged)} | {peaks} | {''.join(map(ratio, padded))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="only these workloads")
    parser.add_argument("--rounds", type=int, default=6, help="processes per case")
    options = parser.parse_args()
    print("| Case | Baseline | `Ragged` | Speed-up | Peak memory of each | Speed-up of padding |")
    print("|---|---|---|---|---|---|")
    for target in [f"{__file__}::{name}" for name in options.names] or [__file__]:
        results = tg.bench(target, threads=1, rounds=options.rounds, budget=1).results
        for _, point in itertools.groupby(results, lambda each: (each.workload, each.point)):
            print(row(*point), flush=True)


if __name__ == "__main__":
    main()
