"""Estimates of multi-GPU jobs against one rank's measured memory, and against published step times.

`python benchmarks/parallel_runs.py [TABLE ...]` needs `gpu_runs` and `distributed_runs` under
TORCHGAUGE_DATA, and keeps its captures under TORCHGAUGE_LOGS if that is set. Making them all takes about
20 minutes. To save time, a large model is captured with two blocks and with four, and its time extrapolated.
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
import re
import statistics
import tempfile
from collections.abc import Sequence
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
    "h100": "h100-sxm",
}
_DEPTHS = (2, 4)
# Rows that differ only in these share their captures.
_NOT_IN_LOGS = (
    "group", "layers", "grad_accum", "global_batch", "precision", "metric", "value", "step_s", "note",
    "peak_memory", "memory_kind", "sync_s",
)  # fmt: skip
_SLOW_IMPORTS = (
    "parallel_steps", "torchgauge.estimates.capture.session", "torch._dynamo", "torch.distributed.pipelining",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
)  # fmt: skip


def _read(path: str) -> list[Row]:
    with data_set(path).open() as file:
        rows = list(csv.DictReader(file))
    return [{name: int(text) if text.isdigit() else text for name, text in row.items()} for row in rows]


def _sample(rows: list[Row], count: int) -> list[Row]:
    return random.Random(0).sample(rows, count)


def _device(row: Row) -> Any:
    return devices.built_in()[_GPUS.get(row["gpu"], row["gpu"])]


def _capture(table: str, row: Row, job: Job, depths: tuple[int, ...]) -> list[OpLog]:
    from torchgauge.estimates.capture.session import FakeRun

    logs, build = [], getattr(importlib.import_module("parallel_steps"), table)
    for depth in depths:
        with FakeRun(_device(row), job) as run:
            logs.append(run.step(tg.Step(build(row | {"layers": depth}))))
    return logs


def logs_of(table: str, row: Row, job: Job, folder: Path) -> list[OpLog]:
    """The row's logs, captured in a process of their own. Their one pass is repeated for all the passes."""
    # A small model may wait for its host in some parts and not in others, which does not scale with depth.
    whole = not row.get("layers") or row.get("group") == "single"
    depths = (row.get("layers"),) if whole else _DEPTHS
    program = {name: value for name, value in row.items() if name not in _NOT_IN_LOGS}
    program |= {"accumulates": row.get("grad_accum", 1) != 1}
    name = f"{table}.{hashlib.sha1(repr((program, job, depths)).encode()).hexdigest()[:10]}.pickle.gz"
    if not (path := folder / name).exists():
        list(map(importlib.import_module, _SLOW_IMPORTS))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            logs = pool.submit(_capture, table, program, job, depths).result()
        path.write_bytes(gzip.compress(pickle.dumps(logs), 1))
    logs = pickle.loads(gzip.decompress(path.read_bytes()))
    for log in logs:
        end = max(at for at, event in enumerate(log.events, 1) if event.phase == "backward")
        log.events[:end] *= row.get("grad_accum", 1)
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


def memory(folder: Path) -> None:
    allocated, reserved = [], []
    for row in _read("gpu_runs/parallel.csv"):
        step = PricedStep(logs_of("memory", row, Job(row["ranks"]), folder)[0], _device(row))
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


def llama(folder: Path) -> None:
    """The bf16 runs of fms-fsdp and torchtitan on standard GPUs, where it is clear what was recomputed.

    Hopper's sustained rate is fitted here, so each model is priced with the rate that suits the others.
    """
    rows = [
        row
        for source in ("fms_fsdp", "torchtitan")
        for row in _read(f"distributed_runs/runs_{source}.csv")
        if row["precision"] == "bf16"
        and row["gpu"] in _GPUS
        and row["checkpointing"] in ("none", "full", "selective_layer")
    ]
    networks = [
        float(stated[1]) if (stated := re.match(r"(\d+) Gbps", row["note"])) else None for row in rows
    ]
    logs = [
        logs_of("llama", row, Job(row["gpus"], 8, gbps), folder)
        for row, gbps in zip(rows, networks, strict=True)
    ]
    errors = {}
    for share in (*(each / 50 for each in range(27, 36)), 1.0):
        with mock.patch.object(schedule, "FRICTIONS", schedule.FRICTIONS._replace(sustained=share)):
            errors[share] = [
                step_s(own, row) / float(row["step_s"]) - 1 for row, own in zip(rows, logs, strict=True)
            ]
    shares, held_out = _each_left_out(errors, [row["model"] for row in rows])
    for row, error in zip(rows, held_out, strict=True):
        _compare(row, "group gpu gpus model checkpointing compile", float(row["step_s"]) * (1 + error))
    best = min(errors, key=lambda share: sum(map(abs, errors[share])))
    print(f"sustained share: {best} on all rows, and {sorted(set(shares))} held out")
    _report("Llama", held_out)
    _report("Llama at the rates of a burst", errors[1.0])


def foundry(folder: Path) -> None:
    """Every bf16 row. The H100s' network is not stated, so they get the usual one."""
    rows = [row for row in _read("distributed_runs/runs_llm_foundry.csv") if "fp8" not in row["precision"]]
    errors, older = [], []
    for row in rows:
        logs = logs_of("foundry", row, Job(row["gpus"], 8, 1600 if "a100" in row["gpu"] else None), folder)
        errors.append(_compare(row, "group gpu gpus model seq_len micro_batch", step_s(logs, row)))
        # Of torch's kernels, the efficient one is of the same generation as Mosaic's Triton kernel.
        for log in logs if "flash" not in row["note"] else ():
            log.calls[:] = [replace(c, backends=("efficient",)) if c.backends else c for c in log.calls]
        older.append(step_s(logs, row) / float(row["step_s"]) - 1)
    short = [row["seq_len"] <= 4096 for row in rows]
    for title, own in (("llm-foundry", errors), ("llm-foundry with the efficient kernel", older)):
        _report(title, own)
        _report(f"{title}, up to 4,096 tokens", list(itertools.compress(own, short)))
        _report(f"{title}, longer", list(itertools.compress(own, map(operator.not_, short))))


def vtrain(folder: Path) -> None:
    """Of the rows with no pipeline, forty on one node, and all on several."""
    rows = [row for row in _read("distributed_runs/runs_vtrain.csv") if row["pp"] == 1]
    single, multi = ([row for row in rows if row["group"] == group] for group in ("single", "multi"))
    for title, chosen in (("vTrain, one node", _sample(single, 40)), ("vTrain, several nodes", multi)):
        times = (step_s(logs_of("vtrain", row, Job(row["gpus"], 8, 800), folder), row) for row in chosen)
        columns = "gpus tp layers width micro_batch grad_accum"
        _report(title, [_compare(row, columns, each) for row, each in zip(chosen, times, strict=True)])


def _each_left_out(
    errors: dict[float, list[float]], groups: Sequence[object]
) -> tuple[list[float], list[float]]:
    """For each row, the setting that is best on the rows of all other groups, and its error with that."""

    def best_without(group: object) -> float:
        others = [at for at, each in enumerate(groups) if each != group]
        return min(errors, key=lambda setting: sum(abs(errors[setting][at]) for at in others))

    best = list(map(best_without, groups))
    return best, [errors[each][at] for at, each in enumerate(best)]


def pollux_logs(folder: Path) -> list[tuple[Row, list[OpLog]]]:
    """Sixteen BERT rows on several nodes that all have as many GPUs."""
    rows = [
        row
        for row in _read("distributed_runs/runs_pollux.csv")
        if row["model"].startswith("bert") and row["nodes"] > 1 and not row["gpus"] % row["nodes"]
        and len(set(str(row["placement"]))) <= 1
    ]  # fmt: skip
    chosen = _sample(rows, 16)
    return [
        (row, logs_of("pollux", row, Job(row["gpus"], row["gpus"] // row["nodes"]), folder)) for row in chosen
    ]


def pollux(folder: Path) -> None:
    """The source gives no rate for its network, so each row takes the one that suits the others."""
    logs = pollux_logs(folder)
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
    tables = {each.__name__: each for each in (memory, llama, foundry, vtrain, pollux)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    names = parser.parse_args().tables or tables
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(os.environ.get("TORCHGAUGE_LOGS", scratch), "parallel")).mkdir(
            parents=True, exist_ok=True
        )
        for name in names:
            tables[name](folder)
