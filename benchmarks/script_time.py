"""Is the step's time from `profile --script` what a script measures by itself, and what does the command add?

    python benchmarks/script_time.py [--repeats N] [NAME ...]

Each script notes the time at the end of every step. It runs by itself, under `profile --script`, and by
itself again. "Alone" is the mean step of those two runs after warm-up, and "drift" is how far they differ
from each other. "Same run" is what the script noted while it was being profiled, which drift cannot reach.
"Adds" is the command's whole time, less the script's own time to its first step. The output is a Markdown
table.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

ALONE_S, WARMUP_S, STRETCH = 2.5, 0.5, 12
HEAD = """\
import sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
log, seconds, first = open(sys.argv[1], "w", buffering=1), float(sys.argv[2]), None
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

def tick(counts=True):
    global first
    first = first or time.time()
    print(time.time(), int(counts), file=log)
    if time.time() - first > seconds:
        sys.exit()

class Rows(Dataset):
    def __init__(self, wait):
        self.wait = wait
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(self.wait) if self.wait else None
        return torch.randn(256)

def train(*batches):
    for batch in batches:
        model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
ADAM = "optimizer = torch.optim.AdamW(model.parameters())\n"
SCRIPTS = {
    "plain": ADAM + "for batch in DataLoader(Rows(0), 128):\n    train(batch); tick()",
    "slow input": ADAM
    + "for batch in DataLoader(Rows(0.0005), 64, num_workers=2):\n    train(batch); tick()",
    "accumulation": ADAM + "while True:\n    train(*torch.randn(4, 64, 256)); tick()",
    "changing shapes": ADAM + "for at in range(10**9):\n    train(torch.randn(32 << at % 4, 256)); tick()",
    "evaluation": ADAM
    + """while True:
    model.train()
    for at in range(30):
        train(torch.randn(128, 256)); tick(at > 0)
    model.eval()
    with torch.no_grad():
        model(torch.randn(4096, 256))""",
    "inference": "with torch.no_grad():\n    while True:\n        model(torch.randn(64, 256)); tick()",
}


def noted(log):
    """When the first step ended, and the length of each that counts, after warm-up."""
    rows = [line.split() for line in log.read_text().splitlines()]
    first = float(rows[0][0])
    steps = [(float(a[0]), float(b[0])) for a, b in pairwise(rows) if b[1:] == ["1"]]
    return first, [end - start for start, end in steps if start > first + WARMUP_S]


def alone(script, log):
    began = time.time()
    subprocess.run([sys.executable, script, log, str(ALONE_S)], check=True)
    first, steps = noted(log)
    return first - began, fmean(steps)


def profiled(script, log):
    began = time.time()
    command = [
        sys.executable,
        "-m",
        "torchgauge",
        "profile",
        "--json",
        "-",
        "--script",
        script,
        "--",
        log,
        "inf",
    ]
    record = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    took_s, (_, steps) = time.time() - began, noted(log)
    stretches = [fmean(steps[at : at + STRETCH]) for at in range(0, len(steps) - STRETCH, STRETCH)]
    return took_s, record["results"][0]["step_us"] / 1e6, median(stretches)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=SCRIPTS)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    print("| Script | Ours | Alone | Error | Drift | Error, same run | Adds |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        script, log = Path(folder, "train.py"), Path(folder, "log")
        for name in [*options.names] * options.repeats:
            script.write_text(HEAD + SCRIPTS[name])
            try:
                start_s, before_s = alone(script, log)
                took_s, ours_s, same_s = profiled(script, log)
                _, after_s = alone(script, log)
            except subprocess.CalledProcessError as error:
                print(f"| {name} | failed with status {error.returncode} |", flush=True)
                continue
            own_s = (before_s + after_s) / 2
            print(
                f"| {name} | {1e3 * ours_s:.2f} ms | {1e3 * own_s:.2f} ms | {ours_s / own_s - 1:+.1%} "
                f"| {after_s / before_s - 1:+.1%} | {ours_s / same_s - 1:+.1%} | {took_s - start_s:.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
