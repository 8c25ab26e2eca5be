"""Hold `profile`'s tables against `key_averages()`, and measure how much time modules account for.

    python benchmarks/profile_tables.py

Both readers start from one stopped profiler. Ours pays for exporting the trace as well as for reading it.
"""

import tempfile
import time
from pathlib import Path

import torch
import torchvision
from torch import nn

import torchgauge as tg
from torchgauge.explain.recording.capture import Capture
from torchgauge.records.profile import Detail
from torchgauge.studies import gpt
from torchgauge.traces.model import load
from torchgauge.traces.tables import operator_rows

EVENTS = 100_000


def training(model, *inputs, loss=lambda output: output.square().mean()):
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def step():
        loss(model(*inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def against_key_averages(name, step, steps, detail):
    step()
    capture = Capture([], detail, None)
    for _ in range(steps):
        capture.begin_step()
        step()
        capture.end_step()
    capture.stop()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        capture.export(path := Path(folder, "trace.json"))
        exported = time.perf_counter()
        trace = load(path)
        ours = {row.name: row.self_us for row in operator_rows(trace)}
        read = time.perf_counter()
    theirs = {row.key: row.self_cpu_time_total for row in capture.profiler.key_averages()}
    their_s = time.perf_counter() - read
    worst = max(abs(ours[key] - theirs[key]) / max(theirs[key], 1.0) for key in ours)
    print(
        f"{name}: {len(trace.events):,} events, {len(ours)} operators, largest difference {worst:.1e}; "
        f"key_averages {their_s:.2f} s, export {exported - began:.2f} s, "
        f"read and tabulate {read - exported:.3f} s: "
        f"{their_s / (read - began):.1f} times as fast, {their_s / (read - exported):.0f} from the file"
    )


def coverage(name, step):
    with tg.profiling(warmup=2, steps=3) as profiling:
        for _ in range(5):
            step()
            profiling.step()
    share = profiling.record.results[0].coverage
    print(f"{name}: modules and the optimizer account for {share:.2%} of operator time")


def main():
    torch.set_num_threads(1)
    resnet, images, labels = torchvision.models.resnet18(), torch.randn(4, 3, 96, 96), torch.arange(4)
    step = training(resnet, images, loss=lambda scores: nn.functional.cross_entropy(scores, labels))
    coverage("ResNet-18, training", step)
    with torch.inference_mode():
        coverage("ResNet-18, inference", lambda: resnet.eval()(images))
    for checkpoint in (False, True):
        study = gpt.gpt(checkpoint, **gpt.SMALL, device=torch.device("cpu"))
        coverage(f"gpt, checkpoint={checkpoint}", study.run)

    tokens = torch.randint(64, (2, 16))
    step = training(gpt.GPT(2, 32, 4, 64, 16, 0.1, False), tokens, tokens)
    with tg.profiling() as one:
        step()
        step()
    steps = round(2 * EVENTS / one.record.results[0].events) + 4
    against_key_averages("plain", step, steps, Detail())
    against_key_averages("with shapes", step, steps, Detail(shapes=True))


if __name__ == "__main__":
    main()
