"""Operators that a graph calls without looking inside, since what they do depends on the sizes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchgauge._torch.tracing import autograd_in_kernel

from .. import dispatch
from ..batch import wrap
from ..products import rows_times
from ..sizes import dim_of
from ..storage import Packed
from ..trial import seed_restored


@torch.library.custom_op("torchgauge::rows_times", mutates_args=())
def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return rows_times(rows, weight, bias).contiguous()


@linear.register_fake
def _(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(rows, weight, bias).contiguous()


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight = ctx.saved_tensors
    of_rows, of_weight, *of_bias = ctx.needs_input_grad
    return (
        linear(grad, weight.T, None) if of_rows else None,
        grad.T @ rows if of_weight else None,
        grad.sum(0) if any(of_bias) else None,
    )


linear.register_autograd(_linear_backward, setup_context=_save_factors)


@contextlib.contextmanager
def _seeded(device: torch.device, seed: Tensor | None) -> Iterator[None]:
    with contextlib.nullcontext() if seed is None else seed_restored(device):
        if seed is not None and device.type == "cpu":
            torch.default_generator.manual_seed(int(seed))
        elif seed is not None:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _attend(operands: list[Tensor], offsets: list[Tensor], seed: Tensor | None, *options: Any) -> Tensor:
    dropout, causal, scale = options
    batches = []
    for rows, own in zip(operands, (*offsets, offsets[1]), strict=True):
        dims = (1, rows.shape[1], dim_of(own.diff().tolist()), rows.shape[2])
        batches.append(wrap(Packed(rows, len(own) - 1, dims, (0, 2)), 0))
    device, grouped = operands[0].device, operands[0].shape[1] != operands[1].shape[1]
    named = {"dropout_p": dropout, "is_causal": causal, "scale": scale, "enable_gqa": grouped}
    with _seeded(device, seed), torch.autocast(device.type, enabled=False):
        return dispatch.call(F.scaled_dot_product_attention, tuple(batches), named)._data.pack((0, 2))


@torch.library.custom_op("torchgauge::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    of_queries: Tensor,
    of_keys: Tensor,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Attention by bucket on (rows, heads, width). Backward runs it again, and `seed` repeats its dropout."""
    operands = [x.detach() for x in (query, key, value)]
    return _attend(operands, [of_queries, of_keys], seed, dropout, causal, scale).contiguous()


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value.shape[2]))


@torch.library.custom_op("torchgauge::attention_backward", mutates_args=())
def _attention_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    of_queries: Tensor,
    of_keys: Tensor,
    seed: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    with autograd_in_kernel():
        operands = [x.detach().requires_grad_() for x in (query, key, value)]
        out = _attend(operands, [of_queries, of_keys], seed, dropout, causal, scale)
        return [part.contiguous() for part in torch.autograd.grad(out, operands, grad)]


@_attention_gradients.register_fake
def _(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:3]]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _attention_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


attention.register_autograd(_attention_backward, setup_context=_save_inputs)
