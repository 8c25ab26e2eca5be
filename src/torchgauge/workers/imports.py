"""What a worker imported and which variables it set: what decides what later workers may inherit."""

import os
import sys
from typing import Any

from torchgauge._torch import chores
from torchgauge.workers.forkserver import Inheritance
from torchgauge.workloads.scripts.reading import is_library

# Slow to import, and harmless to a variant that does not use them. Any other library that only one
# variant imports might patch torch, and must not reach the rest.
_HARMLESS = (
    "torch._dynamo", "torch._inductor.compile_fx", "torch.fx.experimental.symbolic_shapes",
    "torchvision", "timm", "transformers", "transformers.modeling_utils", "torchgauge.ragged",
    "transformers.trainer", "accelerate", "peft", "lightning", "pytorch_lightning",
)  # fmt: skip
_HARMLESS_PARTS = (
    "torch._inductor.",
    "torch._dynamo.",
    "torch._functorch.",
    "torch.fx.",
    "torch.utils.",
    "sympy.",
    "transformers.models.",
)
# These hold a program's own compiled code, or start the GPU's compiler.
_NOT_PARTS = ("torch._inductor.runtime.", "torch._inductor.compile_worker")
_inherited: set[str] = set()
_variables: dict[str, str] = {}


def watch() -> None:
    """Start noting what this process does that its server has not."""
    _inherited.update(sys.modules)
    putenv = os.putenv

    def noting_putenv(name: Any, value: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
            frame = frame.f_back
        if not is_library(frame.f_code.co_filename):
            _variables[os.fsdecode(name)] = os.fsdecode(value)
        putenv(name, value)

    os.putenv = noting_putenv  # type: ignore[assignment]


def report(shared: bool) -> tuple[list[Inheritance], dict[str, str]]:
    """What later workers may inherit, group by group, and the variables that the user's code set.

    `shared` says that every variant runs what this worker has run, so that any library will do.
    """
    new = [name for name in list(sys.modules) if name not in _inherited]
    libraries = [name for name in new if shared and is_library(_file_of(name))]
    parts = [name for name in new if name.startswith(_HARMLESS_PARTS) and not name.startswith(_NOT_PARTS)]
    groups = [
        Inheritance((*(name for name in _HARMLESS if name in new), *libraries)),
        Inheritance(tuple(parts)),
        Inheritance(chores=tuple(chores.done())),
    ]
    return groups, _variables


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
