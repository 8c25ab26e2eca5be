"""How long `torchgauge bench` takes for one point, as a whole command with its default options.

Each command first runs once untimed, which fills Inductor's disk cache. Run it with nothing else running.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
POINTS = {
    "Three eager variants of a 4 ms step": ["benchmarks/bench_accuracy.py"],
    "Eager against compiled, with a warm cache": ["examples/gelu.py", "--set", "size=1000000"],
}


def wall_s(checkout, arguments):
    command = [sys.executable, "-m", "torchgauge", "bench", "--strict", *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    began = time.monotonic()
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another version, to take turns with")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.beside and not (options.beside / "src" / "torchgauge").is_dir():
        parser.error(f"{options.beside} is no checkout of torchgauge")
    checkouts = [ROOT, *filter(None, [options.beside])]
    print("| Point |", " | ".join(each.resolve().name for each in checkouts), "|")
    for name, arguments in POINTS.items():
        _, *turns = ([wall_s(each, arguments) for each in checkouts] for _ in range(1 + options.runs))
        cells = [
            f"{median(each):.1f} s ({min(each):.1f}–{max(each):.1f})" for each in zip(*turns, strict=True)
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
