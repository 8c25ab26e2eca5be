"""Which way of running PyTorch code is fastest, why, and what it will cost on another machine.

Names are imported on first use, so that `import torchgauge` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgauge.api.bench import bench as bench
    from torchgauge.api.compare import compare as compare
    from torchgauge.api.devices import calibrate as calibrate
    from torchgauge.api.devices import devices as devices
    from torchgauge.api.diff import diff as diff
    from torchgauge.api.estimate import estimate as estimate
    from torchgauge.api.profile import profile as profile
    from torchgauge.api.profiling import profiling as profiling
    from torchgauge.api.report import report as report
    from torchgauge.api.trace import trace as trace
    from torchgauge.api.tune import tune as tune
    from torchgauge.errors import InputError as InputError
    from torchgauge.modes import compile as compile
    from torchgauge.modes import eager as eager
    from torchgauge.modes import jit_script as jit_script
    from torchgauge.modes import jit_trace as jit_trace
    from torchgauge.operators.declared import formula as formula
    from torchgauge.records.files import load as load
    from torchgauge.workloads import Skip as Skip
    from torchgauge.workloads import Step as Step
    from torchgauge.workloads import workload as workload

__version__ = "0.2.0"

_EXPORTS = {
    "InputError": "errors",
    "Skip": "workloads",
    "Step": "workloads",
    "bench": "api.bench",
    "calibrate": "api.devices",
    "compare": "api.compare",
    "compile": "modes",
    "devices": "api.devices",
    "diff": "api.diff",
    "eager": "modes",
    "estimate": "api.estimate",
    "formula": "operators.declared",
    "jit_script": "modes",
    "jit_trace": "modes",
    "load": "records.files",
    "profile": "api.profile",
    "profiling": "api.profiling",
    "report": "api.report",
    "trace": "api.trace",
    "tune": "api.tune",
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
