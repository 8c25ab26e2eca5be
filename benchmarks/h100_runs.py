"""Steps that were measured on an H100 with torch 2.11, and our logs of them.

`python benchmarks/h100_runs.py [--refresh] [PATTERN ...]` captures the rows whose names match, into the
folder that TORCHGAUGE_LOGS names. The file is also a workload, with the names as its axis `row`.
"""

import argparse
import contextlib
import csv
import fnmatch
import functools
import gzip
import importlib
import json
import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from data_sets import data_set

import torchgauge as tg
from torchgauge.records.oplog import OpLog

HERE = Path(__file__).parent
_SLOW_IMPORTS = (
    "torchgauge.estimates.capture.session", "torch._dynamo", "timm", "peft", "torchgauge.estimates.devices",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "qwen2", "t5")),
)  # fmt: skip


class Row(msgspec.Struct, frozen=True):
    """A case, and what was measured of it. Times and launches are per step.

    Attributes:
        task: `infer`, `train`, `lora`, or `decode` for one token after a cache of `size` tokens.
        size: An image's side, or a sequence's length.
        precision: `fp32` has TF32 off. `amp_*` is autocast over float32 weights, and `bf16` casts them.
        mode: `eager`, `compile`, or `reduce-overhead` for CUDA graphs.
        issue_ms: Until one call returns, on an idle device.
        kernel_ms: The summed durations of kernels, copies and fills, which `launches` counts.
        requested_bytes: `peak_bytes` before the allocator's rounding.
    """

    gpu: str
    model: str
    task: str
    batch: int
    size: int
    precision: str
    layout: str
    optimizer: str
    checkpoint: bool
    mode: str
    measured_ms: float
    min_ms: float
    max_ms: float
    issue_ms: float
    kernel_ms: float
    launches: int
    first_call_s: float
    rest_bytes: int
    peak_bytes: int
    requested_bytes: int
    reserved_bytes: int

    @property
    def case(self) -> dict[str, Any]:
        """The arguments of `h100_steps.build`."""
        return {name: getattr(self, name) for name in self.__struct_fields__[1:10]}

    @property
    def name(self) -> str:
        """Such as `gpt2.train.8.512.bf16.adamw_fused.checkpoint.eager`."""
        return _name(self.case)


def _name(case: dict[str, Any]) -> str:
    return ".".join(key if value is True else str(value) for key, value in case.items() if value)


def rows(*patterns: str) -> list[Row]:
    """The rows whose names match any shell pattern, such as `*.eager` or `gpt2.*`; all if none is given."""
    with (HERE / "h100_runs.csv").open() as file:
        every = msgspec.convert(list(csv.DictReader(file)), list[Row], strict=False)
    return [row for row in every if any(fnmatch.fnmatch(row.name, each) for each in patterns or "*")]


def step_of(row: Row, device: str = "cuda") -> Callable[[], Any]:
    """The call that was measured. Building it sets torch's TF32 flags."""
    return importlib.import_module("h100_steps").build(**row.case, device=device)


@contextlib.contextmanager
def as_measured() -> Iterator[None]:
    """Undo two changes that came after the measurements, and that give some steps other kernels.

    torch 2.11 had no fused float32 attention for grouped queries (two steps of Qwen2). transformers 5.17 did
    not make T5's position bias contiguous, so its self-attention was not fused.
    """
    import torch

    from torchgauge._torch import cuda_attention

    with contextlib.ExitStack() as stack:
        # Building a step sets these. The older flags go back first, since they also set the newer ones.
        backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        stack.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", False)
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        stack.enter_context(mock.patch.object(cuda_attention, "efficient_kernel_groups_heads", lambda: False))
        with contextlib.suppress(ImportError, AttributeError):
            from transformers.integrations import sdpa_attention

            copying = sdpa_attention.create_position_bias_mask
            not_copying = mock.patch("torch.Tensor.contiguous", lambda tensor: tensor)(copying)
            stack.enter_context(mock.patch.object(sdpa_attention, copying.__name__, not_copying))
        yield


@tg.workload(sweep={"row": [row.name for row in rows()]})
def h100_run(row, device):
    with as_measured():
        yield step_of(*rows(row), device.type)


def operators_of(row: Row) -> list[dict[str, Any]]:
    """The operators that the profiler recorded, from `gpu_runs` under TORCHGAUGE_DATA, with sums per step."""
    return _recorded()[row.name]


@functools.cache
def _recorded() -> dict[str, list[dict[str, Any]]]:
    found = {}
    with gzip.open(data_set("gpu_runs/operators.jsonl.gz")) as file:
        for line in map(json.loads, file):
            case, steps = line["case"], line["steps"]
            if case.pop("gpu") == "h100-sxm":
                for each in line["operators"]:
                    each["calls"], each["device_us"] = each["calls"] / steps, each["device_us"] / steps
                    each["kernels"] = {name: count / steps for name, count in each["kernels"].items()}
                found[_name(case)] = line["operators"]
    return found


def capture(row: Row) -> OpLog:
    """A fresh log, made in this process."""
    from torchgauge.estimates import devices
    from torchgauge.estimates.capture.session import FakeRun

    with as_measured(), FakeRun(devices.built_in()[row.gpu]) as run:
        return run.step(tg.Step(step_of(row)))


def log_of(row: Row) -> OpLog:
    """The row's log: from the folder that TORCHGAUGE_LOGS names if it is there, or else captured now."""
    path = _path(row)
    if path and path.exists():
        return pickle.loads(gzip.decompress(path.read_bytes()))
    return _capture_and_keep(row)


def _path(row: Row) -> Path | None:
    return Path(folder, f"{row.name}.pickle.gz") if (folder := os.environ.get("TORCHGAUGE_LOGS")) else None


class _ByName(pickle.Pickler):
    """Names the fields of records, so that a log still opens after they have gained others."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return functools.partial(type(value), **msgspec.structs.asdict(value)), ()
        return NotImplemented


def _capture_and_keep(row: Row) -> OpLog:
    log = capture(row)
    if path := _path(row):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        with gzip.open(draft, "wb", 1) as file:
            _ByName(file).dump(log)
        draft.replace(path)
    return log


def _report_capture(row: Row) -> None:
    began = time.process_time()
    events = len(_capture_and_keep(row).events)
    print(f"{row.name}: {events:,} events in {time.process_time() - began:.1f} s", flush=True)


def fill(wanted: Iterable[Row]) -> list[Row]:
    """Capture each row in a fork of this process, the models taking turns. Returns the rows that failed."""
    for name in _SLOW_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    wanted, failed = list(wanted), []
    turns = {row: [each.model for each in wanted[:at]].count(row.model) for at, row in enumerate(wanted)}
    for row in sorted(wanted, key=turns.__getitem__):
        process = multiprocessing.get_context("fork").Process(target=_report_capture, args=(row,))
        process.start()
        process.join()
        failed += [row] * bool(process.exitcode)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--refresh", action="store_true", help="also the rows that have a log")
    options = parser.parse_args()
    if not os.environ.get("TORCHGAUGE_LOGS"):
        parser.error("set TORCHGAUGE_LOGS to the folder for the logs")
    if failed := fill(row for row in rows(*options.patterns) if options.refresh or not _path(row).exists()):
        raise SystemExit(f"failed: {', '.join(row.name for row in failed)}")
