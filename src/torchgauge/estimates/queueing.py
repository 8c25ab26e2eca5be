"""A GPU and its host, each with a clock: the host queues kernels, and the GPU runs them in order."""

from collections import deque
from collections.abc import Iterable

# The launches that CUDA lets a host get ahead by.
QUEUE_DEPTH = 1024


class LaunchQueue:
    """Starts idle. `host_s` and `device_s` are when each side has finished all that it was given."""

    def __init__(self) -> None:
        self.host_s = self.device_s = 0.0
        self._pending: deque[tuple[float, float]] = deque()
        self._depth = 0.0

    def run(self, events: Iterable[tuple[float, float, float, bool]]) -> list[float]:
        """How much longer each event makes the run.

        An event is the host's seconds, the device's seconds, its launches, and whether the host then waits.
        """
        host, device, depth, pending = self.host_s, self.device_s, self._depth, self._pending
        now, added = max(host, device), []
        for issue, busy, launches, waits in events:
            if launches:
                depth += launches
                while depth > QUEUE_DEPTH and pending:
                    done, count = pending.popleft()
                    host, depth = max(host, done), depth - count
                # The first kernel starts once it is launched, while the host launches the others.
                device = max(max(device, host + issue / launches) + busy, host + issue + busy / launches)
                pending.append((device, launches))
            elif waits:
                host = max(host, device)  # Reading a value back begins only once it exists.
            host += issue
            if waits:
                host = max(host, device)
            later = max(host, device)
            added.append(later - now)
            now = later
        self.host_s, self.device_s, self._depth = host, device, depth
        return added
