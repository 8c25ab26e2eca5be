"""Which way of running PyTorch code is fastest, why, and what it will cost on another machine.

Names are imported on first use, so that `import torchgauge` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgauge.errors import InputError as InputError
    from torchgauge.records.files import load as load
    from torchgauge.workloads import Skip as Skip
    from torchgauge.workloads import Step as Step
    from torchgauge.workloads import workload as workload

__version__ = "0.1.0"

_EXPORTS = {
    "InputError": "errors",
    "Skip": "workloads",
    "Step": "workloads",
    "load": "records.files",
    "workload": "workloads",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'torchgauge' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"torchgauge.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
