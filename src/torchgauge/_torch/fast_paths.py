"""The inference kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, spelled out.

Each is one operator to the dispatcher, and runs the operators below inside it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from torchgauge._torch.fakes import Operator

aten = torch.ops.aten
safe_softmax = aten._safe_softmax  # what attention runs when it has no fast path


class FastPaths:
    """`nn.TransformerEncoder` drops a batch's padding. One long sequence stands for its nested tensor."""

    def __init__(self, on_gpu: Callable[[object], bool]) -> None:
        self._on_gpu = on_gpu
        self._lengths: list[int] = []

    def routes(self) -> dict[Operator, Callable[..., Any]]:
        return {
            aten._native_multi_head_attention.default: self._attention,
            aten._transformer_encoder_layer_fwd.default: self._encoder_layer,
        }

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        to_padded = Tensor.to_padded_tensor

        def unpack(rows: Tensor, padding: float, size: Any = None) -> Tensor:
            if not self._is_packed(rows):
                return to_padded(rows, padding, size)
            self._lengths = []
            return _moved(rows, size)

        with (
            mock.patch.object(torch, "_nested_tensor_from_mask_left_aligned", _left_aligned),
            mock.patch.object(torch, "_nested_tensor_from_mask", self._pack),
            mock.patch.object(Tensor, "to_padded_tensor", unpack),
        ):
            yield

    def _pack(self, padded: Tensor, kept: Tensor, mask_check: bool = True) -> Tensor:
        lengths = kept.sum(1).tolist()
        self._lengths = lengths if any(lengths) else [kept.shape[1]] * len(lengths)
        return _moved(padded, (1, sum(self._lengths), padded.shape[-1]))

    def _is_packed(self, x: Tensor) -> bool:
        return bool(self._lengths) and not x.is_nested and x.shape[:2] == (1, sum(self._lengths))

    def _attention(
        self, x: Tensor, _key: Tensor, _value: Tensor, width: int, heads: int, in_weight: Tensor,
        in_bias: Tensor, out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None,
        need_weights: bool = True, average: bool = True, mask_type: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        (batch, length, _), packed, weights = x.shape, self._is_packed(x), None
        parts = functional.linear(x, in_weight, in_bias).view(batch, length, 3, heads, -1)
        fused = self._on_gpu(x) and not need_weights and width // heads % 8 == 0
        if fused and packed:
            mixed = self._packed_attention(*parts.unbind(2))
        elif fused and mask is None:
            mixed = aten.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4).unbind()).transpose(1, 2)
        else:
            if packed:
                parts = _moved(parts, (3, len(self._lengths), heads, max(self._lengths), width // heads))
            else:
                parts = parts.permute(2, 0, 3, 1, 4).contiguous()
            weights = (parts[0] @ parts[1].transpose(-1, -2)).softmax(-1)
            mixed = (weights @ parts[2]).transpose(1, 2)
            mixed = _moved(mixed, x.shape) if packed else mixed
            weights = (weights.mean(1) if average else weights) if need_weights else None
        del parts
        return functional.linear(mixed.reshape(x.shape), out_weight, out_bias), weights

    def _packed_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ends = torch.tensor([0, *itertools.accumulate(self._lengths)], dtype=torch.int32)
        sizes = ends, ends, max(self._lengths), max(self._lengths)
        if query.element_size() == 2:
            return aten._flash_attention_forward(query[0], key[0], value[0], *sizes, 0.0, False, False)[0]
        return aten._efficient_attention_forward(query, key, value, None, *sizes, 0.0, 0)[0]

    def _encoder_layer(self, x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
        projections, (gelu, norm_first, eps), norms, dense = args[:4], args[4:7], args[7:11], args[11:15]
        mask, mask_type = (*args[15:], None, None)[:2]

        def norm(rows: Tensor, index: int) -> Tensor:
            return functional.layer_norm(rows, (width,), norms[2 * index], norms[2 * index + 1], eps)

        def widen(rows: Tensor) -> Tensor:
            if self._on_gpu(rows):  # cuBLAS applies the activation as it writes.
                wide = aten._addmm_activation(dense[1], rows.flatten(0, 1), dense[0].t(), use_gelu=gelu)
                return wide.unflatten(0, rows.shape[:2])
            wide = functional.linear(rows, *dense[:2])
            return aten.gelu_(wide) if gelu else wide.relu_()

        y = norm(x, 0) if norm_first else x
        x = self._attention(y, y, y, width, heads, *projections, mask, False, True, mask_type)[0].add_(x)  # type: ignore[call-arg]
        x = x if norm_first else norm(x, 0)
        y = functional.linear(widen(norm(x, 1) if norm_first else x), *dense[2:]).add_(x)
        return y if norm_first else norm(y, 1)


def _left_aligned(_: Tensor, kept: Tensor) -> bool:
    """A mask whose values are absent reads as zeros, and the batch then keeps its padding."""
    lengths, gaps = torch.stack([kept.sum(1), (kept[:, 1:] > kept[:, :-1]).sum(1)]).tolist()
    return any(lengths) and not any(gaps)


def _moved(source: Tensor, shape: Any) -> Tensor:
    """Stands for the one kernel that adds or removes padding."""
    return source[(slice(1),) * source.dim()].view(()).expand(shape).contiguous()
