"""CUDA's autocast for tensors that are really on the CPU.

The lists follow `ATen/autocast_mode.h`; a test compares them with the installed torch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchgauge._torch import overrides
from torchgauge._torch.fakes import Operator, is_view, unwatched
from torchgauge.estimates.capture.calls import facts_of, in_order, tensors_in
from torchgauge.estimates.capture.storages import Ledger

POLICIES = {
    "lower": """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
        convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
        chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
        rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
        _cudnn_rnn""",
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
        layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
        smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
        logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d
        upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm""",
    "float32_result": "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum",
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
}


class _Caster:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def kernel(self, operator: Operator, policy: str, /, *args: Any, **kwargs: Any) -> Any:
        with overrides.below_autocast():
            with unwatched():
                args, kwargs = self._cast_arguments(
                    operator, policy, torch.get_autocast_dtype("cuda"), args, kwargs
                )
            return operator(*args, **kwargs)

    def _cast_arguments(
        self, operator: Operator, policy: str, lower: torch.dtype, args: Any, kwargs: Any
    ) -> Any:
        if policy == "float32_result":
            facts = facts_of(operator)
            named = dict(zip(dict(facts.defaults), in_order(facts, args, kwargs), strict=True))
            if self._eligible(args[0]) and named["dtype"] is None:
                return args[:1], {name: named[name] for name in list(named)[1:]} | {"dtype": torch.float32}
            return args, kwargs
        dtype = lower if policy == "lower" else torch.float32
        if policy == "widest" and all(
            each.dtype == lower for each in tensors_in(args) if self._eligible(each)
        ):
            dtype = lower
        cached = (
            policy == "lower" and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        )
        return self._cast(args, dtype, cached), {
            name: self._cast(each, dtype, cached) for name, each in kwargs.items()
        }

    def _eligible(self, value: Any) -> bool:
        return self._ledger.on_gpu(value) and value.is_floating_point() and value.dtype != torch.float64

    def _cast(self, value: Any, dtype: torch.dtype, cached: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype, cached) for item in value]
        if not self._eligible(value) or value.dtype == dtype:
            return value
        weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
        if not (cached and weight):
            return value.to(dtype)
        if id(value) not in self.cache:
            self.cache[id(value)] = value, value.to(dtype)
        return self.cache[id(value)][1]


def _listed() -> Iterator[tuple[Operator, str]]:
    for policy, names in POLICIES.items():
        for name in names.split():
            packet = getattr(torch.ops.aten, name)
            for overload in packet.overloads():
                if overrides.cuda_autocasts(operator := getattr(packet, overload)):
                    yield operator, policy


@contextlib.contextmanager
def cuda_autocast(ledger: Ledger) -> Iterator[None]:
    """Make `torch.autocast("cuda")` cast the tensors that the ledger has on the GPU."""
    caster, clear = _Caster(ledger), torch.clear_autocast_cache
    kernels: dict[Operator, Callable[..., Any]] = {
        operator: functools.partial(caster.kernel, operator, policy) for operator, policy in _listed()
    }

    def clear_caches() -> None:
        caster.cache.clear()
        clear()

    with (
        overrides.kernels("AutocastCUDA", kernels),
        overrides.cuda_autocast_for_all_tensors(),
        mock.patch.object(torch, "clear_autocast_cache", clear_caches),
    ):
        yield
