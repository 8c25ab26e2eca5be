"""`Ragged` against the loop and against padding, packing included.

torchgauge bench benchmarks/ragged_speed.py --threads 1
"""

import random

import torch
from torch import nn

import torchgauge as tg
from torchgauge.ragged import Ragged, layouts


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


@tg.workload(compare={"way": ["loop", "channels-last loop", "ragged"]}, sweep={"sides": [(32, 96)]})
def resnet18(way, sides):
    import torchvision

    model = torchvision.models.resnet18().eval()
    items = [torch.randn(3, *size) for size in torch.randint(sides[0], sides[1] + 1, (32, 2)).tolist()]
    form = torch.channels_last if way == "channels-last loop" else torch.contiguous_format
    model.to(memory_format=form)

    def loop():
        return [model(item[None].contiguous(memory_format=form))[0] for item in items]

    with torch.no_grad():
        yield tg.Step((lambda: list(model(Ragged(items)))) if way == "ragged" else loop, items=len(items))


@tg.workload(compare={"layout": [layouts.packed, layouts.ragged]}, sweep={"op": ["sin", "product", "matmul"]})
def rows(layout, op):
    """Already packed, against plain dense rows."""
    items = [torch.randn(length, 256) for length in torch.randint(10, 31, (2000,)).tolist()]
    x, y = layout.pack(items), layout.pack([item.cos() for item in items])
    matrix = torch.randn(256, 256)
    steps = {"sin": x.sin, "product": lambda: x * y, "matmul": lambda: x @ matrix}
    return tg.Step(steps[op], result=lambda out: layout.unpack(out, items))


@tg.workload(compare={"layout": [layouts.loop, layouts.ragged]})
def one_long_item(layout):
    """For the peak memory: one item is 100 times as long as the other 63."""
    items = [torch.randn(length, 64) for length in [20] * 63 + [2000]]
    layer = encoder_layer(64).eval()
    with torch.no_grad():
        yield lambda: layout.unpack(layout.apply(layer, layout.pack(items)), items)
