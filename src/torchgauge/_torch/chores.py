"""What the compiler does once in every process, and a fork server can do once for all of them."""

import inspect
import sys
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch

_CHORES = {
    "hash_sources": ("torch._inductor.codecache", "torch_key"),
    "find_instructions": ("torch._inductor.cpu_vec_isa", "valid_vec_isa_list"),
    "build_patterns": ("torch._inductor.fx_passes.joint_graph", "lazy_init"),
}


def done() -> list[str]:
    """The chores that this process has done, and that a fork could inherit."""
    functions: dict[str, Any] = {
        name: getattr(sys.modules.get(module), function, None) for name, (module, function) in _CHORES.items()
    }
    found = [
        name for name, each in functions.items() if hasattr(each, "cache_info") and each.cache_info().currsize
    ]
    if torch.cuda.is_initialized():  # its patterns are built on the device
        found = [name for name in found if name != "build_patterns"]
    compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("inductor")
    return list(dict.fromkeys(["hash_sources", *found])) if compiled else []


def do(name: str) -> None:
    module, attribute = _CHORES[name]
    function = getattr(sys.modules[module], attribute)
    # Tracing makes hidden progress bars, and tqdm would leave a thread behind to look after them.
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    with mock.patch.object(bars, "monitor_interval", 0) if bars else nullcontext():
        function(*[torch.device("cpu")] * ("input_device" in inspect.signature(function).parameters))
