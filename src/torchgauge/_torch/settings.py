"""The global switches that change speed or numerics, across torch's two generations of TF32 flags."""

from typing import Any

import torch

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm"}


def numeric_settings() -> dict[str, str | int | float | bool | None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return {
        # The older `allow_tf32` getters raise once a program has used the newer setters; these never do.
        "tf32_matmul": matmul.fp32_precision == "tf32",
        "tf32_convolution": cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "cpu_matmul_precision": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        "cudnn_benchmark": cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "threads": torch.get_num_threads(),
    }


def uses_tf32(operator: str, x: torch.Tensor) -> bool:
    """Whether that ATen operator rounds `x` to TF32, as cuDNN's do by default."""
    if not x.is_cuda or x.dtype != torch.float32:
        return False
    cudnn: Any = torch.backends.cudnn
    if "convolution" in operator or "cudnn_rnn" in operator:
        return cudnn.enabled and (cudnn.rnn if "rnn" in operator else cudnn.conv).fp32_precision == "tf32"
    return operator in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


def keep_autodiff_subgraphs() -> None:
    torch._C._debug_set_autodiff_subgraph_inlining(False)  # type: ignore[attr-defined]


def half_dtypes(device: str) -> list[str]:
    """The 16-bit types in which this kind of device multiplies matrices without emulation."""
    if device == "cuda":
        return ["bfloat16"] * torch.cuda.is_bf16_supported(including_emulation=False) + ["float16"]
    if device != "cpu":
        return ["bfloat16", "float16"]
    checks = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}
    return [name for name, check in checks.items() if getattr(torch.ops.mkldnn, check, bool)()]
