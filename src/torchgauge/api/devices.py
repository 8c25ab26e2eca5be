"""`tg.devices` and `tg.calibrate`."""

from torchgauge.estimates import calibrating
from torchgauge.estimates.devices import everything, find
from torchgauge.records.device import CalibrationRecord, DevicesRecord
from torchgauge.workers.launcher import Launcher


def devices(*names: str) -> DevicesRecord:
    """The named devices, or all that `estimate` can price for: built-in GPUs, TOML files and calibrations."""
    found, findings = (list(map(find, names)), []) if names else everything()
    return DevicesRecord(results=found, findings=findings)


def calibrate(
    device: object = "cpu",
    *,
    threads: int | None = None,
    name: str | None = None,
    progress: calibrating.NamedProgress | None = None,
) -> CalibrationRecord:
    """Measure this machine's CPU or GPU, which takes about a minute, and save it as a device.

    Args:
        device: `cpu`, or a CUDA device.
        threads: The CPU thread count that the calibration holds for. The default is torch's own choice.
        name: Save under this name, for use elsewhere, instead of as this machine's own calibration.
        progress: Called with what is being done and the share that is complete.
    """
    with Launcher(threads) as launcher:
        return calibrating.calibrate(
            launcher, launcher.environment(device), name, progress or (lambda *_: None)
        )
