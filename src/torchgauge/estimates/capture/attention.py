"""Attention on the pretended GPU, and what a log must know of it beyond the shapes of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from torchgauge._torch import cuda_attention
from torchgauge.estimates.capture.storages import Ledger, Values
from torchgauge.operators.attention import PREFERRED_CUDNN, first_that_runs
from torchgauge.operators.formulas.attention import PLACES
from torchgauge.operators.formulas.calls import short_name
from torchgauge.records.oplog import Call


class AttentionChoices:
    def __init__(self, architecture: str, ledger: Ledger) -> None:
        self._architecture, self._ledger = architecture, ledger
        self._unbatched = cuda_attention.fuses_without_a_batch()
        cuda_attention.efficient_kernel_groups_heads()  # Asked later, it would be logged.
        self._allowed: dict[tuple[Any, ...], tuple[str, ...]] = {}

    def run(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
        dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        """`scaled_dot_product_attention`. The log has a fused kernel if any GPU would use one."""
        unbatched = self._unbatched and query.dim() == key.dim() == value.dim() == 3
        if unbatched:
            query, key, value = query[None], key[None], value[None]
            attn_mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.dim())]
        able = cuda_attention.able(query, key, value, attn_mask, is_causal, enable_gqa)
        allowed = tuple(name for name in cuda_attention.priority() if name in able)
        if not allowed:
            raise RuntimeError("No available kernel. Aborting execution.")
        if "cudnn" in allowed and cuda_attention.has_default_priority():
            allowed = PREFERRED_CUDNN, *allowed
        widest = max(query.shape[-1], value.shape[-1])
        kernels = (
            first_that_runs(allowed, each, _dtype(query), widest) for each in (self._architecture, "hopper")
        )
        kernel = next((each for each in kernels if each != "math"), "math")
        self._allowed[kernel, query.shape[:-1], key.shape[:-1], _dtype(query)] = allowed
        result = cuda_attention.run_kernel(
            kernel, (query, key, value), attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
        return result[0] if unbatched else result

    def has_kernel(self, kernel: str, query: Tensor) -> bool:
        """Whether the device could run that kernel on the query."""
        chosen = first_that_runs([kernel], self._architecture, _dtype(query), query.size(-1))
        return self._ledger.on_gpu(query.offsets() if query.is_nested else query) and chosen == kernel  # type: ignore[attr-defined]

    def details(self) -> dict[str, Callable[[Call, Sequence[Any]], Call]]:
        """By operator, what completes its call, given its real arguments."""
        return {
            f"{'torch_attn' if 'varlen' in name else 'aten'}::{name}": self._with_backends
            if places.offsets is None
            else self._with_density
            for name, places in PLACES.items()
        }

    def _with_backends(self, call: Call, _: Sequence[Any]) -> Call:
        """A backward kernel runs outside the user's `sdpa_kernel`, and follows its forward one."""
        name = short_name(call)
        query, key = call.args[PLACES[name].query :][:2]
        kernel = name.removeprefix("_scaled_dot_product_").partition("_")[0]
        return replace(
            call, backends=self._allowed.get((kernel, query.shape[:-1], key.shape[:-1], query.dtype), ())
        )

    def _with_density(self, call: Call, arguments: Sequence[Any]) -> Call:
        places = PLACES[short_name(call)]
        offsets, longest = arguments[places.offsets :][:2], arguments[places.longest :][:2]
        if any(each is None or self._ledger.note(each).values is Values.ABSENT for each in offsets):
            return call
        queries, keys = (each.diff().to(torch.float64) for each in offsets)
        nominal = len(queries) * longest[0] * longest[1]
        return replace(call, density=float(queries @ keys) / nominal) if nominal else call


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
