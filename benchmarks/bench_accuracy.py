"""`bench` beside `torch.utils.benchmark`, given the same wall time, on a step of a few milliseconds.

Each trial is a point with three eager variants: a baseline, an identical one, and one with 5% more work.
The peer times them in order with `blocked_autorange`. It gives no verdict itself, so it gets the rule that
`bench` uses: a difference must be significant (here by a rank test on its samples) and beyond the margin.
Trials are appended to FILE, so they can be spread over time. Run it with nothing else running.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import torch

import torchgauge as tg

REPEATS = {"baseline": 20, "identical": 20, "more": 21}
MARGIN_PERCENT = 2.0


@tg.workload(compare={"repeats": REPEATS})
def layers(repeats):
    net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).requires_grad_(False)
    x = torch.randn(96, 256)

    def step():
        for _ in range(repeats):
            y = net(x)
        return y

    return step


def ours(threads):
    start = time.monotonic()
    _, *others = tg.bench(layers, threads=threads, margin=MARGIN_PERCENT).results
    return {
        "wall_s": time.monotonic() - start,
        "cases": [(each.speedup.value, each.verdict) for each in others],
    }


def peer(threads, wall_s):
    # Imported here, since our workers import this file and have no use for them.
    from scipy.stats import mannwhitneyu
    from torch.utils.benchmark import Timer

    baseline, *others = (
        Timer("step()", globals={"step": layers(repeats)}, num_threads=threads).blocked_autorange(
            min_run_time=wall_s / len(REPEATS)
        )
        for repeats in REPEATS.values()
    )
    cases = []
    for other in others:
        ratio = baseline.median / other.median
        beyond = max(ratio, 1 / ratio) > 1 + MARGIN_PERCENT / 100
        differs = beyond and mannwhitneyu(baseline.times, other.times).pvalue < 0.05
        cases.append((ratio, ("faster" if ratio > 1 else "slower") if differs else "same"))
    return {"wall_s": wall_s, "cases": cases}


def report(trials):
    print("| Tool | Threads | Identical code called different | Median error of that ratio ", end="")
    print("| 5% more work called slower |\n|---|---|---|---|---|")
    for threads, tool in dict.fromkeys((each["threads"], each["tool"]) for each in trials):
        chosen = [each["cases"] for each in trials if (each["threads"], each["tool"]) == (threads, tool)]
        same, more = zip(*chosen, strict=True)
        alarms = sum(word in ("faster", "slower") for _, word in same)
        error = median(abs(ratio - 1) for ratio, _ in same)
        caught = sum(word == "slower" for _, word in more)
        print(f"| `{tool}` | {threads} | {alarms} of {len(same)} | {error:.2%} | {caught} of {len(more)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    for _ in range(options.trials):
        first = ours(options.threads)
        both = {"bench": first, "torch.utils.benchmark": peer(options.threads, first["wall_s"])}
        with options.file.open("a") as file:
            for tool, trial in both.items():
                print(json.dumps({"tool": tool, "threads": options.threads, **trial}), file=file)
    report([json.loads(line) for line in options.file.read_text().splitlines()])


if __name__ == "__main__":
    main()
