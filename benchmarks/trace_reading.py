"""Time `torchgauge trace` beside `json.load` and HolisticTraceAnalysis (HTA), each in a fresh process.

    python benchmarks/trace_reading.py --hta PYTHON     200 MB: plain, gzipped, and with a damaged event
    python benchmarks/trace_reading.py --scale          200 MB against 2 GB, torchgauge alone

The trace is a real capture (of a small transformer's training on the CPU, or `--seed TRACE`), repeated
with its times and ids shifted. torchgauge is timed as a whole command, start-up and printing included.
The peers are timed inside their process, so their start-up and imports are free. They need four to
six times a file's size in memory, so they never get the 2 GB trace, which is written a piece at a time.
"""

import argparse
import gzip
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CAPTURE = """
import sys, torch
from torch.profiler import profile, schedule
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 2)
optimizer = torch.optim.Adam(model.parameters())
save = lambda capture: capture.export_chrome_trace(sys.argv[1])
plan = schedule(wait=0, warmup=1, active=4, repeat=1)
with profile(schedule=plan, record_shapes=True, on_trace_ready=save) as p:
    for _ in range(5):
        optimizer.zero_grad(); model(torch.randn(4, 4, 16)).sum().backward(); optimizer.step(); p.step()
"""
TIMED = "import sys, time; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
JSON_LOAD = TIMED.format("import json", "kept = json.load(open(sys.argv[1]))")
HTA_LOAD = TIMED.format(
    "from hta.trace_analysis import TraceAnalysis",
    "kept = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir='/')",
)
LARGEST_SEED_BYTES = 200_000_000
SHIFTED = re.compile(
    rb'("ts": ?|"(?:id|correlation|[Ee]xternal id|Sequence number)": ?|ProfilerStep#)([1-9]\d*)'
)


def repeat(seed: bytes, times_200_mb: int, path: Path) -> None:
    """Write the seed's events again and again, each copy after the last."""
    start = re.search(rb'"traceEvents": ?\[', seed).end()
    end = re.compile(rb"\}\s*\]").search(seed, seed.rindex(b'"ph"')).start() + 1
    pieces = SHIFTED.split(seed[start:end].replace(b"%", b"%%"))
    keys, numbers = pieces[1::3], [int(number) for number in pieces[2::3]]
    times = sorted(number for key, number in zip(keys, numbers, strict=True) if key.startswith(b'"ts'))
    span = times[-1] - times[0] + 1000
    strides = [span if key.startswith(b'"ts') else 1000 if b"#" in key else 10**6 for key in keys]
    pieces[2::3] = [b"%d"] * len(numbers)
    template = b"".join(pieces)
    with path.open("wb") as file:
        file.write(seed[:start])
        for copy in range(times_200_mb * round(200e6 / (end - start))):
            values = tuple(number + copy * stride for number, stride in zip(numbers, strides, strict=True))
            file.write(b"," * bool(copy) + template % values)
        file.write(seed[end:])


def damage(source: Path, path: Path) -> None:
    """Copy a trace, with raw quotes and a control code in one name halfway through."""
    shutil.copy(source, path)
    with path.open("r+b") as file:
        middle = file.seek(source.stat().st_size // 2)
        file.seek(middle + re.search(rb'"name": ?"', file.read(1 << 20)).end())
        file.write(b'"\x01"')


def measure(command: list, prints_time: bool) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    with open(command[-1], "rb") as file:  # into the page cache, so that no run waits for the disk
        while file.read(1 << 20):
            pass
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command[:2]} failed:\n{output.decode()[-2000:]}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return float(output.split()[-1]) if prints_time else seconds, megabytes


def build(folder: Path, options: argparse.Namespace) -> None:
    if options.seed:
        with options.seed.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        with (gzip.open if packed else open)(options.seed, "rb") as file:
            seed = file.read(LARGEST_SEED_BYTES + 1)
        if len(seed) > LARGEST_SEED_BYTES:
            sys.exit("the seed must hold at most 200 MB of JSON")
    else:
        subprocess.run([sys.executable, "-c", CAPTURE, folder / "seed"], check=True, capture_output=True)
        seed = (folder / "seed").read_bytes()
    repeat(seed, 1, folder / "plain.json")
    if options.scale:
        repeat(seed, 10, folder / "large.json")
        damage(folder / "large.json", folder / "large_damaged.json")
        return
    damage(folder / "plain.json", folder / "damaged.json")
    with (folder / "plain.json").open("rb") as plain, gzip.open(folder / "packed.json.gz", "wb") as packed:
        shutil.copyfileobj(plain, packed)


def compare(folder: Path, options: argparse.Namespace) -> None:
    plain = folder / "plain.json"
    ours = [sys.executable, "-m", "torchgauge", "trace"]
    commands = {"torchgauge trace": ([*ours, plain], False)}
    if options.scale:
        commands["torchgauge trace, ten times the size"] = ([*ours, folder / "large.json"], False)
        commands["the same, one damaged event"] = ([*ours, folder / "large_damaged.json"], False)
    else:
        commands["torchgauge trace, gzipped"] = ([*ours, folder / "packed.json.gz"], False)
        commands["torchgauge trace, one damaged event"] = ([*ours, folder / "damaged.json"], False)
        commands["json.load"] = ([sys.executable, "-c", JSON_LOAD, plain], True)
    runs = {name: [] for name in commands}
    for _ in range(options.runs):
        for name, command in commands.items():
            runs[name].append(measure(*command))
    if options.hta:
        runs["HTA, loading only (one run)"] = [measure([options.hta, "-c", HTA_LOAD, plain], True)]

    for file in (plain, folder / "large.json")[: 1 + options.scale]:
        with file.open("rb") as text:
            events = sum(chunk.count(b'"ph"') for chunk in iter(lambda: text.read(1 << 24), b""))
        print(f"{file.stat().st_size / 1e6:,.0f} MB, about {round(events, -3):,} events")
    for name, results in runs.items():
        seconds, megabytes = zip(*results, strict=True)
        spread = f"(runs took {min(seconds):.2f} to {max(seconds):.2f} s)"
        print(f"{name:38} {statistics.median(seconds):6.2f} s, {max(megabytes):,.0f} MB   {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--hta", metavar="PYTHON", help="an interpreter that has HolisticTraceAnalysis")
    either.add_argument("--scale", action="store_true", help="compare with a trace ten times as large")
    parser.add_argument("--seed", type=Path, metavar="TRACE", help="a trace to repeat")
    parser.add_argument("--runs", type=int, default=5, help="rounds; 0 only writes the traces")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the traces here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        if not (folder / ("large_damaged.json" if options.scale else "packed.json.gz")).exists():
            # In a child, because Linux counts a parent's peak memory in that of the processes it starts.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(build, folder, options).result()
        if options.runs:
            compare(folder, options)


if __name__ == "__main__":
    main()
