"""Where a result was measured. It holds no host name, path or environment variable."""

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.base import Labels


class Environment(msgspec.Struct, kw_only=True):
    torchgauge: str
    torch: str
    python: str
    system: str
    cpu: str
    cores: int
    memory_bytes: int
    threads: int
    device: str
    device_name: str
    libraries: dict[str, str] = {}
    settings: Labels = {}

    def changes(self, after: "Environment") -> list[str]:
        """What differs in ways that can change a timing, as `name: before to after`."""
        ours, theirs = self._facts(), after._facts()
        changed = (name for name in ours if name in theirs and ours[name] != theirs[name])
        return [f"{name}: {ours[name]} to {theirs[name]}" for name in changed]

    def _facts(self) -> Labels:
        names = ("torch", "python", "system", "cpu", "cores", "threads", "device_name")
        return {**self.settings, **self.libraries, **{name: getattr(self, name) for name in names}}

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.device_name} ({self.device}), {threads}, torch {self.torch}, Python {self.python}"


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 4096):
        raise InputError(f"threads must be a whole number from 1 to 4096, not {threads!r}")
