"""Whether another program uses the GPUs that are being timed, and whether they are throttled, from NVML."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torchgauge.measure.measurements import Load

# NVML's bits for why the clocks are held down.
_REASONS = {
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "its power supply",
}
_SLOWED = 0.9
# Utilisation is an average over as much as the last second, which would include our own work.
_SETTLING_S = 1.0


class Monitor:
    """Says nothing where there is no NVIDIA driver, or it will not tell."""

    def __init__(self, uuids: Iterable[str]) -> None:
        self._handles: list[Any] = []
        self._samples, self._slowed = 0, list[tuple[float, int]]()
        if uuids := list(uuids):
            try:
                import pynvml
            except ImportError:  # installed beside a GPU machine's own packages, without dependencies
                return
            self._nvml = pynvml
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{each}") for each in uuids]

    def sample(self) -> None:
        """Call this just after work on the device."""
        for handle in self._handles:
            nvml = self._nvml
            with suppress(nvml.NVMLError):
                reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & sum(_REASONS)
                self._samples += 1
                if reasons:
                    share = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
                    share /= nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
                    self._slowed += [(share, reasons)] * (share < _SLOWED)

    def report(self, load: Load) -> None:
        """Call this once our own processes are idle. Process ids would not do: containers hide them."""
        if self._slowed:
            load.throttled_share = len(self._slowed) / self._samples
            load.clock_share = min(share for share, _ in self._slowed)
            load.throttled_by = sorted(
                {name for bit, name in _REASONS.items() for _, r in self._slowed if r & bit}
            )
        for handle in self._handles:
            with suppress(self._nvml.NVMLError):
                if self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu:
                    time.sleep(_SETTLING_S)
                    busy = self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                    load.others_on_gpu = max(load.others_on_gpu, busy)
