"""`tune` beside an exhaustive grid of hand-written switches, on one thread.

Each starts with an empty compiler cache, unless --warm. Then the grid's winner and the lines that `tune`
printed, pasted into the plain step, are timed together in new processes. Run it with nothing else running.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import tune_steps

import torchgauge as tg

FILE = Path(tune_steps.__file__)


def bench(name, switches, **options):
    if name == "script":
        how = {"script": FILE, "args": ["--switches={switches}"], "vary": {"switches": switches}}
        return tg.bench(**how, threads=1, **options).results
    return tg.bench(f"{FILE}::steps", set={"name": name, "switches": switches}, threads=1, **options).results


def tune(name, **options):
    how = {"script": FILE} if name == "script" else {"target": f"{FILE}::steps", "set": {"name": name}}
    (result,) = tg.tune(**how, threads=1, **options).results
    Path(os.environ["PASTED"]).write_text(result.best.code)
    return result


def timed(run, warm):
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ):
        if not warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        began = time.monotonic()
        return run(), time.monotonic() - began


def show(speedup):
    return f"{speedup.value:.2f} ({speedup.low:.2f} to {speedup.high:.2f})"


def beside_grid(name, warm, rounds):
    cases, grid_s = timed(lambda: bench(name, tune_steps.grid(name), rounds=rounds), warm)
    right = [each for each in cases if each.speedup and each.agreement != "unconfirmed"]
    winner = max(right, key=lambda each: each.speedup.value).variant["switches"]
    tuned, tune_s = timed(lambda: tune(name), warm)
    final = bench(name, list(dict.fromkeys(["plain", "pasted", winner])))
    if not all(each.speedup for each in final):
        raise SystemExit(f"{name}: {[each.findings for each in final]}\n{tuned.best.code}")
    pasted, best = final[1].speedup, final[0 if winner == "plain" else 2].speedup
    return [
        name,
        f"{winner}, of {len(cases)}",
        "; ".join(tuned.best.changes) or "nothing",
        f"{pasted.value / best.value:.0%}",
        f"{tune_s:.0f} s of {grid_s:.0f} s",
        show(tuned.best.speedup),
        show(pasted),
    ]


def half_the_peak():
    name = "deep_transformer"
    limit = bench(name, ["plain"], rounds=2)[0].peak_bytes // 2
    tuned = tune(name, memory=limit)
    whole, pasted = bench(name, ["checkpoints", "pasted"])
    print(f"At half the peak: {'; '.join(tuned.best.changes)}")
    print(f"Share of the limit: {pasted.peak_bytes / limit:.0%}; every block: {whole.peak_bytes / limit:.0%}")
    print(f"Speed over checkpointing every block: {show(pasted.speedup)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(tune_steps.STEPS)[:-1])
    parser.add_argument("--warm", action="store_true", help="use the compiler's usual cache")
    parser.add_argument("--rounds", type=int, help="for the grid; the default is bench's")
    parser.add_argument(
        "--memory", action="store_true", help="only plan for half of a deep transformer's peak"
    )
    parser.add_argument("--idle", type=int, metavar="N", help="only tune a step that nothing helps, N times")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile() as pasted:
        os.environ["PASTED"] = pasted.name
        if options.memory:
            return half_the_peak()
        if options.idle:
            results = tg.tune(
                f"{FILE}::product", set={"size": [*range(384, 384 + options.idle)]}, threads=1
            ).results
            return print(
                f"Changes proposed: {sum(bool(each.best.changes) for each in results)} of {len(results)}"
            )
        print("| Step | The grid's best | `tune` chose | Share of its speed | Time | Reported | Pasted |")
        print("|---" * 7 + "|")
        for name in options.steps:
            print(f"| {' | '.join(beside_grid(name, options.warm, options.rounds))} |", flush=True)
    return None


if __name__ == "__main__":
    main()
