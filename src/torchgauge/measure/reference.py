"""Fixed kernels, timed between blocks, that say how fast the machine was when a result was saved."""

import time
from collections.abc import Callable

import torch

from torchgauge.measure import steadying
from torchgauge.workers import machine


class Reference:
    """One kernel for each thing that neighbours on a shared machine take away.

    Saved results are compared through these times, so a kernel that changes must change its name.
    """

    def __init__(self, device_name: str) -> None:
        self._device = device = machine.find_device(device_name)
        self._placement = steadying.ThreadPlacement()
        side, length = (256, 2**21) if device.type == "cpu" else (2048, 2**25)
        left, right, product = (torch.rand(side, side, device=device) for _ in range(3))
        source, target = (torch.rand(length, device=device) for _ in range(2))
        small = torch.ones(4, device=device)

        def dispatch() -> None:
            for _ in range(300):
                torch.add(small, small)

        self._kernels: dict[str, Callable[[], object]] = {
            "compute": lambda: torch.mm(left, right, out=product),
            "memory": lambda: torch.neg(source, out=target),
            "dispatch": dispatch,
        }
        self.times()

    def finish(self) -> None:
        """There is nothing to clean up."""

    def times(self, cpu: int | None = None) -> dict[str, float]:
        self._placement.go_home(cpu)
        return {name: [self._time(kernel), self._time(kernel)][1] for name, kernel in self._kernels.items()}

    def _time(self, kernel: Callable[[], object]) -> float:
        start = time.perf_counter()
        kernel()
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return round(time.perf_counter() - start, 7)
