"""Estimates of multi-GPU jobs against one rank's measured memory, and against published step times.

`python benchmarks/parallel_runs.py [TABLE ...]` needs `gpu_runs` and `distributed_runs` under
TORCHGAUGE_DATA, and keeps its captures under TORCHGAUGE_LOGS if that is set. Samples are drawn by
`random.Random(0).sample` from each stratum's rows, in the order of the file. To save time, a model of many
equal blocks is captured with two and with four, and its time extrapolated, unless `--whole` is given.
"""

import argparse
import csv
import gzip
import hashlib
import importlib
import itertools
import multiprocessing
import operator
import os
import pickle
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from data_sets import data_set
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.estimates import devices
from torchgauge.estimates.parallel import schedule
from torchgauge.estimates.steps import PricedStep
from torchgauge.estimates.summary import summarize
from torchgauge.records.estimate import Estimate
from torchgauge.records.job import Job
from torchgauge.records.oplog import OpLog

Row = dict[str, Any]
_GPUS = {
    "a100-80gb": "a100-sxm-80",
    "a100-40gb": "a100-sxm-40",
    "h100-80gb": "h100-sxm",
    "a100": "a100-sxm-80",
}
_DEPTHS = (2, 4)
_SLOW_IMPORTS = (
    "parallel_steps", "torchgauge.estimates.capture.session", "torch._dynamo", "torch.distributed.pipelining",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
)  # fmt: skip


def _read(path: str) -> list[Row]:
    with data_set(path).open() as file:
        rows = list(csv.DictReader(file))
    return [{name: int(text) if text.isdigit() else text for name, text in row.items()} for row in rows]


def _sample(rows: list[Row], stratum: Callable[[Row], object], count: int) -> list[Row]:
    strata = dict.fromkeys(map(stratum, rows))
    return [
        row
        for each in strata
        for row in random.Random(0).sample([r for r in rows if stratum(r) == each], count)
    ]


def _device(row: Row) -> Any:
    return devices.built_in()[_GPUS.get(row["gpu"], row["gpu"])]


def _capture(table: str, row: Row, job: Job, depths: tuple[int, ...]) -> list[OpLog]:
    from torchgauge.estimates.capture.session import FakeRun

    logs, build = [], getattr(importlib.import_module("parallel_steps"), table)
    for depth in depths:
        with FakeRun(_device(row), job) as run:
            logs.append(run.step(tg.Step(build(row | {"layers": depth}))))
    return logs


def logs_of(table: str, row: Row, job: Job, options: argparse.Namespace) -> list[OpLog]:
    """The row's logs, captured in a process of their own. Their one pass is weighted as all the passes."""
    depths = _DEPTHS if row.get("layers") and not options.whole else (row.get("layers"),)
    name = f"{table}.{hashlib.sha1(repr((row, depths)).encode()).hexdigest()[:10]}.pickle.gz"
    path = Path(folder, "parallel", name) if (folder := os.environ.get("TORCHGAUGE_LOGS")) else None
    if path and path.exists() and not options.refresh:
        logs = pickle.loads(gzip.decompress(path.read_bytes()))
    else:
        list(map(importlib.import_module, _SLOW_IMPORTS))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            logs = pool.submit(_capture, table, row, job, depths).result()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(pickle.dumps(logs), 1))
    for log in logs:
        phases = [event.phase for event in log.events]
        for event in log.events[: len(phases) - phases[::-1].index("backward")]:
            event.weight *= row.get("grad_accum", 1)
    return logs


def step_s(logs: list[OpLog], row: Row, **job: Any) -> float:
    device = _device(row)
    times = [PricedStep(replace(log, job=replace(log.job, **job)), device).timeline().total_s for log in logs]
    if len(times) == 1:
        return times[0]
    return times[0] + (times[1] - times[0]) * (row["layers"] - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])


def _report(title: str, errors: list[float]) -> None:
    mean, bias = statistics.mean(map(abs, errors)), statistics.mean(errors)
    print(
        f"== {title}: {len(errors)} rows, mean error {mean:.1%}, bias {bias:+.1%},",
        f"worst {max(errors, key=abs):+.1%}",
    )


def _compare(row: Row, columns: str, seconds: float) -> float:
    error = seconds / float(row["step_s"]) - 1
    print(*(f"{name}={row[name]}" for name in columns.split()), f"{float(row['step_s']):.3f} s {error:+.1%}")
    return error


def memory(options: argparse.Namespace) -> None:
    allocated, reserved = [], []
    for row in _read("gpu_runs/parallel.csv"):
        step = PricedStep(logs_of("memory", row, Job(row["ranks"]), options)[0], _device(row))
        found = summarize(step, Estimate(workload="", point={}, variant={}, device="", status="ok"))
        allocated.append(found.peak_bytes / row["peak_bytes"] - 1)
        reserved.append(found.reserved_bytes / row["reserved_bytes"] - 1)
        print(
            *list(row.values())[1:7],
            f"allocated {allocated[-1]:+.1%} reserved {reserved[-1]:+.1%}",
            flush=True,
        )
    _report("allocated peak", allocated)
    _report("reserved peak", reserved)


def foundry_logs(options: argparse.Namespace) -> list[tuple[Row, list[OpLog]]]:
    """Three bf16 rows of each model size. The H100s' network is not stated, so they get the usual one."""
    rows = [row for row in _read("distributed_runs/runs_llm_foundry.csv") if "fp8" not in row["precision"]]
    return [
        (row, logs_of("foundry", row, Job(row["gpus"], 8, 1600 if "a100" in row["gpu"] else None), options))
        for row in _sample(rows, lambda row: row["model"], 3)
    ]


def foundry(options: argparse.Namespace) -> None:
    """Hopper's sustained rate is fitted here, so each model size is priced with the best for the others.

    The fit leaves out long sequences, whose time is mostly that of an attention kernel that torch lacks.
    """
    every, tried = foundry_logs(options), {}
    for share in (*(each / 50 for each in range(27, 36)), 1.0):
        with mock.patch.object(schedule, "FRICTIONS", schedule.FRICTIONS._replace(sustained=share)):
            tried[share] = [step_s(logs, row) / float(row["step_s"]) - 1 for row, logs in every]
    short = [row["seq_len"] <= 4096 for row, _ in every]
    fitted = {share: list(map(operator.mul, errors, short)) for share, errors in tried.items()}
    shares, _ = _each_left_out(fitted, [row["model"] for row, _ in every])
    held_out = [tried[share][at] for at, share in enumerate(shares)]
    for (row, _), error in zip(every, held_out, strict=True):
        _compare(row, "group gpu gpus model seq_len micro_batch", float(row["step_s"]) * (1 + error))
    print("sustained share:", sorted(set(shares)), "held out, and", schedule.FRICTIONS.sustained, "shipped")
    for title, errors in (("llm-foundry", held_out), ("llm-foundry at the rates of a burst", tried[1.0])):
        _report(title, errors)
        _report(f"{title}, up to 4,096 tokens", list(itertools.compress(errors, short)))


def vtrain_logs(options: argparse.Namespace) -> list[tuple[Row, list[OpLog]]]:
    """Eight rows with no pipeline on one node, and eight on several."""
    rows = [row for row in _read("distributed_runs/runs_vtrain.csv") if row["pp"] == 1]
    chosen = _sample(rows, lambda row: row["group"], 8)
    return [(row, logs_of("vtrain", row, Job(row["gpus"], 8, 800), options)) for row in chosen]


def _each_left_out(
    errors: dict[float, list[float]], groups: Sequence[object]
) -> tuple[list[float], list[float]]:
    """For each row, the setting that is best on the rows of all other groups, and its error with that."""

    def best_without(group: object) -> float:
        others = [at for at, each in enumerate(groups) if each != group]
        return min(errors, key=lambda setting: sum(abs(errors[setting][at]) for at in others))

    best = list(map(best_without, groups))
    return best, [errors[each][at] for at, each in enumerate(best)]


def vtrain(options: argparse.Namespace) -> None:
    every, columns = vtrain_logs(options), "gpus tp layers width micro_batch grad_accum"
    for group, title in (("single", "vTrain, one node"), ("multi", "vTrain, several nodes")):
        logs = [(row, log) for row, log in every if row["group"] == group]
        _report(title, [_compare(row, columns, step_s(log, row)) for row, log in logs])


def pollux_logs(options: argparse.Namespace) -> list[tuple[Row, list[OpLog]]]:
    """Sixteen BERT rows on several nodes that all have as many GPUs."""
    rows = [
        row
        for row in _read("distributed_runs/runs_pollux.csv")
        if row["model"].startswith("bert") and row["nodes"] > 1 and not row["gpus"] % row["nodes"]
        and len(set(str(row["placement"]))) <= 1
    ]  # fmt: skip
    chosen = _sample(rows, lambda _: None, 16)
    return [
        (row, logs_of("pollux", row, Job(row["gpus"], row["gpus"] // row["nodes"]), options))
        for row in chosen
    ]


def pollux(options: argparse.Namespace) -> None:
    """The source gives no rate for its network, so each row takes the one that suits the others."""
    logs = pollux_logs(options)
    errors = {
        gbps: [step_s(log, row, network_gbps=gbps) / float(row["step_s"]) - 1
               for row, log in logs]
        for gbps in (*(half / 2 for half in range(6, 21)), 50)
    }  # fmt: skip
    rates, held_out = _each_left_out(errors, range(len(logs)))
    for (row, _), error in zip(logs, held_out, strict=True):
        _compare(row, "gpus nodes micro_batch", float(row["step_s"]) * (1 + error))
    _report(f"Pollux, with the network ({sorted(set(rates))} Gbps) taken from the other rows", held_out)
    _report("Pollux, with the 50 Gbps that its machines are sold with", errors[50])


if __name__ == "__main__":
    tables = {each.__name__: each for each in (memory, foundry, vtrain, pollux)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    parser.add_argument("--refresh", action="store_true", help="capture again")
    parser.add_argument("--whole", action="store_true", help="capture every block")
    options = parser.parse_args()
    for name in options.tables or tables:
        tables[name](options)
