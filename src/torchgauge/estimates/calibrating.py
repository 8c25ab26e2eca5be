"""Calibrating this machine in a worker, and finding its calibration again."""

import datetime
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchgauge.errors import InputError
from torchgauge.estimates import devices
from torchgauge.records.atomic import check_writable
from torchgauge.records.device import CalibrationRecord, Device
from torchgauge.records.environment import Environment
from torchgauge.records.failures import shareable
from torchgauge.records.findings import Code, Finding
from torchgauge.workers import remote
from torchgauge.workers.exclusion import machine_to_ourselves
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher

if TYPE_CHECKING:
    from torchgauge.estimates import calibration
else:
    calibration = remote.module("torchgauge.estimates.calibration")

NamedProgress = Callable[[str, float], None]

_PARTS, _MOST_PASSES, _BUDGET_S = 6, 4, 50.0
_NOISY_ERROR = 0.25


def calibrate(
    launcher: Launcher, environment: Environment, name: str | None, progress: NamedProgress
) -> CalibrationRecord:
    with _alone(progress):
        return _calibrate(launcher, environment, name, progress)


def _alone(progress: NamedProgress) -> AbstractContextManager[None]:
    """Two calibrations at once would each measure half a machine, and save that."""
    return machine_to_ourselves(lambda: progress("waiting for another run that is timing this machine", 0.0))


def _calibrate(
    launcher: Launcher, environment: Environment, name: str | None, progress: NamedProgress
) -> CalibrationRecord:
    if environment.device.partition(":")[0] not in ("cpu", "cuda"):
        raise InputError(f"only a CPU or a CUDA device can be calibrated, not {environment.device!r}")
    key, began = name or devices.local_key(environment), time.monotonic()
    check_writable(devices.calibration_path(key))
    doing = f"calibrating {environment.device_name} (about a minute)"
    progress(doing, 0.0)
    with launcher.worker() as worker:
        worker.timeout_s = None
        try:
            probing = worker.host(calibration.Calibration, environment.device, _PARTS).remote
            for done in range(_PARTS * _MOST_PASSES):
                elapsed = time.monotonic() - began
                if done >= _PARTS and elapsed > _BUDGET_S:
                    break
                progress(doing, min(1.0, max(done / _PARTS / _MOST_PASSES, elapsed / _BUDGET_S)))
                probing.measure(done % _PARTS)
            device, probes, errors = probing.finish()
        except WorkerError as error:
            refusal = InputError(f"cannot calibrate {environment.device}: {error.failure.message}")
            refusal.add_note(error.failure.traceback)
            raise refusal from None
    today, threads = datetime.date.today().isoformat(), environment.threads
    device = replace(
        device,
        key=key,
        name=environment.device_name
        + (f", {threads} thread{'s' * (threads > 1)}" if device.backend == "cpu" else ""),
        machine=devices.machine_of(environment, today),
        evidence=[f"{probes:,} operators timed on {today} with torch {environment.torch}"],
    )
    findings = []
    if max(errors["matmul"], errors["convolution"]) > _NOISY_ERROR:
        message = (
            "The cost model fits this calibration poorly, which usually means that the machine was busy."
        )
        findings.append(Code.NOISY.warning(message, "Run `torchgauge calibrate` when it is idle.", errors))
    file = shareable(str(devices.save(device)))
    return CalibrationRecord(
        device=device,
        file=file,
        probes=probes,
        errors=errors,
        elapsed_s=time.monotonic() - began,
        findings=findings,
    )


def local_device(
    launcher: Launcher, environment: Environment, progress: NamedProgress
) -> tuple[Device, list[Finding]]:
    """This machine's calibration, made now if there is none or it is stale."""
    saved = devices.saved_calibration(environment)
    if saved and not devices.staleness(saved, environment):
        return saved, []
    with _alone(progress):
        saved = devices.saved_calibration(environment)  # the run that we waited for may have made it
        stale = saved and devices.staleness(saved, environment)
        if saved and not stale:
            return saved, []
        record = _calibrate(launcher, environment, None, progress)
    if stale:
        message = f"The calibration {record.device.key} was stale ({stale}), and has been made again."
        advice = "To keep another machine's calibration, give its file a name of its own."
        record.findings.append(Code.STALE_CALIBRATION.warning(message, advice))
    return record.device, record.findings
