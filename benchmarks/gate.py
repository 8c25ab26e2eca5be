"""How often does `diff --fail-above 5` fail unchanged code, and how often does it catch 30% more work?

A run benches three steps, bound by compute, memory and Python, at the default budget. Runs are kept in
FOLDER and add up over calls, so they can be spread over time. Every run is compared with every other.
"""

import argparse
import itertools
import os
import time
from collections import Counter
from pathlib import Path

import torchgauge as tg

BOUNDS = ("compute", "memory", "python")


@tg.workload(sweep={"bound": BOUNDS})
def work(bound):
    import torch

    repeats = int(os.environ["REPEATS"])
    if bound == "compute":
        net, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()), torch.randn(128, 256)
    elif bound == "memory":
        net, x = (lambda x: x * 2 + x), torch.randn(2**20)
    else:
        net, x = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(30))), torch.randn(1, 8)

    def step():
        for _ in range(repeats):
            y = net(x)
        return y

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=10, help="new runs of each amount of work")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for _, repeats in itertools.product(range(options.runs), ("10", "13")):
        os.environ["REPEATS"] = repeats
        tg.bench(work, threads=options.threads).save(options.folder / f"{repeats}-{time.time_ns()}.json")

    plain, more = (sorted(options.folder.glob(f"{repeats}-*.json")) for repeats in (10, 13))
    unchanged = [*itertools.permutations(plain, 2), *itertools.permutations(more, 2)]
    for name, pairs in (("unchanged", unchanged), ("30% more work", list(itertools.product(plain, more)))):
        failed = Counter()
        for before, after in pairs:
            record = tg.diff(before, after, fail_above=5)
            failed["whole gate"] += not record.passed
            for case in record.results:
                failed[case.point["bound"]] += case.regressed
                failed["medians alone, per case"] += (case.after_s > 1.05 * case.before_s) / len(BOUNDS)
        rates = ", ".join(f"{key} {count / len(pairs):.1%}" for key, count in failed.items())
        print(f"{name}: {len(pairs)} pairs of {len(plain) + len(more)} runs; failed: {rates}")


if __name__ == "__main__":
    main()
