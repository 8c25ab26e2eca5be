"""Stand-ins for the parts of `torch.cuda` and `torch.accelerator` that models and training loops call."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.nn.parallel import comm

from torchgauge.estimates.capture.placement import CUDA, LegacyType
from torchgauge.estimates.capture.reads import CannotCapture
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.records.device import Device

_CAPABILITIES = {
    "pascal": (6, 0), "volta": (7, 0), "turing": (7, 5), "ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0),
    "blackwell": (10, 0), "blackwell-rtx": (12, 0), "cdna1": (9, 0), "cdna2": (9, 0), "cdna3": (9, 4),
}  # fmt: skip
# By capability: the threads, and the KiB of shared memory, of a multiprocessor.
_RESOURCES = {
    (6, 0): (2048, 64), (6, 1): (2048, 96), (7, 0): (2048, 96), (7, 5): (1024, 64), (8, 0): (2048, 164),
    (8, 6): (1536, 100), (8, 9): (1536, 100), (12, 0): (1536, 100),
}  # fmt: skip
_CONTEXT_BYTES = 2**29
_DO_NOTHING = (
    "init set_device set_device_index empty_cache empty_host_cache ipc_collect manual_seed manual_seed_all "
    "seed seed_all set_rng_state set_rng_state_all set_stream reset_peak_memory_stats "
    "reset_max_memory_allocated reset_accumulated_memory_stats set_per_process_memory_fraction "
    "set_sync_debug_mode"
)
_GIVE_ZERO = "current_device current_device_index initial_seed get_sync_debug_mode utilization memory_usage"
_GIVE_HELD_BYTES = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


def capability(device: Device) -> tuple[int, int]:
    """Pascal and Ampere also have a chip for graphics, with slower memory or a smaller cache."""
    if device.architecture == "pascal" and device.bytes_per_s < 5e11:
        return 6, 1
    if device.architecture == "ampere" and device.cache_bytes < 2**24:
        return 8, 6
    return _CAPABILITIES.get(device.architecture, (8, 0))


def _properties(device: Device) -> SimpleNamespace:
    major, minor = capability(device)
    threads, shared_kib = _RESOURCES.get((major, minor), (2048, 228))
    return SimpleNamespace(
        name=device.name,
        gcnArchName=device.name,
        uuid="00000000-0000-0000-0000-000000000000",
        major=major,
        minor=minor,
        total_memory=device.usable_bytes,
        multi_processor_count=device.units,
        L2_cache_size=device.cache_bytes,
        warp_size=64 if device.architecture.startswith("cdna") else 32,
        is_integrated=0,
        is_multi_gpu_board=0,
        clock_rate=1_700_000,
        memory_bus_width=4096,
        memory_clock_rate=round(device.bytes_per_s / 1.024e6),
        max_threads_per_block=1024,
        max_threads_per_multi_processor=threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=1024 * (shared_kib - (major >= 8)),
        shared_memory_per_multiprocessor=1024 * shared_kib,
    )


class _Inert(contextlib.nullcontext[Any]):
    """A context that selects a stream or a device. There is one of each."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)


def _queues(wait: Callable[[], object]) -> tuple[type, type]:
    """The classes of streams and events. There is one queue, so only the host has anything to wait for."""

    class PretendEvent(_Inert):
        device, event_id = CUDA, 0
        record = wait = _giving(None)
        query, elapsed_time = _giving(True), _giving(1.0)

        def synchronize(self) -> None:
            wait()

    class PretendStream(_Inert):
        device, device_index, device_type, stream_id, cuda_stream, priority = CUDA, 0, 1, 0, 0, 0
        wait_stream = wait_event = _giving(None)
        query, is_capturing, synchronize = _giving(True), _giving(False), PretendEvent.synchronize

        def record_event(self, event: PretendEvent | None = None) -> PretendEvent:
            return event or PretendEvent()

    return PretendStream, PretendEvent


class _CpuGenerators(type):
    real = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return cls.real()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)


class _NoGraphs:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise CannotCapture("an estimate cannot follow CUDA graphs; estimate the step that the graph records")


def _stand_ins(device: Device, ledger: Ledger, questions: list[str]) -> dict[str, Any]:
    def held_bytes(*_: Any, **__: Any) -> int:
        return sum(note.nbytes for note in list(ledger.live.values()) if note.on_gpu)

    def memory_info(*_: Any, **__: Any) -> tuple[int, int]:
        return max(device.usable_bytes - _CONTEXT_BYTES - held_bytes(), 0), device.usable_bytes

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        if not including_emulation:
            questions.append("is_bf16_supported")
        return ledger.gpu and (including_emulation or capability(device) >= (8, 0))

    def ask(name: str, answer: Callable[[], Any], *_: Any, **__: Any) -> Any:
        questions.append(name)
        return answer()

    about_the_model = {
        "get_device_name": _giving(device.name),
        "get_device_capability": _giving(capability(device)),
        "get_device_properties": _giving(_properties(device)),
        "mem_get_info": memory_info,
        "get_memory_info": memory_info,
    }
    answers: dict[str, Any] = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_GIVE_ZERO.split(), 0),
        "is_available": ledger.gpu,
        "device_count": int(ledger.gpu),
        "current_accelerator": torch.device("cuda") if ledger.gpu else None,
        "is_current_stream_capturing": False,
        "get_per_process_memory_fraction": 1.0,
        "memory_summary": "",
        "memory_snapshot": [],
        "memory_stats": defaultdict(int),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
    }
    kinds = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"
    return {
        **{name: _giving(answer) for name, answer in answers.items()},
        **{name: functools.partial(ask, name, answer) for name, answer in about_the_model.items()},
        **dict.fromkeys(_GIVE_HELD_BYTES.split(), held_bytes),
        **dict.fromkeys(("stream", "StreamContext", "device", "device_of", "device_index"), _Inert),
        **dict.fromkeys(("graph", "CUDAGraph", "make_graphed_callables"), _NoGraphs),
        **{f"{kind}Tensor": LegacyType(f"{kind}Tensor", (), {}) for kind in kinds},
        "is_bf16_supported": is_bf16_supported,
    }


@contextlib.contextmanager
def pretend_cuda(device: Device, ledger: Ledger, wait: Callable[[], object]) -> Iterator[list[str]]:
    """Answer as a machine with one `device` would, and list the questions that another GPU answers otherwise.

    `wait` is called when the code synchronises. For a CPU target, CUDA is said to be unavailable, but code
    that uses it anyway still works.
    """
    questions: list[str] = []
    stream, event = _queues(wait if ledger.gpu else _giving(None))
    stand_ins = _stand_ins(device, ledger, questions) | {
        "Stream": stream,
        "Event": event,
        "synchronize": lambda *_, **__: event().synchronize(),
        **dict.fromkeys(("current_stream", "default_stream"), _giving(stream())),
    }
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    generic = stand_ins | {"get_device_capability": _giving({"supported_dtypes": dtypes})}

    def restore(storage: Any, location: str) -> Any:
        if location.startswith("cuda"):
            ledger.note(torch.empty(0, dtype=torch.uint8).set_(storage)).on_gpu = ledger.gpu
        return storage

    def set_default_type(kind: Any) -> None:
        name = kind.__name__ if isinstance(kind, type) else str(kind)
        torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
        # Not None, after which torch 2.9's `get_default_device` raises.
        torch.set_default_device("cuda" if isinstance(kind, LegacyType) or ".cuda." in name else "cpu")

    def standing_in(module: Any, answers: dict[str, Any]) -> Any:
        return mock.patch.multiple(
            module, **{name: answers[name] for name in module.__all__ if name in answers}
        )

    with (
        standing_in(torch.cuda, stand_ins),
        standing_in(torch.cuda.memory, stand_ins),
        standing_in(torch.cuda.random, stand_ins),
        standing_in(torch.accelerator, generic),
        standing_in(torch.accelerator.memory, generic),
        mock.patch.multiple(torch, Stream=stream, Event=event, set_default_tensor_type=set_default_type),
        # Not left to the function mode, as a data loader pins in a thread of its own.
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_giving(0), range_pop=_giving(0), mark=_giving(None)),
        mock.patch.object(torch, "Generator", _CpuGenerators("Generator", (), {})),
        mock.patch.object(torch.serialization, "default_restore_location", restore),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", _giving(None)),
        # `DataParallel`, on the one GPU
        mock.patch.object(comm, "scatter", lambda tensor, *_, **__: (tensor.cuda(),)),
        mock.patch.object(comm, "gather", lambda tensors, dim=0, *_, **__: torch.cat(tuple(tensors), dim)),
    ):
        yield questions


def _giving(answer: Any) -> Any:
    return lambda *_, **__: answer
