"""The global switches that change speed or numerics, across torch's two generations of TF32 flags."""

import torch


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


def keep_autodiff_subgraphs() -> None:
    torch._C._debug_set_autodiff_subgraph_inlining(False)  # type: ignore[attr-defined]
