"""The device and threads that a worker runs on, and the description of both."""

import importlib.metadata
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchgauge import __version__
from torchgauge._torch.settings import numeric_settings
from torchgauge.errors import InputError, unknown
from torchgauge.records.environment import Environment
from torchgauge.workers import imports, torchrun

_LIBRARIES = ("numpy", "timm", "torchvision", "transformers", "triton")


def prepare(search_path: list[str], threads: int | None) -> None:
    """Make a new worker find the modules that its parent finds."""
    sys.path += [folder for folder in search_path if folder not in sys.path]
    imports.watch()
    if threads is not None:
        torch.set_num_threads(threads)


def find_device(name: str) -> torch.device:
    """The device called `name`, made current, if this machine has it."""
    accelerator = torch.accelerator.current_accelerator() if name != "cpu" else None
    count = torch.accelerator.device_count() if accelerator else 0
    present = ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", name, present) from None
    if device.type != "cpu":
        if device.index is None and torchrun.place():
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % max(count, 1))
        if f"{device.type}:{device.index or 0}" not in present:
            raise InputError(f"device {name!r} is not available; this machine has {', '.join(present)}")
        if device.index is not None:
            torch.accelerator.set_device_index(device.index)
    return device


def use_gpu() -> None:
    """Start the driver, which fails in a fork of a process that has."""
    torch.cuda.init()


def devices_in_use(device: torch.device) -> list[torch.device]:
    """The accelerators to wait for: the chosen one, and any GPU that the workload picked by itself."""
    used = [] if device.type == "cpu" else [device]
    if torch.cuda.is_initialized():
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        used = [gpu for gpu in gpus if torch.cuda.memory_reserved(gpu)] or used
    elif not used and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        used = [torch.device("mps")]
    return used


def environment(device_name: str) -> Environment:
    device = find_device(device_name)
    libraries = {}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            libraries[name] = importlib.metadata.version(name)
    model = _processor()
    if device.type != "cpu":
        name_of = getattr(torch.get_device_module(device), "get_device_name", None)
        model = name_of(device) if name_of else device.type
        libraries |= {name: found for name in ("cuda", "hip") if (found := getattr(torch.version, name))}
        if device.type == "cuda":
            libraries["cudnn"] = str(torch.backends.cudnn.version())
    return Environment(
        torchgauge=__version__,
        torch=str(torch.__version__),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=_processor(),
        cores=psutil.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        threads=torch.get_num_threads(),
        device=str(device),
        device_name=model,
        libraries=libraries,
        settings=numeric_settings(),
    )


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
