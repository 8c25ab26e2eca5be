"""A range around every call of a module, named by the module's path.

Hooks would do, but compiled code guards on them and `nn.TransformerEncoderLayer` leaves its fast path
for them. So `Module.__call__` is wrapped instead.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchgauge._torch import profiler
from torchgauge.operators.naming import CallSite, ModuleNames
from torchgauge.traces.modules import ANNOTATION_PREFIX


class _Running(threading.local):
    site: CallSite | None = None


@contextmanager
def marking_modules(names: ModuleNames) -> Iterator[None]:
    call, running, site_of = nn.Module.__call__, _Running(), names.site
    compiling = torch.compiler.is_dynamo_compiling
    open_range, close_range = profiler.open_range, profiler.close_range

    def marked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if compiling():
            return call(module, *args, **kwargs)
        site = site_of(module, caller := running.site)
        if not site.name:
            return call(module, *args, **kwargs)
        running.site, handle = site, open_range(ANNOTATION_PREFIX + site.name)
        try:
            return call(module, *args, **kwargs)
        finally:
            close_range(handle)
            running.site = caller

    profiler.hide_from_compiler(marked_call, with_callees=False)
    profiler.hide_from_compiler(ModuleNames.site, with_callees=True)
    with profiler.module_calls_through(marked_call):
        yield
