"""`Ragged` against the loop and against padding, packing included, on one thread.

Prints Markdown tables: `loop`, `language`, `compiled`, `stems` and `operations`, or those that are named.
The file is also a target for `torchgauge bench`.
"""

import argparse
import itertools
import random

import torch
from torch import nn

import torchgauge as tg
from torchgauge.ragged import Ragged, layouts
from torchgauge.units import seconds, size

STUDIES = "torchgauge.studies"
SHOWN_AXES = ("width", "training", "loop", "op", "model", "units", "layer", "channels", "side")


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


STEMS = {"3x3 to 32": (32, 3, 1, 1), "7x7 to 64, stride 2": (64, 7, 2, 3), "4x4 patches to 96": (96, 4, 4, 0)}


@tg.workload(
    compare={"layout": [layouts.loop, layouts.ragged]}, sweep={"layer": list(STEMS), "side": [64, 160]}
)
def stem(layout, layer, side):
    """A network's first convolution, on 8 images of three channels that are packed already."""
    model = nn.Conv2d(3, *STEMS[layer]).requires_grad_(False)
    items = [torch.randn(3, *sides) for sides in torch.randint(side * 3 // 4, side * 5 // 4, (8, 2)).tolist()]
    batch, like = layout.pack(items), [model(item) for item in items]
    return tg.Step(lambda: layout.apply(model, batch), result=lambda out: layout.unpack(out, like))


@tg.workload(compare={"layout": [layouts.loop, layouts.ragged]}, sweep={"side": [64, 160]})
def first_stage(layout, side):
    """A ResNet as far as its second convolution, with packing, on 8 images of new sizes on each call."""
    layers = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*layers, nn.Conv2d(64, 64, 3, 1, 1)).eval()
    picture, draw, items = torch.randn(3, 2 * side, 2 * side), random.Random(0), []

    def crop():
        sides = [[draw.randrange(side * 3 // 4, side * 5 // 4) for _ in "hw"] for _ in range(8)]
        items[:] = [picture[:, :height, :width].clone() for height, width in sides]

    crop()
    with torch.no_grad():
        yield tg.Step(lambda: layout.unpack(layout.apply(model, layout.pack(items)), items), reset=crop)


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


LANGUAGE_MODELS = {
    # The shape of all-MiniLM-L6-v2. The weights do not matter to the time, so nothing is downloaded.
    "MiniLM": ("bert", 384, 6, 12, 1536, {}),
    "Llama": ("llama", 256, 4, 8, 688, {"num_key_value_heads": 4, "use_cache": False}),
}


@tg.workload(compare={"way": ["padded", "sorted", "ragged"]}, sweep={"model": list(LANGUAGE_MODELS)})
def language(way, model):
    """From token ids to each text's hidden states. `sorted` pads batches of 8 texts of like length."""
    import transformers

    kind, width, depth, heads, inner, options = LANGUAGE_MODELS[model]
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
    config = transformers.AutoConfig.for_model(
        kind, intermediate_size=inner, vocab_size=1000, **sizes, **options
    )
    network = transformers.AutoModel.from_config(config).eval()
    # 32 evenly spaced quantiles of a log-normal distribution, the longest 128: 75% padding.
    lengths = (0.95 * torch.special.ndtri((torch.arange(32) + 0.5) / 32)).exp()
    lengths = (22.5 * lengths).round().clamp(max=128).int()[torch.randperm(32)].tolist()
    texts = [torch.randint(1, 1000, (length,)).tolist() for length in lengths]

    def padded(chosen):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(texts[at]) for at in chosen], batch_first=True)
        states = network(input_ids=ids, attention_mask=ids != 0).last_hidden_state
        return {at: state[: lengths[at]] for at, state in zip(chosen, states, strict=True)}

    def run():
        if way == "ragged":
            return list(network(input_ids=Ragged(texts)).last_hidden_state)
        order, size = sorted(range(32), key=lengths.__getitem__), 8 if way == "sorted" else 32
        states = {
            at: out for start in range(0, 32, size) for at, out in padded(order[start : start + size]).items()
        }
        return [states[at] for at in range(32)]

    with torch.no_grad():
        yield tg.Step(run, notes={"padding": round(1 - sum(lengths) / 32 / max(lengths), 2)})


def ratio(result):
    if result.speedup is None:
        return result.status
    return f"{result.speedup.value:.2f} ({result.speedup.low:.2f}–{result.speedup.high:.2f})"


def points(target, rounds, budget, **chosen):
    """The name and the results of each point, the baseline first and `Ragged` last."""
    results = tg.bench(target, set=chosen, threads=1, rounds=rounds, budget=budget, max_warmup=0.3).results
    for (workload, point), group in itertools.groupby(results, lambda each: (each.workload, each.point)):
        shown = [f"{axis}={label}" for axis, label in point.items() if axis in SHOWN_AXES]
        yield ", ".join([workload, *shown]), list(group)


def show(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    print()
    show(*cells)
    print("|---" * len(cells) + "|")


def time_of(result):
    return seconds(result.median_s) if result.status == "ok" else result.status


def over(result, other):
    """How many times as fast one variant is as another. Only a ratio to the baseline has an interval."""
    if result.status != "ok" or other.status != "ok":
        return "failed"
    if other.verdict == "baseline" and result.speedup:
        return ratio(result)
    if result.speedup and other.speedup:
        return f"{result.speedup.value / other.speedup.value:.2f}"
    return f"{other.median_s / result.median_s:.2f} (of the medians)"


def loop_table(rounds):
    header("Case", "Baseline", "`Ragged`", "Speed-up", "Peak memory of each", "Speed-up of padding")
    for workload in ("encoder", "replanned", "one_long_item", "resnet18", "rows"):
        for name, (baseline, *padded, ragged) in points(f"{__file__}::{workload}", rounds, 0.5):
            peaks = " and ".join(size(each.peak_bytes or 0) for each in (baseline, ragged))
            show(name, time_of(baseline), time_of(ragged), ratio(ragged), peaks, "".join(map(ratio, padded)))


def language_table(rounds):
    header("Case", "Padded", "Sorted by length", "`Ragged`", "Over padded", "Over sorted")
    for name, results in points(f"{__file__}::language", rounds, 0.5):
        show(name, *map(time_of, results), *(over(results[-1], other) for other in results[:2]))


def compiled_table(rounds):
    """The gains are small, so each pair gets three times the rounds."""
    header("Baseline", "Its time", "`Ragged`, compiled", "Speed-up")
    for name, chosen in (
        ("`Ragged`, eager", {"layout": "ragged"}),
        ("Jagged, compiled", {"mode": "compiled"}),
    ):
        for _, results in points(f"{STUDIES}.nested_compile::new_lengths", 3 * rounds, 6, **chosen):
            show(name, *map(time_of, results), ratio(results[-1]))


def stems_table(rounds):
    header("Case", "Loop", "`Ragged`", "Speed-up")
    for workload, budget in ("stem", 0.15), ("first_stage", 1):
        for name, results in points(f"{__file__}::{workload}", rounds, budget):
            show(name, *map(time_of, results), ratio(results[-1]))


def operations_table(rounds):
    header("Case", "Fastest alternative", "Speed of `Ragged` over it", "Over the loop")
    layers = [
        "relu",
        "relu_",
        "conv1",
        "conv3",
        "conv7",
        "conv3_dilated",
        "batch_norm",
        "max_pool",
        "interpolate",
        "cross_entropy",
    ]
    others = {"layout": ["loop", "packed", "ragged"]}
    for target, chosen in [
        ("ragged_ops::compute", {"op": "product", **others}),
        ("ragged_ops::scripted", {"layout": ["loop", "ragged"]}),
        ("ragged_layers::layers", {"layer": layers, "channels": [32, 3], **others}),
        ("nested_compile::nested_compile", {"layout": ["packed", "strided", "ragged"], "mode": "eager"}),
    ]:
        for name, (*rest, ragged) in points(f"{STUDIES}.{target}", 2 * rounds, 1.5, **chosen):
            best = min((each for each in rest if each.status == "ok"), key=lambda each: each.median_s)
            loop = next((over(ragged, each) for each in rest if each.variant["layout"] == "loop"), "")
            show(name, best.variant["layout"], over(ragged, best), loop)


TABLES = {
    "loop": loop_table,
    "language": language_table,
    "compiled": compiled_table,
    "stems": stems_table,
    "operations": operations_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"some of {', '.join(TABLES)}")
    parser.add_argument("--rounds", type=int, default=4, help="processes per case")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()!r}")
    for name in options.tables or TABLES:
        TABLES[name](options.rounds)


if __name__ == "__main__":
    main()
