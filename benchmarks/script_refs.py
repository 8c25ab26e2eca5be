"""How often does `bench --refs` call 5% more work slower, and unchanged code different?

    python benchmarks/script_refs.py [--slower N] [--unchanged N] [--seconds S] [--script] [--threads N]

A repository gets three commits: a package, the same with a new comment, and the same with 21 passes for 20.
Each trial is one point of `bench --refs` with the default options, and the trials go round steps that are
bound by compute, memory and Python. Only the import of torch is shared between them. With --script the step
is that of a training script, whose optimizer does not grow, so it gets a little under 5% more work.
The two kinds of trial are mixed, and none starts after --seconds, so a run that is cut short has both.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from torchgauge.api.targets import Planning
from torchgauge.measure import ref_gate
from torchgauge.measure.points import measure_point
from torchgauge.records.findings import Code
from torchgauge.records.options import Options
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

BOUNDS, GATE_PERCENT = ("compute", "memory", "python"), 3
PACKAGE = """\
import torch
from torch import nn

PASSES = {passes}  # {comment}

def build(bound):
    if bound == "compute":
        return nn.Sequential(nn.Linear(256, 256), nn.GELU()), torch.randn(64, 256)
    if bound == "memory":
        return nn.PReLU(), torch.randn(2**19)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(30))), torch.randn(1, 8)
"""
WORKLOAD = f"""\
import torchgauge as tg
import shop

@tg.workload(sweep={{"bound": {BOUNDS}}})
def work(bound):
    net, x = shop.build(bound)
    def step():
        for _ in range(shop.PASSES):
            y = net(x)
        return y
    return step
"""
SCRIPT = """\
import sys, torch
import shop

net, x = shop.build(sys.argv[1])
optimizer = torch.optim.SGD(net.parameters(), 1e-4)
while True:
    optimizer.zero_grad()
    for _ in range(shop.PASSES):
        (net(x).mean() / shop.PASSES).backward()
    optimizer.step()
"""


def make_repository():
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    Path("work.py").write_text(WORKLOAD)
    Path("train.py").write_text(SCRIPT)
    for tag, passes in (("first", 20), ("unchanged", 20), ("slower", 21)):
        Path("shop.py").write_text(PACKAGE.format(passes=passes, comment=tag))
        for words in (["add", "."], ["commit", "-qm", tag], ["tag", tag]):
            subprocess.run([*git, *words], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slower", type=int, default=10, help="trials of 5%% more work")
    parser.add_argument("--unchanged", type=int, default=20, help="trials of unchanged code")
    parser.add_argument("--seconds", type=float, default=300, help="start no trial after this long")
    parser.add_argument("--script", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    given, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Launcher(given.threads) as launcher:
        os.chdir(folder)
        make_repository()
        source = resolve("train.py", True, ["{bound}"]) if given.script else resolve("work.py")
        plan = Planning(source, "first,unchanged,slower", None).plan(launcher, {"bound": BOUNDS}, None, 0)
        wanted = {"unchanged": given.unchanged, "slower": given.slower}
        verdicts, failed = {name: Counter() for name in wanted}, Counter()
        trials = sorted((at / count, name, at) for name, count in wanted.items() for at in range(count))
        for _, name, at in trials:
            if time.monotonic() - began > given.seconds:
                break
            cases = {case.variant["ref"]: case for case in plan.points[at % len(BOUNDS)]}
            results = measure_point(launcher, [cases["first"], cases[name]], Options(threads=given.threads))
            result, (gate,) = results[1], ref_gate.judge([results], GATE_PERCENT)
            verdicts[name][result.verdict or result.status] += 1
            failed[name] += gate.code == Code.REGRESSED
            ratio = f"{1 / result.speedup.value - 1:+.1%}" if result.speedup else result.status
            print(f"  {name}, {result.point['bound']}: {result.verdict} {ratio}", flush=True)
    for name, counts in verdicts.items():
        print(
            f"{name}: {counts.total()} of {wanted[name]} trials, {dict(counts)}; "
            f"a gate of {GATE_PERCENT}% failed {failed[name]}"
        )
    print(f"{time.monotonic() - began:.0f} s in all")


if __name__ == "__main__":
    main()
