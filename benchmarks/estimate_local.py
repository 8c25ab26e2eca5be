"""Errors of both methods, and of peak memory, against real runs on this machine.

A round calibrates afresh, then estimates each case by both methods and runs it. The machine drifts, so a
case's error is the median over the rounds. With --keep, a run that is interrupted goes on where it stopped.
"""

import argparse
import functools
import os
import pickle
import statistics
import tempfile
from pathlib import Path

from estimate_spans import save_span

from torchgauge.estimates.calibrating import calibrate
from torchgauge.estimates.capturing import session
from torchgauge.estimates.estimating import run_for_real
from torchgauge.estimates.memory import held_bytes
from torchgauge.estimates.operator_times import OperatorTimes
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.timing import limits
from torchgauge.records.atomic import write_atomically
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

COLUMNS = ("roofline", "model", "operators", "peak")
LIBRARIES = [f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "t5")]


class Experiment:
    def __init__(self, launcher, device_name, folder):
        self.launcher, self.device_name, self.folder = launcher, device_name, folder
        self.environment = launcher.environment(device_name)
        self.cases = launcher.plan(resolve(Path(__file__).with_name("estimate_models.py"))).cases
        launcher.preload(session.Captures)
        launcher.expect("torch._dynamo", *LIBRARIES)

    def kept(self, name, measure):
        path = self.folder / f"{name}.pickle"
        if not path.exists():
            write_atomically(path, pickle.dumps(measure()))
        return pickle.loads(path.read_bytes())

    def device(self, turn):
        return self.kept(
            f"device {turn}", lambda: calibrate(self.launcher, self.environment, None, lambda *_: None).device
        )

    def in_capture(self, method, *arguments):
        with self.launcher.host(session.Captures, self.device(0)) as worker:
            return getattr(worker.remote, method)(*arguments)

    def log(self, case):
        return self.kept(f"log {name_of(case)}", lambda: self.in_capture("log", case))

    def peak_ratio(self, case):
        real = self.kept(
            f"peak {name_of(case)}", lambda: run_for_real(self.launcher, case, self.device_name, 0.01)[1]
        )
        step = PricedStep(self.log(case), self.device(0))
        return held_bytes(step.log, step.works, step.device).sum(0).max() / real

    def time_ratios(self, turn, case):
        device, log = self.device(turn), self.log(case)

        def measure():
            # A cache of its own, so that every case is timed just before its real run.
            with tempfile.TemporaryDirectory(dir=self.folder) as os.environ["TORCHGAUGE_HOME"]:
                timer = lambda calls: self.in_capture("time", case.source, calls, self.device_name)  # noqa: E731
                measured, _ = OperatorTimes(self.environment, device).measure(log, timer)
            os.environ["TORCHGAUGE_HOME"] = str(self.folder)
            return measured, run_for_real(self.launcher, case, self.device_name, budget_s=0.5)[0]

        measured, real = self.kept(f"times {turn} {name_of(case)}", measure)
        step = PricedStep(log, device)
        floors = [max(limits(work, device)[:2]) for work in step.works]
        return real, {
            "roofline": sum(floors[event.call] for event in log.events) / real,
            "model": step.timeline().total_s / real,
            "operators": PricedStep(log, device, measured).timeline().total_s / real,
        }


def name_of(case):
    return " ".join(case.point.values())


def report(experiment, rounds, save):
    peaks = list(map(experiment.peak_ratio, experiment.cases))
    if not rounds:
        return
    turns = [
        list(map(functools.partial(experiment.time_ratios, turn), experiment.cases)) for turn in range(rounds)
    ]
    print(
        f"{experiment.environment}\n{'case':<36}{'real ms':>9}" + "".join(f"{name:>11}" for name in COLUMNS)
    )
    rows = []
    for case, peak, *found in zip(experiment.cases, peaks, *turns, strict=True):
        ratios = {name: statistics.median(each[name] for _, each in found) for name in found[0][1]} | {
            "peak": peak
        }
        real = statistics.median(seconds for seconds, _ in found)
        print(
            f"{name_of(case):<36}{real * 1e3:>9.1f}"
            + "".join(f"{ratios[name] - 1:>+11.1%}" for name in COLUMNS)
        )
        rows.append(ratios)
    for title, summary in (("median", statistics.median), ("mean", statistics.mean), ("largest", max)):
        errors = [summary(abs(row[name] - 1) for row in rows) for name in COLUMNS]
        print(f"{title + ' absolute error':<45}" + "".join(f"{error:>11.1%}" for error in errors))
    for method in ("model", "operators") if save else ():
        save_span(f"cpu.{method}", [1 / ratios[method] for turn in turns for _, ratios in turn])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--rounds", type=int, default=3, help="0 only calibrates, captures and measures peaks"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the raw measurements here")
    parser.add_argument(
        "--save", action="store_true", help="make these errors the intervals of CPU estimates"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Launcher(options.threads) as launcher:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHGAUGE_HOME"] = str(folder)
        report(
            Experiment(launcher, options.device, folder),
            options.rounds,
            options.save and options.device == "cpu",
        )


if __name__ == "__main__":
    main()
