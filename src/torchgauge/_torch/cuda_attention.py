"""The choice that CUDA makes among attention kernels, after `sdp_utils.cpp`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nested._internal import ops as jagged_ops
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_NAMES = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}


@functools.cache
def efficient_kernel_groups_heads() -> bool:
    """Whether it takes fewer heads of keys than of queries, in which case their gradient has as few."""
    query, key = (torch.empty(1, heads, 8, 8, device="meta") for heads in (2, 1))
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(query, query, key, key, *[query] * 5, 0.0, [True] * 4)[1].shape == key.shape


@functools.cache
def fuses_without_a_batch() -> bool:
    x = torch.zeros(1, 8, 8, device="cpu")
    with torch.nn.attention.sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return torch._fused_sdp_choice(x, x, x) != SDPBackend.MATH.value


def priority() -> tuple[str, ...]:
    """The kernels that are switched on, in the order in which torch tries them."""
    cuda = torch.backends.cuda
    on = {
        "flash": cuda.flash_sdp_enabled(),
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
        "cudnn": cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled(),
    }
    order = (_NAMES.get(number, "") for number in torch._C._get_sdp_priority_order())
    return tuple(name for name in order if on.get(name))


def has_default_priority() -> bool:
    return [number for number in torch._C._get_sdp_priority_order() if number in _NAMES] == list(_NAMES)


def able(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, gqa: bool) -> set[str]:
    """The kernels that take these arguments, on a GPU that has them all."""
    operands = query, key, value
    if not (
        all(each.dim() == 4 and each.numel() and each.stride(-1) == 1 for each in operands)
        and (mask is None or mask.stride(-1) == 1)
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.dtype == key.dtype == value.dtype
    ):
        return {"math"}
    (_, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    same_heads = heads == key_heads == value.shape[1]
    shared = same_heads or (gqa and key_heads == value.shape[1] and not heads % key_heads)
    half = query.dtype in _HALVES and shared
    aligned = all(each.shape[-1] * each.element_size() % 16 == 0 for each in operands)
    plain_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
    takes = {
        "math": True,
        "flash": half
        and mask is None
        and width == value.shape[-1] <= 256
        and not (causal and queries != keys),
        "cudnn": half and aligned and plain_mask and keys > 1,
        "efficient": aligned
        and query.dtype != torch.float64
        and (
            same_heads or ((shared or key_heads == value.shape[1] == 1) and efficient_kernel_groups_heads())
        ),
    }
    return {name for name, can in takes.items() if can}


def run_kernel(
    kernel: str, operands: tuple[Tensor, ...], mask: Tensor | None, dropout: float, causal: bool,
    scale: float | None, gqa: bool,
) -> Tensor:  # fmt: skip
    """One kernel, with the copies that prepare its arguments."""
    query, keys = operands[0], operands[1].shape[-2]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    if kernel == "math":
        return aten._scaled_dot_product_attention_math(
            *operands, mask, dropout, causal, scale=scale, enable_gqa=gqa
        )[0]
    if kernel == "flash":
        if not (missing := -query.shape[-1] % 8):
            return aten._scaled_dot_product_flash_attention(*operands, dropout, causal, scale=scale)[0]
        padded = tuple(aten.constant_pad_nd(each, [0, missing]) for each in operands)
        return run_kernel(kernel, padded, None, dropout, causal, scale, gqa)[..., :-missing]
    trains = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*operands, mask)
    )
    if kernel == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(
            *operands, mask, trains, dropout, causal, scale=scale
        )[0]
    if mask is not None:
        if any(step % 8 for step in mask.stride()[:-1]):
            mask = aten.constant_pad_nd(mask, [0, 8 - keys % 8])[..., :keys]
        mask = mask.expand(*query.shape[:3], keys)
    return aten._scaled_dot_product_efficient_attention(
        *operands, mask, trains, dropout, causal, scale=scale
    )[0]


@contextlib.contextmanager
def answering_for_kernels(runs: Callable[[str, Tensor], bool]) -> Iterator[None]:
    """Answer `can_use_flash_attention` and its kin, on which jagged tensors and causal biases choose.

    `runs` says whether the device has a kernel for a query.
    """

    def can_use(kernel: str, params: Any, _debug: bool = False) -> bool:
        query = params.query
        if kernel not in priority() or not runs(kernel, query):
            return False
        if query.is_nested:  # The caller checks its shapes.
            return query.dtype in _HALVES or (kernel == "efficient" and query.dtype == torch.float32)
        return kernel in able(
            query, params.key, params.value, params.attn_mask, params.is_causal, params.enable_gqa
        )

    def jagged(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        operands = query, key, value
        if (
            all(each.is_nested and each.dim() == 4 and each._ragged_idx == 2 for each in operands)
            and attn_mask is None
            and jagged_sdpa._select_sdp_backend(*operands, None, 0.0, False, False) == SDPBackend.MATH
        ):
            return _padded_attention(query, key, value, *args, **kwargs)
        return jagged_sdpa.jagged_scaled_dot_product_attention(*operands, attn_mask, *args, **kwargs)

    questions = {"flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
    answers = {
        f"_can_use_{name}_attention": functools.partial(can_use, kernel) for kernel, name in questions.items()
    }
    with (
        mock.patch.multiple(torch._C, **answers),  # type: ignore[call-overload]
        mock.patch.object(jagged_ops, "jagged_scaled_dot_product_attention", jagged),
    ):
        yield


def _padded_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Without a fused kernel, torch's products pad every sequence to the longest."""

    def items(batch: Any) -> tuple[Tensor, ...]:
        return batch.transpose(1, 2).values().split(batch.offsets().diff().tolist())

    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    padded = [pad(list(items(each))).transpose(1, 2) for each in (query, key, value)]
    mixed = aten._scaled_dot_product_attention_math(*padded, None, kwargs.get("dropout_p", (*args, 0.0)[0]))[
        0
    ]
    rows = [
        item[: len(each)] for item, each in zip(mixed.transpose(1, 2).unbind(), items(query), strict=True)
    ]
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows), query.offsets()).transpose(1, 2)
