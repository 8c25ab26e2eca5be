"""What `Ragged` needs to know about operators and autograd, and torch does not tell in public."""

from typing import Any

import torch


def inside_custom_function() -> bool:
    """Whether this runs in the `forward` of a `torch.autograd.Function`.

    Only that and inference mode turn off both kinds of differentiation; `no_grad` leaves forward mode on.
    """
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def operator_signatures(name: str) -> list[list[tuple[str, Any]]]:
    """The parameters, as (name, default or None), of each overload of the ATen operator of this name."""
    return [
        [(argument.name, argument.default_value) for argument in schema.arguments]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    ]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes this one to be a view of."""
    return tensor._base
