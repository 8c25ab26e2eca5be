"""What an estimate borrows from the compiler, so as to follow compiled code without compiling it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torchgauge._torch.fakes import Operator, unwatched

# What Inductor spells out beyond the core ATen set, or never sees because tracing does.
_ALSO_DECOMPOSED = """_batch_norm_no_update _batch_norm_with_update _fused_rms_norm _fused_rms_norm_backward
    _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _softmax addmv
    batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward dist elu gelu grid_sampler_2d hardtanh
    index_select leaky_relu linalg_vector_norm native_batch_norm native_dropout native_group_norm
    native_layer_norm nll_loss2d_backward upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"""


@functools.cache
def decompositions() -> dict[Operator, Callable[..., Any]]:
    """torch's definitions of operators in terms of simpler ones, for those that Inductor spells out."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    names = [name for name in _ALSO_DECOMPOSED.split() if hasattr(torch.ops.aten, name)]
    return {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, n) for n in names])}


@contextlib.contextmanager
def outside_any_capture() -> Iterator[None]:
    with _disable_current_modes(), unwatched(), torch.inference_mode(False), torch.no_grad():
        yield


def posing_as_compiled(
    module: torch.nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> torch.nn.Module:
    """What `torch.compile(module)` returns, with `wrap` in the place of the compiler."""
    return _posing_class()(module, wrap)


@functools.cache
def _posing_class() -> Any:
    class OptimizedModule(torch._dynamo.OptimizedModule):
        def _initialize(self) -> None:
            self.forward = self.dynamo_ctx(self._orig_mod.__call__)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            # torch's warns about global hooks, which a capture has.
            return torch.nn.Module.__call__(self, *args, **kwargs)

    return OptimizedModule


@functools.cache
def disabling_code() -> frozenset[CodeType]:
    """The code of the wrappers that `torch.compiler.disable` puts around a function."""
    return frozenset(torch.compiler.disable(lambda: None, recursive=each).__code__ for each in (True, False))


def is_switched_off() -> bool:
    """Whether compiled code would now run as it was written."""
    off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(off) or torch._dynamo.eval_frame._stance.stance == "force_eager"


def traces_scalars() -> bool:
    return bool(torch._dynamo.config.capture_scalar_outputs)


def traces_gradients() -> bool:
    """Whether `autograd.grad` becomes part of the graph, as `tg.compile` can ask."""
    return bool(getattr(torch._dynamo.config, "trace_autograd_ops", False))


def has_memory_budget() -> bool:
    return torch._functorch.config.activation_memory_budget < 1


def has_static_address(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor).get("_dynamo_static_input_type"))


def on_graph_break(note: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    """Call `note` in the place of `graph_break()`, which does nothing in eager code."""
    return mock.patch.object(torch._dynamo, "graph_break", note)


def dynamo_left_out(note: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Whatever reaches Dynamo without a call of `torch.compile` runs eagerly, and `note` is called."""

    def no_callback(callback: Any) -> None:
        if callback:
            note()

    return mock.patch.object(torch._dynamo.eval_frame, "_callback_from_stance", no_callback)


def modes() -> list[str]:
    """The values that `torch.compile` takes for `mode`."""
    from torch._inductor import list_mode_options

    return list(list_mode_options())
