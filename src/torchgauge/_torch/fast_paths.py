"""The inference kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, spelled out.

Each is one operator to the dispatcher, and runs the operators below inside it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchgauge._torch.fakes import Operator

aten = torch.ops.aten
safe_softmax = aten._safe_softmax  # what attention runs when it has no fast path


def fast_path_routes(gpu: bool) -> dict[Operator, Callable[..., Any]]:
    def attention(
        x: Tensor, _key: Tensor, _value: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor,
        out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True,
        average: bool = True, mask_type: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        batch, length, _ = x.shape
        parts = (
            functional.linear(x, in_weight, in_bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        )
        weights = None
        if gpu and not need_weights:
            mask = mask.view(batch, 1, 1, length) if mask is not None and mask_type == 1 else mask
            mixed = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask)
        else:
            parts = parts.contiguous()
            weights = (parts[0] @ parts[1].transpose(-1, -2)).softmax(-1)
            mixed = weights @ parts[2]
            weights = (weights.mean(1) if average else weights) if need_weights else None
        del parts
        return functional.linear(mixed.transpose(1, 2).reshape(x.shape), out_weight, out_bias), weights

    def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
        projections, (gelu, norm_first, eps), norms, dense = args[:4], args[4:7], args[7:11], args[11:15]
        mask, mask_type = (*args[15:], None, None)[:2]

        def norm(rows: Tensor, index: int) -> Tensor:
            return functional.layer_norm(rows, (width,), norms[2 * index], norms[2 * index + 1], eps)

        y = norm(x, 0) if norm_first else x
        x = attention(y, y, y, width, heads, *projections, mask, False, True, mask_type)[0].add_(x)  # type: ignore[call-arg]
        x = x if norm_first else norm(x, 0)
        y = functional.linear(norm(x, 1) if norm_first else x, *dense[:2])
        y = functional.linear(aten.gelu_(y) if gelu else y.relu_(), *dense[2:]).add_(x)
        return y if norm_first else norm(y, 1)

    return {
        aten._native_multi_head_attention.default: attention,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
    }
