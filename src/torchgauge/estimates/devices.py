"""The devices that can be named: built-in GPUs, users' TOML files, and calibrations."""

import functools
import json
import math
import os
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from torchgauge.errors import InputError, unknown
from torchgauge.estimates.hosts import host_speed_from
from torchgauge.records.atomic import write_atomically
from torchgauge.records.device import Device, Machine
from torchgauge.records.environment import Environment
from torchgauge.records.files import home
from torchgauge.records.findings import Code, Finding
from torchgauge.records.links import LinkKind, links_of, links_with

# Raise this when terms change their meaning, so that older calibrations are known to be stale.
MODEL_VERSION = 1
_REQUIRED = {"cpu": ("host.view", "host.module", "host.node", "host.cold", "bytes.cold", "bytes.fresh"),
             "gpu": ("host.view", "host.module", "host.node", "host.operator", "host.launch", "host.tensor",
                     "host.wait", "host.transfer", "fixed.kernel")}  # fmt: skip
_SLOWEST_HOST, _FASTEST_HOST = 0.01, 100

_Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e7)]


class _Datasheet(msgspec.Struct, forbid_unknown_fields=True):
    """A user's TOML file. With `like`, it needs only what differs from that GPU."""

    name: str | None = None
    like: str | None = None
    memory_gb: _Positive | None = None
    usable_gb: _Positive | None = None
    mem_bw_gbs: _Positive | None = None
    fp32_tflops: _Positive | None = None
    tf32_tflops: _Positive | None = None
    fp16_tflops: _Positive | None = None
    bf16_tflops: _Positive | None = None
    fp8_tflops: _Positive | None = None
    fp64_tflops: _Positive | None = None
    sm_count: Annotated[int, msgspec.Meta(ge=1, le=100_000)] | None = None
    l2_mb: _Positive | None = None
    link: LinkKind | None = None
    link_gbs: _Positive | None = None
    network_gbps: _Positive | None = None


class _Shipped(msgspec.Struct):
    typical: dict[str, float]
    devices: list[Device]


class _Calibration(msgspec.Struct):
    model: int
    device: Device


@functools.cache
def _shipped() -> _Shipped:
    return msgspec.json.decode(
        (resources.files("torchgauge.estimates") / "data" / "gpus.json").read_bytes(), type=_Shipped
    )


def built_in() -> dict[str, Device]:
    return {device.key: device for device in _shipped().devices}


def typical_coefficients() -> dict[str, float]:
    """What the fit expects of a GPU that it knows nothing about."""
    return dict(_shipped().typical)


def folder() -> Path:
    return home() / "devices"


def _files() -> dict[str, Path]:
    paths = sorted(folder().iterdir()) if folder().is_dir() else []
    return {path.stem.lower(): path for path in paths if path.suffix.lower() in (".json", ".toml")}


def find(name: str) -> Device:
    """A device by its key, or from the path of a `.toml` or `.json` file."""
    if name.lower().endswith((".toml", ".json")) or os.sep in name:
        return read(Path(name).expanduser())
    key = re.sub(r"[\s_]+", "-", name.strip().lower())
    for spelling in (name.lower(), key):
        if spelling in _files():
            return read(_files()[spelling])
    known = built_in()
    if key in known:
        return known[key]
    if key in ("cpu", "cuda"):
        raise InputError(
            f"{key} stands for this machine's calibration, which `torchgauge devices` lists once made"
        )
    squeezed = re.sub(r"nvidia|geforce|tesla|amd|-", "", key)
    if squeezed and (family := [each for each in (*known, *_files()) if squeezed in each.replace("-", "")]):
        raise InputError(f"unknown device {name!r}: did you mean {' or '.join(family)}?")
    raise unknown("device", key, ["cpu", *known, *_files()])


def with_host_speed(device: Device, factor: float) -> Device:
    """A GPU in a host that is `factor` times as fast as the built-in one. A CPU is its own host."""
    if not _SLOWEST_HOST <= factor <= _FASTEST_HOST:
        raise InputError(
            f"a host's speed must be from {_SLOWEST_HOST} to {_FASTEST_HOST}, not {factor}: "
            "1 is a recent Xeon server, and 0.5 takes twice as long"
        )
    return replace(device, host_speed=float(factor)) if device.backend == "gpu" else device


def measured_host_speed(name: str) -> float:
    """The speed of the host on which the calibration of that name, or in that file, was made."""
    if (speed := find(name).host_speed) is None:
        raise InputError(f"{name} has no measured host speed; give a number, or run `torchgauge calibrate`")
    return speed


def everything() -> tuple[list[Device], list[Finding]]:
    """Every device that has a name, and a finding for each file that cannot be read."""
    devices, findings = built_in(), []
    for key, path in _files().items():
        try:
            devices[key] = read(path)
        except InputError as error:
            findings.append(Code.DAMAGED_DEVICE.warning(str(error), "Mend or delete the file."))
    return list(devices.values()), findings


def read(path: Path) -> Device:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if path.suffix.lower() == ".json":
            return _from_calibration(path, msgspec.convert(json.loads(text), _Calibration))
        return _from_datasheet(path, msgspec.convert(tomllib.loads(text), _Datasheet))
    except OSError as error:
        raise InputError(f"cannot read the device file {path}: {error.strerror}") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        fields = (
            f"; its fields are {', '.join(_Datasheet.__struct_fields__)}"
            if "unknown field" in str(error)
            else ""
        )
        again = "; delete it and run `torchgauge calibrate`" if path.suffix.lower() == ".json" else fields
        raise InputError(f"the device file {path} is damaged: {error}{again}") from None


def _from_calibration(path: Path, saved: _Calibration) -> Device:
    device = saved.device
    if saved.model != MODEL_VERSION:
        raise InputError(
            f"the calibration {path} is stale: another torchgauge made it; run `torchgauge calibrate`"
        )
    rates = [device.flops_per_s.get(name, 0.0) for name in ("fp32", "vector")]
    positive = [
        device.memory_bytes,
        device.bytes_per_s,
        device.units,
        device.cache_bytes,
        *device.flops_per_s.values(),
        *(each for each in (device.usable_share, device.host_speed) if each is not None),
    ]
    costs = [
        device.coefficients.get(name, -1.0) for name in (*_REQUIRED[device.backend], *device.coefficients)
    ]
    if not all(0 < value < math.inf for value in positive + rates) or not all(
        0 <= cost < math.inf for cost in costs
    ):
        raise ValueError("a rate or a coefficient is missing or out of range")
    return replace(
        device, key=path.stem.lower(), host_speed=device.host_speed or host_speed_from(device.coefficients)
    )


def _from_datasheet(path: Path, sheet: _Datasheet) -> Device:
    if sheet.like is not None and sheet.like not in built_in():
        raise InputError(
            f"in the device file {path}, `like` names an {unknown('GPU', sheet.like, built_in())}"
        )
    like = built_in().get(sheet.like or "")
    missing = [name for name in ("memory_gb", "mem_bw_gbs", "fp32_tflops") if getattr(sheet, name) is None]
    if like is None and missing:
        raise InputError(
            f'the device file {path} lacks {", ".join(missing)}; add that, or `like = "a built-in GPU"`'
        )
    rates = {
        precision: tflops * 1e12
        for precision in ("fp32", "tf32", "fp16", "bf16", "fp8", "fp64")
        if (tflops := getattr(sheet, f"{precision}_tflops"))
    }
    if "fp32" in rates:
        rates["vector"] = rates["fp32"]
    base = like or Device(
        key="",
        name="",
        backend="gpu",
        memory_bytes=0,
        bytes_per_s=0,
        flops_per_s={},
        units=max(1, min(132, round(rates["fp32"] / 4e11))),
        cache_bytes=6 * 2**20,
        coefficients=typical_coefficients(),
    )
    memory_bytes = round(sheet.memory_gb * 2**30) if sheet.memory_gb else base.memory_bytes
    if sheet.usable_gb and sheet.usable_gb * 2**30 > memory_bytes:
        raise ValueError("usable_gb is more than memory_gb")
    return replace(
        base,
        key=path.stem.lower(),
        name=sheet.name or path.stem,
        memory_bytes=memory_bytes,
        usable_share=sheet.usable_gb * 2**30 / memory_bytes if sheet.usable_gb else base.usable_share,
        bytes_per_s=sheet.mem_bw_gbs * 1e9 if sheet.mem_bw_gbs else base.bytes_per_s,
        flops_per_s=base.flops_per_s | rates,
        units=sheet.sm_count or base.units,
        cache_bytes=math.ceil(sheet.l2_mb * 2**20) if sheet.l2_mb else base.cache_bytes,
        links=links_with(
            links_of(like.name if like else sheet.name or ""), sheet.link, sheet.link_gbs, sheet.network_gbps
        ),
        origin="datasheet",
        evidence=[f"none: efficiencies are those of {like.key if like else 'a typical GPU'}"],
        measured=[],
        assumed=[
            name for name in ("sm_count", "l2_mb", "link") if like is None and getattr(sheet, name) is None
        ],
    )


def machine_of(environment: Environment, date: str = "") -> Machine:
    return Machine(environment.device_name, environment.cores, environment.torch, environment.threads, date)


def local_key(environment: Environment) -> str:
    """The name of this machine's calibration: one per GPU model, and per CPU thread count."""
    if environment.device == "cpu":
        return f"cpu-{environment.threads}t"
    return "local-" + re.sub(r"[^a-z0-9]+", "-", environment.device_name.lower()).strip("-")


def saved_calibration(environment: Environment) -> Device | None:
    path = _files().get(local_key(environment))
    return read(path) if path else None


def staleness(device: Device, environment: Environment) -> str | None:
    """How this machine differs from the one that the calibration was made on."""
    if _outdated(device):
        return "an earlier torchgauge made it"
    now, then = machine_of(environment), device.machine
    for field in ("processor", "cores", "torch"):
        if then is not None and getattr(then, field) != getattr(now, field):
            return (
                f"it was made with {field} {getattr(then, field)}, and this machine has {getattr(now, field)}"
            )
    return None


def calibration_path(key: str) -> Path:
    """Where a calibration of that name goes, with its folder made."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,79}", key) or key.endswith((".json", ".toml")):
        raise InputError(f"a device's name takes lower-case letters, digits and hyphens, not {key!r}")
    if key in ("cpu", "cuda", *built_in()) or (folder() / f"{key}.toml").exists():
        raise InputError(f"{key!r} is already the name of a device; choose another")
    try:
        folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {folder()}: {error.strerror}; set TORCHGAUGE_HOME to another folder"
        ) from None
    return folder() / f"{key}.json"


def save(device: Device) -> Path:
    path = calibration_path(device.key)
    write_atomically(
        path, msgspec.json.format(msgspec.json.encode(_Calibration(MODEL_VERSION, device))) + b"\n"
    )
    return path


def _outdated(device: Device) -> bool:
    """Whether this is a GPU calibration by version 0.1, whose probes timed launches along with kernels."""
    return device.backend == "gpu" and "gap" not in device.coefficients


def up_to_date(device: Device) -> Device:
    """The device to price with. An outdated calibration keeps its sizes, rates and host speed."""
    if not _outdated(device):
        return device
    known = built_in_named(device.name)
    transfer = {"host.transfer": device.coefficients["host.transfer"]}
    return replace(
        device,
        coefficients=(known.coefficients if known else coefficients_at_measured_rates()) | transfer,
        measured=known.measured if known else [],
    )


def built_in_named(name: str) -> Device | None:
    """The built-in GPU that the driver calls `name`."""
    return next((each for each in built_in().values() if each.name == name), None)


def coefficients_at_measured_rates() -> dict[str, float]:
    """A typical GPU's coefficients, for a device whose rates are the best measured and not nominal ones."""
    typical = typical_coefficients()
    best = {
        "tensor": typical["tensor.matmul"],
        "fp32": typical["fp32.matmul"],
        "memory": typical["memory.stream"],
    }
    return {term: value / best.get(term.partition(".")[0], 1.0) for term, value in typical.items()}
