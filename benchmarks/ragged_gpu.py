"""What `Ragged` asks of a GPU. Prints Markdown tables.

`estimate` and `shapes` need no GPU, and measure no time. `measured` needs one, and draws new sizes each call.
"""

import argparse
import collections
import random
import statistics
import time
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchgauge as tg
from torchgauge.ragged import Ragged, varlen

WIDTH = 768
BATCHES = {"large": (256, 110), "small": (32, 38)}  # Items, and their median length.
IMAGES = [(64, 128, 320), (8, 480, 800)]  # Items, and their least and greatest side.


def lengths_of(batch, draw):
    items, median = BATCHES[batch]
    return [min(max(round(median * draw.lognormvariate(0, 0.85)), 1), 1024) for _ in range(items)]


def encoder(device, dropout=0.1):
    layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).bfloat16()


def sequences(lengths, device):
    rows = torch.randn(sum(lengths), WIDTH, dtype=torch.bfloat16, device=device)
    return Ragged.from_packed(rows, [0, *torch.tensor(lengths).cumsum(0).tolist()])


def images(count, least, most, draw, device):
    sides = [(draw.randint(least, most), draw.randint(least, most)) for _ in range(count)]
    return [torch.empty(3, *side, dtype=torch.bfloat16, device=device).fill_(0.5) for side in sides]


def resnet50(device):
    import torchvision

    with torch.device(device):
        return torchvision.models.resnet50().bfloat16().eval()


@tg.workload(compare={"way": ["dense", "ragged"]}, sweep={"batch": list(BATCHES), "dropout": [0.0, 0.1]})
def six_layers(way, batch, dropout, device):
    """With backward. The dense batch has as many items, each of the mean length."""
    model, lengths = encoder(device, dropout), lengths_of(batch, random.Random(0))
    lengths[0] += -sum(lengths) % len(lengths)
    x = sequences(lengths, device)
    if way == "dense":
        x = x.to_packed()[0].view(len(lengths), -1, WIDTH)

    def run():
        model.zero_grad()
        model(x).float().square().mean().backward()

    return tg.Step(run, items=sum(lengths))


def estimate():
    print("\n| Batch | Dropout | Launches, dense and `Ragged` | Time, dense and `Ragged` | Ratios |")
    print("|---|---|---|---|---|")
    results = tg.estimate(f"{__file__}::six_layers", device="h100-sxm").results
    for dense, ragged in zip(results[::2], results[1::2], strict=True):
        if dense.status != "ok" or ragged.status != "ok":
            raise SystemExit(f"the estimate failed: {dense.error or ragged.error}")
        times = f"{dense.step_s * 1e3:.1f} and {ragged.step_s * 1e3:.1f} ms"
        ratios = f"{ragged.launches / dense.launches:.2f}, {ragged.step_s / dense.step_s:.2f}"
        point = f"{dense.point['batch']} | {dense.point['dropout']}"
        print(f"| {point} | {dense.launches} and {ragged.launches} | {times} | {ratios} |")


class Shapes(TorchDispatchMode):
    """Notes the shapes of attention and convolution. Meta kernels are slow, so it spares what it can."""

    convolved = {}

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("relu_", "add_", "masked_fill_"):
            return args[0]
        if name in ("native_batch_norm", "native_layer_norm"):
            return args[0], args[3], args[3]
        if name in ("mm", "addmm"):
            return args[-1].new_empty(len(args[-2]), args[-1].shape[1])
        if name == "index_select" and args[1] == 0:
            return args[0].new_empty(len(args[2]), *args[0].shape[1:])
        if name == "convolution":
            self.calls.append((name, args[0].shape, args[1].shape, *map(tuple, args[3:6])))
            if self.calls[-1] not in self.convolved:
                self.convolved[self.calls[-1]] = func(*args)
            return self.convolved[self.calls[-1]]
        if "attention" in name:  # All but the count of packed rows.
            self.calls.append((name, args[0].shape[1:], args[3].shape, *args[5:7]))
        return func(*args, **(kwargs or {}))


def shapes(batches=200, first=20):
    """On meta tensors, which are planned for as a GPU's are."""
    print(f"\n| Case | Calls a batch | Shapes in the first {first} | New in the next {batches - first} |")
    print("|---|---|---|---|")
    draw, layers, backbone = random.Random(0), encoder("meta").eval(), resnet50("meta")
    cases = {
        f"Encoder, {name}": lambda n=name: layers(sequences(lengths_of(n, draw), "meta")) for name in BATCHES
    }
    for sizes in IMAGES:
        name = "ResNet-50, {} images with sides of {} to {}".format(*sizes)
        cases[name] = lambda sizes=sizes: backbone(Ragged(images(*sizes, draw, "meta")))
    for name, run in cases.items():
        seen, counts = collections.defaultdict(set), []
        for batch in range(batches):
            with (
                torch.no_grad(),
                mock.patch.object(varlen, "capability", lambda _: (9, 0)),
                Shapes() as noted,
            ):
                run()
            seen[batch < first].update(noted.calls)
            counts.append(len(noted.calls))
        early, late = len(seen[True]), len(seen[False] - seen[True])
        print(f"| {name} | {statistics.median(counts):g} | {early} | {late} |", flush=True)


def median_ms(make, run, device, calls):
    """Each call gets a batch of its own. As many again come first, untimed."""
    times = []
    for _ in range(2 * calls):
        batch = make()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        run(batch)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times[calls:]) * 1e3:.1f}"


def padded(x):
    """To a multiple of 256, so that padding too sees few shapes. The mask is true where padded."""
    rows, real = x.to_padded()
    spare = -rows.shape[1] % 256
    return nn.functional.pad(rows, (0, 0, 0, spare)), nn.functional.pad(~real[..., 0], (0, spare), value=True)


def measured(device="cuda", calls=5):
    print("\n| Milliseconds, new sizes on each call | Padded | `Ragged` |\n|---|---|---|")
    draw, layers, backbone = random.Random(0), encoder(device), resnet50(device)
    for name in BATCHES:

        def make(name=name):
            return sequences(lengths_of(name, draw), device)

        cells = [
            median_ms(
                lambda: padded(make()), lambda x: layers(x[0], None, x[1]).sum().backward(), device, calls
            ),
            median_ms(make, lambda x: layers(x).sum().backward(), device, calls),
        ]
        print(f"| Encoder with backward, {name} | {' | '.join(cells)} |", flush=True)
    for count, least, most in IMAGES:
        whole = torch.ones(count, 3, most, most, dtype=torch.bfloat16, device=device)
        with torch.no_grad():
            cells = [
                median_ms(whole.clone, backbone, device, calls),
                median_ms(
                    lambda s=(count, least, most): Ragged(images(*s, draw, device)), backbone, device, calls
                ),
            ]
        print(
            f"| ResNet-50, {count} images with sides of {least} to {most} | {' | '.join(cells)} |", flush=True
        )


def main():
    tables = {"estimate": estimate, "shapes": shapes, "measured": measured}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()


if __name__ == "__main__":
    main()
