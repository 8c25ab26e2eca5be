"""How long does a point of `bench` take, here and in another checkout?

The two take turns, each run in a new interpreter, after one run of each that fills Inductor's cache. A point
lasts from its first progress report to its result. The whole call adds importing torch and listing the cases.
A second table has the accuracy of both checkouts' verdicts on the eager variants.
Run it with nothing else running.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch
from bench_accuracy import report

import torchgauge as tg

HERE = Path(__file__).resolve()
TARGETS = {
    "Three eager variants of a 4 ms step": f"{HERE.with_name('bench_accuracy.py')}::layers",
    "Eager against compiled, with a warm cache": f"{HERE}::mlp",
}
RUN = """
import json, sys, time
began, reports = time.monotonic(), []
import torchgauge as tg
note = lambda *_: reports.append(time.monotonic())
record = tg.bench(sys.argv[1], threads=json.loads(sys.argv[2]), progress=note)
assert record.passed(strict=True)
cases = [(each.speedup.value, each.verdict) for each in record.results[1:]]
print(json.dumps([time.monotonic() - reports[0], time.monotonic() - began, cases]))
"""


@tg.workload(compare={"mode": [tg.eager, tg.compile]})
def mlp(mode):
    net = mode(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()))
    x = torch.randn(64, 512)
    return lambda: net(x)


def run(checkout, target, threads):
    variables = os.environ | {"PYTHONPATH": str(Path(checkout, "src").resolve())}
    command = [sys.executable, "-c", RUN, target, json.dumps(threads)]
    return json.loads(subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", metavar="CHECKOUT", help="the other checkout, such as a git worktree")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--eager-only", action="store_true")
    arguments = parser.parse_args()
    checkouts = [HERE.parents[1], arguments.other]
    print("| Point | Timed | Here | There | Share, median and range |\n|---|---|---|---|---|")
    trials = []
    for name, target in list(TARGETS.items())[: 1 if arguments.eager_only else None]:
        for checkout in checkouts * ("compiled" in name):
            run(checkout, target, arguments.threads)
        pairs = []
        for number in range(arguments.pairs):
            order = -1 if number % 2 else 1
            pairs.append([run(each, target, arguments.threads) for each in checkouts[::order]][::order])
        trials += [
            {"tool": tool, "threads": arguments.threads, "cases": cases}
            for pair in pairs
            for tool, (*_, cases) in zip(["here", "there"], pair, strict=True)
            if "compiled" not in name
        ]
        for at, what in enumerate(["The point", "The whole call"]):
            ours, theirs = ([pair[side][at] for pair in pairs] for side in (0, 1))
            shares = [a / b for a, b in zip(ours, theirs, strict=True)]
            spread = f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
            print(
                f"| {name} | {what} | {median(ours):.1f} s | {median(theirs):.1f} s | {spread} |", flush=True
            )
    print()
    report(trials)


if __name__ == "__main__":
    main()
