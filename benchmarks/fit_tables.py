"""The public GPU specifications and operator tables, as devices and as observations for the fit."""

import random
from collections import defaultdict

from estimate_published import table
from fit_recorded import kernel_terms

from torchgauge.estimates.fitting import Observation
from torchgauge.operators.formulas import work_of
from torchgauge.records.device import Device, visible_bytes
from torchgauge.records.oplog import Call, TensorSpec

# Cells that the table leaves empty, from the vendors' published figures as we recall them. Devices list these
# as assumed. The V100 SXM2 was sold with 16 and with 32 GB.
ASSUMED = {
    "v100-sxm": {"memory_gb": 16},
    "l40s": {"l2_mb": 96},
    "h100-pcie": {"sm_count": 114, "l2_mb": 50},
    "b200": {"sm_count": 148, "l2_mb": 126, "fp32_tflops": 75, "tf32_tflops": 1125},
    "rtx-pro-6000": {"tf32_tflops": 233.9},
    "mi100": {"bf16_tflops": 92.3},
    "mi210": {"l2_mb": 8},
    "mi250-gcd": {"l2_mb": 8},
    "mi300x": {"sm_count": 304, "l2_mb": 256},
}
# The table gives the Server Edition the bandwidth of the workstation card.
CORRECTED = {"rtx-pro-6000": {"mem_bw_gbs": 1597}}
# GPUs that the table lacks. Every figure is as we recall the vendor's, so devices list them all as assumed.
ADDED_COLUMNS = """gpu name architecture sm_count memory_gb mem_bw_gbs l2_mb
    fp32_tflops tf32_tflops fp16_tflops bf16_tflops"""
ADDED = (
    ("a10g", "NVIDIA A10G", "ampere", 80, 24, 600, 6, 35, 35, 70, 70),
    ("rtx-a6000", "NVIDIA RTX A6000", "ampere", 84, 48, 768, 6, 38.7, 77.4, 154.8, 154.8),
    ("rtx-6000-ada", "NVIDIA RTX 6000 Ada Generation", "ada", 142, 48, 960, 96, 91.1, 182.1, 364.2, 364.2),
    ("h100-nvl", "NVIDIA H100 NVL", "hopper", 132, 94, 3900, 50, 60, 417.5, 835.5, 835.5),
    ("gh200", "NVIDIA GH200 480GB", "hopper", 132, 96, 4000, 50, 66.9, 494.7, 989.4, 989.4),
)
# The total that torch reports, where we know it. Others get `visible_bytes`, two of them with ECC.
SEEN_BYTES = {"t4": 14.56 * 2**30, "l4": 22.03 * 2**30, "l40s": 44.4 * 2**30, "a40": 44.4 * 2**30,
              "h100-sxm": 85_017_493_504, "h200-sxm": 150_109_880_320}  # fmt: skip
WITH_ECC = ("p4", "a10g")
# The float64 rate of matrix products over the float32 vector rate; graphics parts have 1/64.
FP64 = {"p4": 1 / 32, "t4": 1 / 32, "p100": 0.5, "v100": 0.5, "a100": 1, "h100": 1, "h200": 1, "gh200": 1,
        "b200": 0.5, "mi100": 0.5, "mi210": 2, "mi250": 2, "mi300x": 1}  # fmt: skip
ROWS_PER_GROUP = 220


def gpus():
    devices = {}
    added = [dict(zip(ADDED_COLUMNS.split(), each, strict=True)) for each in ADDED]
    for row in table("gpu_specs") + added:
        key = row["gpu"]
        assumed = dict(list(row.items())[3:]) if row in added else ASSUMED.get(key, {})
        row |= CORRECTED.get(key, {})
        numbers = {name: float(value) for name, value in (row | assumed).items() if value and name.endswith(
            ("_count", "_gb", "_gbs", "_mb", "_tflops"))}  # fmt: skip
        rates = {
            name: numbers[f"{name}_tflops"]
            for name in ("tf32", "fp16", "bf16")
            if f"{name}_tflops" in numbers
        }
        rates["vector"] = numbers["fp32_tflops"]
        rates["fp32"] = numbers.get("fp32_matrix_tflops", rates["vector"])
        rates["fp64"] = rates["vector"] * FP64.get(key.split("-")[0], 1 / 64)
        if row["architecture"] not in ("pascal", "volta"):
            rates["int8"] = rates["fp16"] * (1 if row["architecture"] in ("cdna1", "cdna2") else 2)
        if row["architecture"] in ("ada", "hopper", "blackwell", "cdna3"):
            rates["fp8"] = rates["fp16"] * 2
        # Graphics Blackwell is another instruction set than the B200, with Ada's kernels.
        graphics = row["architecture"] == "blackwell" and key.startswith("rtx")
        memory_bytes = round(numbers["memory_gb"] * 2**30)
        seen = SEEN_BYTES.get(key) or visible_bytes(memory_bytes, ecc=key in WITH_ECC)
        devices[key] = Device(
            key=key,
            name=row["name"],
            backend="gpu",
            architecture=row["architecture"] + "-rtx" * graphics,
            memory_bytes=memory_bytes,
            usable_share=seen / memory_bytes,
            bytes_per_s=numbers["mem_bw_gbs"] * 1e9,
            flops_per_s={name: float(round(rate * 1e12)) for name, rate in rates.items()},
            units=int(numbers["sm_count"]),
            cache_bytes=round(numbers["l2_mb"] * 2**20),
            assumed=list(assumed),
        )
    return devices


def sizes(row, names):
    return [int(row[name]) for name in names.split()]


def matmul(row, dtype):
    batch, (m, k, n) = int(row.get("batch", 1)), sizes(row, "m k n")
    if row.get("op") == "bmm":
        yield "bmm", (TensorSpec((batch, m, k), dtype), TensorSpec((batch, k, n), dtype)), "latency_ms"
    else:
        yield "mm", (TensorSpec((batch * m, k), dtype), TensorSpec((k, n), dtype, (1, k))), "latency_ms"


def vector(row, dtype):
    x, name = TensorSpec(tuple(sizes(row, "rows cols")), dtype), row["op"]
    if name == "softmax":
        yield "_softmax", (x, -1, False), "latency_ms"
    elif name == "layer_norm":
        yield "native_layer_norm", (x, x.shape[1:]), "latency_ms"
    elif name in ("add", "mul", "div"):
        yield name, (x, x), "latency_ms"
    elif name in ("add_scalar", "mul_scalar", "div_scalar", "relu", "gelu", "tanh"):
        yield name.removesuffix("_scalar"), (x, 2.0), "latency_ms"


def square_convolution(row, dtype):
    batch, inner, outer, side, kernel, stride, padding = sizes(
        row, "batch c_in c_out size kernel stride padding"
    )
    x, weight = (
        TensorSpec((batch, inner, side, side), dtype),
        TensorSpec((outer, inner, kernel, kernel), dtype),
    )
    yield "conv2d", (x, weight, None, stride, padding, 1), "latency_ms"


def cudnn_convolution(row, _):
    dtype = row["dtype"]
    batch, inner, outer, height, width = sizes(row, "batch c_in c_out height width")
    kernel, stride, padding = (
        tuple(sizes(row, f"{name}_h {name}_w")) for name in ("kernel", "stride", "pad")
    )
    if dtype == "float16":
        inner, outer = -(-inner // 8) * 8, -(-outer // 8) * 8
    strides = (height * width * inner, 1, width * inner, inner) if dtype == "float16" else None
    x, weight = (
        TensorSpec((batch, inner, height, width), dtype, strides),
        TensorSpec((outer, inner, *kernel), dtype),
    )
    sides = [
        (n + 2 * p - k) // s + 1 for n, k, s, p in zip((height, width), kernel, stride, padding, strict=True)
    ]
    backward = TensorSpec((batch, outer, *sides), dtype), x, weight, None, stride, padding, 1, False, 0, 1
    yield "conv2d", (x, weight, None, stride, padding, 1), "forward_ms"
    yield "convolution_backward", (*backward, (True, False, False)), "grad_input_ms"
    yield "convolution_backward", (*backward, (False, True, False)), "grad_weight_ms"


def attention(row, dtype):
    batch, length, heads, shared, width = sizes(row, "batch seq heads kv_heads head_dim")
    query, key = (TensorSpec((batch, count, length, width), dtype) for count in (heads, shared))
    if width <= 128:
        yield (
            "_scaled_dot_product_flash_attention",
            (query, key, key, 0.0, row["causal"] == "1"),
            "latency_ms",
        )


# table -> its calls, dtype, the clock that timed it, the class of work that it covers, and that in words
TABLES = {
    "ops_matmul_fp32": (matmul, "float32", "eager", "matmul.fp32", "fp32 matmul"),
    "ops_elementwise_fp32": (vector, "float32", "eager", "streaming", "pointwise"),
    "ops_softmax_layernorm_fp32": (vector, "float32", "eager", "streaming", "softmax and layer norm"),
    "ops_conv2d_fp32": (square_convolution, "float32", "eager.conv", "convolution.fp32", "fp32 convolution"),
    "ops_conv2d_cudnn": (
        cudnn_convolution,
        None,
        "cudnn",
        "convolution.fp32 convolution.half",
        "cuDNN convolution",
    ),
    "ops_gemm_bf16": (matmul, "bfloat16", "graph", "matmul.half", "bf16 matmul"),
    "ops_gemm_fp16": (matmul, "float16", "kernel", "matmul.half", "fp16 matmul"),
    "ops_vector_fp16": (vector, "float16", "kernel", "streaming", "fp16 pointwise and layer norm"),
    "ops_attention_bf16": (
        attention,
        "bfloat16",
        "graph",
        "attention.half",
        "bf16 attention (serving kernels)",
    ),
}


def operator_observations(devices):
    """A seeded sample of each table per GPU and operator, with the table's name beside each."""
    found = []
    for name, (calls, dtype, clock, _, _) in TABLES.items():
        groups = defaultdict(list)
        for row in table(name):
            kind = row.get("op") if name != "ops_elementwise_fp32" else None
            groups[row["gpu"], kind, row.get("sweep")].append(row)
        for (gpu, *_), rows in groups.items():
            for row in random.Random(0).sample(rows, min(len(rows), ROWS_PER_GROUP)):
                for operator, args, column in calls(row, dtype):
                    if not row[column]:
                        continue
                    terms = kernel_terms(work_of(Call(f"aten::{operator}", args)), devices[gpu], False)
                    # Where PyTorch runs cuDNN's attention, these tables time other kernels.
                    for part in (terms.compute, terms.serial):
                        for term in [each for each in part if ".cudnn" in each]:
                            part[term.replace(".cudnn", ".serving")] = part.pop(term)
                    terms.serial[f"clock.{clock}"] = 1e-6
                    seconds = float(row[column]) / 1e3
                    # A step's time is in its long kernels, and a short eager call shows only the launch.
                    weight = 0.15 * min(1.0, seconds / (3e-4 if clock.startswith("eager") else 5e-5)) ** 0.7
                    found.append((name, Observation(gpu, [(terms, 1)], seconds, weight)))
    return found
