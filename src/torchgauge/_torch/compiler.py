"""What `torch.compile` has done in this process, and compiling through `autograd.grad`."""

import importlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from torchgauge._torch import nests

_requests = 0


def note_request() -> None:
    """Remember that something was meant to be compiled, so that we can tell if nothing was."""
    global _requests
    _requests += 1


def compile_through_grad(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    import torch._dynamo

    def detached(*args: Any, **kwargs: Any) -> Any:
        # The compiler refuses to return a tensor whose graph `autograd.grad` has consumed.
        return nests.map_tensors(lambda tensor: tensor.detach(), function(*args, **kwargs))

    # Compiled code is cached per code object, and every function that passes here would share this one.
    detached.__code__ = detached.__code__.replace()
    if hasattr(torch._dynamo.config, "trace_autograd_ops"):
        return torch._dynamo.config.patch(trace_autograd_ops=True)(torch.compile(detached, **options))
    return _compile_by_make_fx(detached, options)


def _compile_by_make_fx(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """For a Dynamo that cannot trace `autograd.grad`: record its operators first, then compile those."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graphs: dict[str, Callable[..., Any]] = {}

    def compiled(*args: Any, **kwargs: Any) -> Any:
        key = repr(nests.map_tensors(lambda x: (x.shape, x.dtype, x.device, x.requires_grad), (args, kwargs)))
        tensors = nests.tensors((args, kwargs))

        def of_tensors(*given: torch.Tensor) -> Any:
            # The graph takes bare tensors, since make_fx does not always unpack a nest of them.
            stand_ins = iter(given)
            positional, named = nests.map_tensors(lambda _: next(stand_ins), (args, kwargs))
            return function(*positional, **named)

        if key not in graphs:
            record = make_fx(of_tensors, tracing_mode="fake", _allow_non_fake_inputs=True)
            graphs[key] = torch.compile(record(*tensors), **options)
        with torch.no_grad():
            return graphs[key](*tensors)

    return compiled


def load() -> None:
    importlib.import_module("torch._dynamo")


def is_loaded() -> bool:
    """Whether anything in this process can have been compiled."""
    return "torch._dynamo" in sys.modules


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled code as it was written."""
    return torch.compiler.set_stance("force_eager") if is_loaded() else nullcontext()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if is_loaded() else function


def frames_compiled() -> int:
    """How often Dynamo has started to compile. Cheap, and imports nothing."""
    return (
        _counters().get("frames", Counter())["total"] + _counters().get("stats", Counter())["unique_graphs"]
    )


@dataclass
class Activity:
    """What the compiler did while a `Watch` was running."""

    requested: bool = False
    graphs: int = 0
    cache_hits: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


class Watch(logging.Filter):
    """Collects the compiler's activity. It gives up on a frame with only a log line, so we read those."""

    def __init__(self) -> None:
        super().__init__()
        self._total: Counter[tuple[str, str]] = Counter()
        self._fallbacks: dict[str, None] = {}
        self._places: dict[str, str] = {}

    def __enter__(self) -> Self:
        self._before, self._places_before = _counts(), len(_break_places())
        logging.getLogger("torch._dynamo.convert_frame").addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("torch._dynamo.convert_frame").removeFilter(self)
        self._total += _counts() - self._before
        self._places |= _break_places()[self._places_before :]

    def filter(self, record: logging.LogRecord) -> bool:
        text = str(record.msg)
        if "torch._dynamo hit" in text:
            self._fallbacks["it reached the limit of recompiles"] = None
        elif "WON'T CONVERT" in text:
            self._fallbacks["the compiler raised an error, which was suppressed"] = None
        return True

    def activity(self) -> Activity:
        total = self._total
        reasons = (reason for group, reason in total if group == "graph_break")
        breaks = [_headline(reason) + self._places.get(_headline(reason), "") for reason in reasons]
        return Activity(
            requested=bool(total["torchgauge", "requests"] or total["frames", "total"]),
            graphs=total["stats", "unique_graphs"],
            cache_hits=total["inductor", "fxgraph_cache_hit"] + total["aot_autograd", "autograd_cache_hit"],
            graph_breaks=list(dict.fromkeys(breaks)),
            fallbacks=list(self._fallbacks),
        )


def _counters() -> dict[str, Counter[str]]:
    return getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})


def _counts() -> Counter[tuple[str, str]]:
    counts = Counter({(group, key): n for group, each in _counters().items() for key, n in each.items()})
    counts["torchgauge", "requests"] = _requests
    return counts


def _break_places() -> list[tuple[str, str]]:
    places = []
    for each in getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()):
        frame = each.user_stack[-1] if each.user_stack else None
        place = f" ({os.path.basename(frame.filename)}:{frame.lineno})" if frame else ""
        places.append((_headline(each.reason), place))
    return places


def _headline(reason: str) -> str:
    return reason.strip().partition("\n")[0]
