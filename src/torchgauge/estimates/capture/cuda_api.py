"""Stand-ins for the parts of `torch.cuda` that models and training loops call."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from torchgauge.estimates.capture.placement import LegacyType
from torchgauge.estimates.capture.reads import CannotCapture
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.records.device import Device

_CAPABILITIES = {
    "pascal": (6, 0), "volta": (7, 0), "turing": (7, 5), "ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0),
    "blackwell": (10, 0), "blackwell-rtx": (12, 0),
}  # fmt: skip
_DO_NOTHING = (
    "init set_device synchronize empty_cache ipc_collect manual_seed manual_seed_all seed seed_all "
    "set_rng_state set_rng_state_all set_stream reset_peak_memory_stats reset_max_memory_allocated "
    "reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode"
)
_ABOUT_THE_MODEL = (
    "is_bf16_supported get_device_name get_device_capability get_device_properties mem_get_info"
)
_GIVE_ZERO = (
    "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved initial_seed"
)


class _Inert(contextlib.nullcontext[Any]):
    """A stream, an event or a context that selects one. There is one queue, so there is nothing to order."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1.0

    def record_event(self, *_: Any) -> "_Inert":
        return self

    synchronize = record = wait = wait_stream = wait_event = record_event


class _CpuGenerators(type):
    real = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return cls.real()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)


class _NoGraphs:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise CannotCapture("an estimate cannot follow CUDA graphs; estimate the step that the graph records")


@contextlib.contextmanager
def pretend_cuda(device: Device, ledger: Ledger) -> Iterator[list[str]]:
    """Answer as a machine with one `device` would, and list the questions that another GPU answers otherwise.

    For a CPU target, CUDA is said to be unavailable, but code that uses it anyway still works.
    """
    major, minor = _CAPABILITIES.get(device.architecture, (8, 0))
    properties = SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        total_memory=device.memory_bytes,
        multi_processor_count=device.units,
        L2_cache_size=device.cache_bytes,
        warp_size=32,
        is_integrated=0,
        memory_bus_width=4096,
        memory_clock_rate=round(device.bytes_per_s / 1.024e6),
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
    )
    answers: dict[str, Any] = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_GIVE_ZERO.split(), 0),
        "is_available": ledger.gpu,
        "device_count": int(ledger.gpu),
        "is_bf16_supported": "bf16" in device.flops_per_s,
        "is_current_stream_capturing": False,
        "get_device_name": device.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (device.memory_bytes, device.memory_bytes),
        "memory_summary": "",
        "memory_stats": defaultdict(int),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
    }
    stand_ins: dict[str, Any] = {name: _giving(answer) for name, answer in answers.items()}
    questions: list[str] = []

    def ask(name: str, *_: Any, **__: Any) -> Any:
        questions.append(name)
        return answers[name]

    stand_ins |= {name: functools.partial(ask, name) for name in _ABOUT_THE_MODEL.split()}
    stand_ins |= dict.fromkeys(
        ("Stream", "Event", "stream", "device", "device_of", "current_stream", "default_stream"), _Inert
    )
    stand_ins |= dict.fromkeys(("graph", "CUDAGraph", "make_graphed_callables"), _NoGraphs)
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"):
        stand_ins[f"{kind}Tensor"] = LegacyType(f"{kind}Tensor", (), {})

    def restore(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            ledger.note(torch.empty(0, dtype=torch.uint8).set_(storage)).on_gpu = ledger.gpu
        return storage

    def autocast_init(self: Any, *args: Any, **kwargs: Any) -> None:
        # The check would end the capture for every GPU because one lacks bfloat16; pricing names that one.
        with mock.patch.object(torch.cuda, "is_bf16_supported", _giving(True)):
            start_autocast(self, *args, **kwargs)

    def set_default_type(kind: Any) -> None:
        name = kind.__name__ if isinstance(kind, type) else str(kind)
        torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
        # Not None, after which torch 2.9's `get_default_device` raises.
        torch.set_default_device("cuda" if isinstance(kind, LegacyType) or ".cuda." in name else "cpu")

    def defined_in(module: Any) -> dict[str, Any]:
        return {name: each for name, each in stand_ins.items() if name in module.__all__}

    start_autocast = torch.autocast.__init__
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.multiple(torch.cuda.memory, **defined_in(torch.cuda.memory)),
        mock.patch.multiple(torch.cuda.random, **defined_in(torch.cuda.random)),
        mock.patch.object(torch, "set_default_tensor_type", set_default_type),
        # Not left to the function mode, as a data loader pins in a thread of its own.
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_giving(0), range_pop=_giving(0), mark=_giving(None)),
        mock.patch.multiple(
            torch.accelerator,
            is_available=_giving(ledger.gpu),
            device_count=_giving(int(ledger.gpu)),
            current_accelerator=_giving(torch.device("cuda") if ledger.gpu else None),
            current_device_index=_giving(0),
            set_device_index=_giving(None),
            synchronize=_giving(None),
            current_stream=lambda *_: SimpleNamespace(is_capturing=_giving(False), synchronize=_giving(None)),
        ),
        mock.patch.object(torch, "Generator", _CpuGenerators("Generator", (), {})),
        mock.patch.object(torch.autocast, "__init__", autocast_init),
        mock.patch.object(torch.serialization, "default_restore_location", restore),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", _giving(None)),
    ):
        yield questions


def _giving(answer: Any) -> Any:
    return lambda *_, **__: answer
