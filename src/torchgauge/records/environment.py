"""Where a result was measured. It holds no host name, path or environment variable."""

import msgspec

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

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.device_name} ({self.device}), {threads}, torch {self.torch}, Python {self.python}"
