"""The choices that torch makes differently for CUDA tensors, made again for tensors on the pretended GPU.

Each function stands for a composite operator, and returns `NotImplemented` to leave the call to torch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgauge._torch.fakes import Operator, composite_kernel
from torchgauge._torch.overrides import below_autograd

aten = torch.ops.aten
cudnn_rnn = aten._cudnn_rnn


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else NotImplemented


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    momentum, eps, cudnn = rest
    if not cudnn or weight is None or bias is None or weight.dtype != torch.float32 or x.dim() < 3:
        return NotImplemented
    if x.dtype == torch.bfloat16 or not x.numel() or x.shape[0] > (880_801 if training else 65_535):
        return NotImplemented
    last = x.dim() == 4 and x.stride(1) == 1 and x.shape[1] > 1
    x = x.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    return aten.cudnn_batch_norm(x, weight, bias, mean, var, training, momentum, eps)[0]


def _group_norm(x: Tensor, *args: Any) -> Any:
    """CUDA's kernel has no version for channels last."""
    return NotImplemented if x.is_contiguous() else aten.group_norm(x.contiguous(), *args)


def _one_hot(labels: Tensor, num_classes: int = -1) -> Any:
    """CUDA leaves the check of the labels to the kernel, so the host does not read them."""
    if num_classes < 1 or labels.dtype != torch.int64:
        return NotImplemented
    return labels.new_zeros((*labels.shape, num_classes)).scatter_(-1, labels.unsqueeze(-1), 1)


def _softmax(kernel: Any) -> Callable[..., Any]:
    def run(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return kernel(x, dim, True) if x.dtype == torch.float16 and dtype == torch.float32 else NotImplemented

    return run


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
        with below_autograd():
            result, scale = aten._fused_rms_norm(x, shape, weight, eps)
        ctx.save_for_backward(x, scale, weight)
        ctx.shape, ctx.eps = shape, eps
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, scale, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        if torch.is_grad_enabled():  # The fused kernel has no derivative, so CUDA too spells this out.
            dims = list(range(-len(ctx.shape), 0))
            scale = (x.square().mean(dims, keepdim=True) + (ctx.eps or 0.0)).rsqrt()
            normal, pulled = x * scale, grads[0] if weight is None else grads[0] * weight
            for_x = (pulled - normal * (pulled * normal).mean(dims, keepdim=True)) * scale
            return for_x, None, (grads[0] * normal).sum_to_size(ctx.shape) if wanted[1] else None, None
        for_x, for_weight = aten._fused_rms_norm_backward(grads[0], x, ctx.shape, scale, weight, wanted)
        return for_x, None, for_weight, None


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return NotImplemented
    return _FusedRmsNorm.apply(x.contiguous(), shape, weight, eps)


def _recurrent(mode: int, packed: bool) -> Callable[..., Any]:
    def run(x: Tensor, *args: Any) -> Any:
        if not torch.backends.cudnn.enabled:
            return NotImplemented
        sizes, batch_first = (args[0].tolist(), False) if packed else ([], args[-1])
        states, weights, _, layers, dropout, train, both_ways = args[packed : packed + 7]
        state, cell = states if mode == 2 else (states, None)
        hidden = (state if cell is None else cell).shape[-1]
        results = cudnn_rnn(
            x,
            weights,
            len(weights) // state.shape[0],
            None,
            state,
            cell,
            mode,
            hidden,
            state.shape[-1] * (state.shape[-1] != hidden),
            layers,
            batch_first,
            dropout,
            train,
            both_ways,
            sizes,
            None,
        )
        return results[: 3 if mode == 2 else 2]

    return run


def _cell(kernel: Any) -> Callable[..., Any]:
    def run(x: Tensor, states: Any, for_x: Tensor, for_state: Tensor, *biases: Any) -> Any:
        if isinstance(states, Tensor):
            return kernel(x @ for_x.t(), states @ for_state.t(), states, *biases)[0]
        return kernel(x @ for_x.t(), states[0] @ for_state.t(), states[1], *biases)[:2]

    return run


def _softmax_backward(run: Callable[..., Any], grad: Tensor, output: Tensor, *rest: Any) -> Any:
    return run(grad * output, output, *rest)


def _efficient_attention_backward(run: Callable[..., Any], grad: Tensor, *rest: Any) -> Any:
    """The kernel reads a dense gradient, and in float32 is also given each row's sum."""
    grad, out = grad.transpose(1, 2).contiguous().transpose(1, 2), rest[4]
    if grad.dtype == torch.float32:
        (grad * out).sum(-1)
    return run(grad, *rest)


def cuda_preludes(on_gpu: Callable[[object], bool]) -> dict[Operator, Callable[..., Any]]:
    """Operators whose CUDA version calls others before it launches its own kernel."""
    running: set[Operator] = set()

    def route(operator: Operator, prelude: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if operator in running or not on_gpu(args[0]):
            return NotImplemented
        running.add(operator)
        try:
            return prelude(functools.partial(operator, **kwargs), *args)
        finally:
            running.remove(operator)

    preludes: dict[Operator, Callable[..., Any]] = {
        aten._softmax_backward_data.default: _softmax_backward,
        aten._scaled_dot_product_efficient_attention_backward.default: _efficient_attention_backward,
    }
    return {operator: functools.partial(route, operator, prelude) for operator, prelude in preludes.items()}


def cuda_routes(
    on_gpu: Callable[[object], bool], attention: Callable[..., Tensor]
) -> dict[Operator, Callable[..., Any]]:
    choices: dict[Operator, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: attention,
        aten.group_norm.default: _group_norm,
        aten.one_hot.default: _one_hot,
        aten.dropout.default: _dropout,
        aten.batch_norm.default: _batch_norm,
        aten.lstm_cell.default: _cell(aten._thnn_fused_lstm_cell),
        aten.gru_cell.default: _cell(aten._thnn_fused_gru_cell),
        aten.softmax.int: _softmax(aten._softmax),
        aten.log_softmax.int: _softmax(aten._log_softmax),
    }
    if hasattr(aten, "_fused_rms_norm_backward"):
        choices[aten.rms_norm.default] = _rms_norm
    for mode, packet in enumerate((aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)):
        choices |= {packet.input: _recurrent(mode, False), packet.data: _recurrent(mode, True)}

    def route(operator: Operator, choose: Callable[..., Any]) -> Callable[..., Any]:
        otherwise: Any = composite_kernel(operator)

        def run(*args: Any, **kwargs: Any) -> Any:
            result = choose(*args, **kwargs) if on_gpu(args[0]) else NotImplemented
            return otherwise(*args, **kwargs) if result is NotImplemented else result

        return run

    return {operator: route(operator, choose) for operator, choose in choices.items()}
