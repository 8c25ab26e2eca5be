"""Everything that needs a GPU, in under ten minutes, with the Python and torch of this machine.

Nothing is installed into that Python: what it lacks goes to build/gpu-check/site. The jobs run side by
side, so they show that things work and not how fast they are; the last few run alone, and their figures
count. Results and logs go to $OUT, or to build/gpu-check.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build/gpu-check/site"
OUT = Path(os.environ.get("OUT") or SITE.parent)
PACKAGES = {"pynvml": "nvidia-ml-py"}
NEEDED = [
    "click",
    "greenlet",
    "hypothesis",
    "jinja2",
    "msgspec",
    "pynvml",
    "platformdirs",
    "plotly",
    "polars",
    "psutil",
    "pytest",
    "rich",
    "scipy",
]
SHARED_S, TOTAL_S = 270, 570
QUICK = ["--rounds", "2", "--budget", "0.1", "--warmup", "0", "--max-warmup", "0.3"]


def run(name, arguments, deadline):
    start = time.monotonic()
    with (OUT / f"{name}.log").open("w") as log:
        try:
            command = [sys.executable, "-m", *map(str, arguments)]
            status = subprocess.run(
                command, cwd=ROOT, stdout=log, stderr=log, timeout=deadline - start
            ).returncode
        except subprocess.TimeoutExpired:
            status = "out of time"
    print(
        f"{name}: {'ok' if status == 0 else f'FAILED ({status})'}, {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return status == 0


def gauge(name, *arguments):
    return name, ["torchgauge", *arguments, "--json", OUT / f"{name}.json"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses this script without a GPU")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="run just these jobs")
    options, start = parser.parse_args(), time.monotonic()
    probe = [sys.executable, "-c", f"import torch; torch.ones(1, device={options.device!r})"]
    if subprocess.run(probe, capture_output=True).returncode:
        sys.exit(f"{sys.executable} has no torch that can use {options.device}; set PYTHON to one that has")

    OUT.mkdir(parents=True, exist_ok=True)
    sys.path[:0] = [str(ROOT / "src"), str(SITE)]
    if missing := [PACKAGES.get(name, name) for name in NEEDED if not importlib.util.find_spec(name)]:
        if subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", SITE, *missing]
        ).returncode:
            sys.exit(f"cannot install {' '.join(missing)}; on a machine with no network, copy them to {SITE}")
        importlib.invalidate_caches()
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path[:2]), "TORCHGAUGE_HOME": str(OUT / "home")}
    from torchgauge.workloads.sources import studies

    device = ["--device", options.device]
    shared = [("tests", ["pytest", "-m", "gpu"])]
    shared += [gauge(f"bench-{name}", "bench", name, *device, *QUICK, "--threads", "1") for name in studies()]
    alone = [
        gauge("timed-gpt", "bench", "gpt", "--preset", "full", "--rounds", "3", *device),
        gauge("profile", "profile", "gpt", *device),
        gauge("tune", "tune", "gpt", "--preset", "full", "--time", "120", *device),
        ("ragged", ["benchmarks.ragged_gpu", "measured"]),
        gauge("calibrate", "calibrate", *device),
        gauge("estimate", "estimate", "gpt", "--preset", "full", "--check", *device),
    ]
    shared, alone = ([job for job in jobs if job[0] in (options.only or job)] for jobs in (shared, alone))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda job: run(*job, start + SHARED_S), shared))
    passed += [run(*job, start + TOTAL_S) for job in alone]
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed; logs are in {OUT}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
