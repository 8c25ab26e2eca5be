"""The operators and steps that were recorded on an H100 and an H200, as observations for the fit."""

import ast
import gzip
import json
import os
from collections import Counter, defaultdict
from pathlib import Path

from msgspec.structs import replace

from torchgauge.estimates.fitting import Observation
from torchgauge.estimates.steps import works_of
from torchgauge.estimates.timing import terms_of
from torchgauge.operators.formulas import work_of
from torchgauge.operators.work import Convolution
from torchgauge.records.oplog import Call, TensorSpec

DTYPES = {"float": "float32", "double": "float64", "c10::BFloat16": "bfloat16", "c10::Half": "float16",
          "long int": "int64", "int": "int32", "bool": "bool",
          "unsigned char": "uint8", "signed char": "int8"}  # fmt: skip
# These leave most of their work to operators inside them, or the profiler drops their indices.
PARTIAL = ("aten::nll_loss_backward", "aten::_index_put_impl_", "aten::index", "aten::arange")
# The profiler keeps no shapes of long lists, nor what a generated kernel reads and writes. So the time of
# each such group in a step is held against the same group in our log: (their names, our names).
GROUPS = (
    (("aten::_foreach_",), ("aten::_foreach_",)),
    (("aten::_fused_adam",), ("aten::_fused_adam",)),
    (("triton_poi",), ("inductor::pointwise",)),
    (("triton_red", "triton_per"), ("inductor::reduction",)),
)
STEP_WEIGHT, OPERATOR_WEIGHT = 3.0, 4.0


def recorded_steps():
    """Each step's case and operators."""
    path = Path(os.environ.get("TORCHGAUGE_DATA", ""), "gpu_runs", "operators.jsonl.gz")
    if not path.exists():
        raise SystemExit("skipped: the data set gpu_runs is absent; set TORCHGAUGE_DATA to its parent")
    with gzip.open(path) as file:
        return [(line["case"], line["operators"]) for line in map(json.loads, file)]


def _argument(dims, kind, strides, value, listed_dtype):
    if kind == "TensorList":
        return tuple(TensorSpec(tuple(a), listed_dtype, tuple(b)) for a, b in zip(dims, strides, strict=True))
    if kind in DTYPES:
        return TensorSpec(tuple(dims), DTYPES[kind], tuple(strides))
    try:
        parsed = ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return None
    return tuple(parsed) if isinstance(parsed, list) else parsed


def _attention(name, args):
    """The kernels' own operators, as the calls of `scaled_dot_product_attention` that a log has."""
    if name == "aten::_cudnn_attention_forward":
        return "cudnn_attention", (*args[:4], *args[8:11])
    if name == "aten::_cudnn_attention_backward":
        return "cudnn_attention_backward", args
    tensors = 4 if name.endswith("backward") else 3
    turned = [TensorSpec((b, h, n, w), each.dtype) for each in args[:tensors] for b, n, h, w in [each.shape]]
    if tensors == 3:
        return "efficient_attention", (*turned, args[3], args[10], args[8], bool(args[9]))
    return "efficient_attention_backward", (
        *turned,
        *args[4:6],
        args[10],
        None,
        None,
        args[11],
        None,
        bool(args[14]),
    )


def call_of(operator, case):
    """A recorded operator as a `Call`. None where the record leaves out what its price depends on."""
    name = operator["op"]
    if (
        not name.startswith("aten::")
        or name in PARTIAL
        or name.startswith(("aten::_foreach", "aten::_fused_"))
    ):
        return None
    known = [DTYPES[kind] for kind in operator["types"] if kind in DTYPES]
    precision = case.get("precision", "bf16")
    if not known and precision.startswith("amp"):
        return None  # A list's dtype is not recorded.
    listed = known[0] if known else "bfloat16" if precision == "bf16" else "float32"
    columns = (operator[column] for column in ("dims", "types", "strides", "values"))
    args = tuple(_argument(*each, listed) for each in zip(*columns, strict=True))
    if "_attention_" in name:
        kernel, args = _attention(name, args)
        name = f"aten::_scaled_dot_product_{kernel}"
    elif name in ("aten::mm", "aten::bmm", "aten::addmm"):
        args = args[: 3 if name == "aten::addmm" else 2]  # Compiled code also passes the result's buffer.
    elif name.startswith("aten::_cudnn_rnn") and args[1][0].shape[-1] == 1:
        # Autocast hands cuDNN its weights as columns.
        hidden = args[4].shape[-1]
        matrices = [each for each in args[1] if each.numel >= hidden**2]
        args = (
            args[0],
            tuple(TensorSpec((each.numel // hidden, hidden), listed) for each in matrices),
            *args[2:],
        )
    elif name == "aten::copy_" and any("HtoD" in each or "DtoH" in each for each in operator["kernels"]):
        return None
    return Call(name, args, tf32=precision != "fp32")


def own_work(call):
    """The work of the operator's own kernels. Those of operators that it calls have rows of their own."""
    if not (work := work_of(call)) or not work.bytes:
        return None
    if isinstance(work.geometry, Convolution):
        work = replace(work, geometry=replace(work.geometry, bias=False))
    if call.name.endswith("dense_backward"):
        work = replace(work, written_bytes=work.read_bytes / 2)  # `fill_` clears the table.
    return replace(work, staged_bytes=0)


def kernel_terms(work, device, tf32):
    """Terms for a clock that times kernels, and not the gaps between them."""
    terms = terms_of(work, device, tf32)
    terms.serial.pop("gap", None)
    return terms


def operator_observations(devices):
    """(model, call, observation) for each distinct call of each model, weighted by its share of the steps."""
    sums = defaultdict(lambda: [0.0, 0.0, 0.0])
    for case, operators in recorded_steps():
        whole = sum(each["device_us"] for each in operators)
        for each in operators:
            if each["device_us"] and (call := call_of(each, case)):
                # Sharded runs multiplied meaningless values, which take less power and so less time.
                meaningless = case.get("parallel", "ddp") != "ddp"
                found = sums[case["gpu"], case["model"], call, meaningless]
                found[0] += each["device_us"] / 1e6
                found[1] += each["calls"]
                found[2] += OPERATOR_WEIGHT * (each["device_us"] / whole) ** 0.75
    return [
        (
            model,
            call,
            Observation(gpu, [(kernel_terms(work, devices[gpu], call.tf32), 1)], seconds / calls, weight),
        )
        for (gpu, model, call, meaningless), (seconds, calls, weight) in sums.items()
        if (work := own_work(call)) and not (meaningless and work.matrix_flops)
    ]


def step_observations(row, log, operators, device):
    """The summed time of a step's kernels, and that of each of its `GROUPS`."""
    works, counts = works_of(log), Counter(event.call for event in log.events)
    parts = [
        (call.name, (kernel_terms(works[at], device, call.tf32), count))
        for at, count in counts.items()
        if (call := log.calls[at]).place == "device" and works[at].bytes
    ]
    found = [Observation(row.gpu, [part for _, part in parts], row.kernel_ms / 1e3, STEP_WEIGHT)]
    for theirs, ours in GROUPS:
        ms = sum(each["device_us"] for each in operators if each["op"].startswith(theirs)) / 1e3
        if ms and (chosen := [part for name, part in parts if name.startswith(ours)]):
            found.append(
                Observation(row.gpu, chosen, ms / 1e3, 2 * OPERATOR_WEIGHT * (ms / row.kernel_ms) ** 0.75)
            )
    return found
