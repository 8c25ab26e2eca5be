"""What does profiling cost, per operator, to start and stop, and to parse?

The step is a chain of small matmuls under a profiler that is already running, so its time over the
baseline's is the cost of recording. The other costs are measured apart, and shown as notes.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler_legacy
from torch.profiler import ProfilerActivity, profile

import torchgauge as tg

TASKS, SHORT = 4, 32
FLAGS = {"shapes": "record_shapes", "stacks": "with_stack", "memory": "profile_memory", "flops": "with_flops"}


def kineto(device: torch.device, *flags: str, host: bool = True) -> profile:
    activities = [ProfilerActivity.CPU] * host + [ProfilerActivity.CUDA] * (device.type == "cuda")
    if not activities:
        raise tg.Skip("device activity needs --device cuda")
    return profile(activities=activities, **dict.fromkeys(flags, True))  # type: ignore[arg-type]


PROFILERS: dict[str, Callable[[torch.device], Any] | None] = {
    "none": None,
    "plain": kineto,
    **{name: lambda device, flag=flag: kineto(device, flag) for name, flag in FLAGS.items()},  # type: ignore[misc]
    "all": lambda device: kineto(device, *FLAGS.values()),
    "legacy": lambda device: profiler_legacy.profile(use_cuda=device.type == "cuda"),
    "device": partial(kineto, host=False),
}


def loop(x: Tensor, weight: Tensor, length: int) -> Tensor:
    for _ in range(length):
        x = torch.mm(x, weight)
    return x


def fork(x: Tensor, weight: Tensor, length: int) -> Tensor:
    lengths = [(length + task) // TASKS for task in range(TASKS)]
    futures = [torch.jit.fork(partial(loop, length=each), x, weight) for each in lengths if each]
    return torch.stack([torch.jit.wait(future) for future in futures])


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def fixed_costs(make: Callable[[], Any], short_chain: Callable[[], Tensor]) -> dict[str, float]:
    """Parsing is all that follows the last operator, less the same for an empty capture."""

    def empty() -> None:
        with make():
            pass

    def after(run: Callable[[], object]) -> float:
        with make() as profiler:
            run()
            ended = time.perf_counter()
        profiler.key_averages()
        return time.perf_counter() - ended

    start_stop_s = median(seconds(empty) for _ in range(5))
    parse_s = max(min(after(short_chain) for _ in range(2)) - after(lambda: None), 0.0)
    return {
        "start_stop_ms": round(start_stop_s * 1e3, 3),
        "parse_us_per_op": round(parse_s * 1e6 / SHORT, 1),
    }


@tg.workload(
    compare={"profiler": PROFILERS},
    sweep={"chain": [loop, fork], "mode": [tg.eager, tg.jit_trace], "length": [256], "size": [1]},
    presets={"full": {"length": [256, 4096], "size": [1, 256]}},
)
def profiler_overhead(
    profiler: Callable[[torch.device], Any] | None,
    chain: Callable[[Tensor, Tensor, int], Tensor],
    mode: Callable[[Callable[..., Tensor]], Callable[..., Tensor]],
    length: int,
    size: int,
    device: torch.device,
) -> Iterator[tg.Step]:
    # An orthogonal weight keeps the values finite and non-zero however long the chain is.
    weight = torch.linalg.qr(torch.randn(size, size)).Q.contiguous().to(device)
    x = torch.rand(size, size, device=device) + 0.5
    run = partial(mode(lambda x, weight: chain(x, weight, length)), x, weight)
    short_chain = partial(loop, x, weight, SHORT)
    running: list[Any] = []

    def stop() -> None:
        while running:
            running.pop().__exit__(None, None, None)

    def restart() -> None:
        """A new capture for every call keeps events from piling up; a short chain warms it."""
        stop()
        if profiler:
            running.append(profiler(device).__enter__())
        short_chain()

    with torch.jit.optimized_execution(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the legacy back end and TorchScript are deprecated, and say so
        run()
        notes = fixed_costs(partial(profiler, device), short_chain) if profiler else None
        restart()
        yield tg.Step(run, reset=restart, items=length, notes=notes)
        stop()
