"""Tensors without memory, and the shapes of what operators would return."""

import functools
import logging
import mmap
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only

Operator = torch._ops.OpOverload
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_RULE = (fake_tensor.UnsupportedOperatorException, NotImplementedError)
unwatched, watched = torch._C.DisableTorchFunction, torch._C._EnableTorchFunction


def unbacked_storage(nbytes: int) -> torch.UntypedStorage:
    """Address space that reads as zeros. No page of it is ever resident, and being read-only it is exempt
    from the system's limit on committed memory."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):  # torch warns that the buffer is not writable
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def schema_of(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def composite_kernel(operator: Operator) -> Callable[..., Any] | None:
    """The C++ kernel that defines the operator in terms of others, if that is what a CPU tensor gets."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    if (
        not torch._C._dispatch_has_kernel(name)
        or not has(name, "CompositeImplicitAutograd")
        or has(name, "CPU")
    ):
        return None
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def spelled_out(operator: Operator) -> Callable[..., Any]:
    """The kernel that every device runs for an operator with a derivative of its own.

    Only for those that do nothing but call other operators: a write to a fake tensor ends the process.
    """
    return functools.partial(operator.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


def spelled_out_routes() -> dict[Operator, Callable[..., Any]]:
    aten = torch.ops.aten
    packets = (
        aten._trilinear, aten.affine_grid_generator, aten.block_diag, aten.conv_tbc, aten.dist, aten.rot90,
        aten.masked_scatter_backward,
    )  # fmt: skip
    operators = (*(each.default for each in packets), aten.linalg_pinv.atol_rtol_tensor)
    return {operator: spelled_out(operator) for operator in operators}


class ShapeOracle:
    """Runs operators on torch's own fake tensors, which know each kernel's output shapes and strides."""

    def __init__(self) -> None:
        # It logs a traceback for every shape error, which the caller reports anyway.
        logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)
        self._mode = fake_tensor.FakeTensorMode()
        self._mode.cache_enabled = False

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        with self._mode:
            args, kwargs = tree_map_only(torch.Tensor, self._twin, (args, kwargs))
            return operator(*args, **kwargs)

    def run_on_meta(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Several times quicker. Where devices differ, meta kernels answer for CUDA."""

        def twin(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty_strided(value.size(), value.stride(), dtype=value.dtype, device="meta")
            return list(map(twin, value)) if isinstance(value, list | tuple) else value

        named = {name: twin(value) for name, value in kwargs.items()}
        if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
            named["device"] = "meta"
        return operator(*twin(args), **named)

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` has wrapped the tensor, which hides its storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
