"""How often does `bench --refs` call 5% more work slower, and unchanged code different?

    python benchmarks/script_refs.py [--slower N] [--unchanged N] [--script] [--threads N]

A repository gets three commits: a package, the same with a new comment, and the same with 21 passes for 20.
Each trial is one point of `bench --refs` with the default options, and the trials go round steps that are
bound by compute, memory and Python. Only the import of torch is shared between them. With --script the step
is that of a training script, whose optimizer does not grow, so it gets a little under 5% more work.
"""

import argparse
import itertools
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
    parser.add_argument("--script", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Launcher(given.threads) as launcher:
        os.chdir(folder)
        make_repository()
        source = resolve("train.py", True, ["{bound}"]) if given.script else resolve("work.py")
        plan = Planning(source, "first,unchanged,slower", None).plan(launcher, {"bound": BOUNDS}, None, 0)
        for later, (name, trials) in enumerate((("unchanged", given.unchanged), ("slower", given.slower)), 1):
            verdicts, failed, began = Counter(), 0, time.monotonic()
            for cases in itertools.islice(itertools.cycle(plan.points), trials):
                results = measure_point(launcher, [cases[0], cases[later]], Options(threads=given.threads))
                result, (gate,) = results[1], ref_gate.judge([results], GATE_PERCENT)
                verdicts[result.verdict or result.status] += 1
                failed += gate.code == Code.REGRESSED
                ratio = f"{1 / result.speedup.value - 1:+.1%}" if result.speedup else result.status
                print(f"  {name}, {result.point['bound']}: {result.verdict} {ratio}", flush=True)
            each_s = (time.monotonic() - began) / max(trials, 1)
            print(
                f"{name}: {dict(verdicts)}; a gate of {GATE_PERCENT}% failed {failed}; {each_s:.1f} s a trial"
            )


if __name__ == "__main__":
    main()
