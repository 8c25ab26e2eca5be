"""Findings about operands whose size or layout costs a GPU time, with the call to change."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchgauge import units
from torchgauge.operators.classes import Class
from torchgauge.records.findings import Code, Finding
from torchgauge.traces.events import Inputs, Ints, Kind, distinct
from torchgauge.traces.evidence import NOTABLE, Evidence
from torchgauge.traces.names import short_name
from torchgauge.traces.nesting import follow

_LOAD_BYTES = 16  # what a tensor core kernel reads at once, if every row starts at a multiple of it
_TILE = 64
_MOST_CALLS = 5
# SIMT kernels use no tensor cores, and are named `align1` whatever their operands.
_ALIGNMENT = r"(?=.{0,300}gemm)(?=.{0,300}(?:tensorop|_tensor\d)).{0,300}?_align[ab]?(\d{1,2})(?!\d)"
_ELEMENT_BYTES = (
    (r"[dz]\d+gemm|f64", _LOAD_BYTES),  # these have no wider kernels to miss
    (r"i\d+gemm|_[su]8|i8|e[45]m[23]", 1),
    (r"f16|h\d+gemm", 2),
)
_TRANSPOSE = (
    r"(?i)[^(<]{0,200}(ncd?hw_?(to|2)_?nd?hwc|nd?hwc_?(to|2)_?ncd?hw"  # cuDNN
    r"|batched_transpose_\d+x\d+|transpose_(nchw2cnhw|cnhw2nchw))"  # MIOpen
)
_NO_SHAPES = "Profile it without CUDA graphs and with record_shapes=True to see the operator and its shapes."


@dataclass
class _Operand:
    dims: list[int]
    strides: list[int] | None


@dataclass
class _Caller:
    """The calls of one operator on one set of shapes. Without an operator, `name` is the kernel's."""

    name: str
    operands: list[_Operand]
    kernel: str
    ns: int = 0

    def __str__(self) -> str:
        shapes = " and ".join(str(each.dims) for each in self.operands)
        return self.name[:80] + (f" on {shapes}" if shapes else "")


def misaligned_matmuls(e: Evidence) -> Finding | None:
    """cuBLAS names a kernel for how many elements it can load at once."""
    rows = _kernels(e, _ALIGNMENT)
    # A convolution's rows are as long as its images are large: what helps there is another layout.
    rows = rows[e.trace.op_class[rows] != Class.CONVOLUTION]
    narrow = [name for name in distinct(e.events.name[rows]) if _is_narrow(e.events.names[name])]
    rows = rows[np.isin(e.events.name[rows], narrow)]
    ns = e.spent[rows].sum()
    if ns < NOTABLE * e.total:
        return None
    callers = _callers(e, rows, Class.MATMUL)
    padded = {
        size: _round_up(size, _TILE if size > 16 * _TILE else _multiple(caller.kernel))
        for caller in callers
        for size in _odd_sizes(caller)
    }
    multiple = _multiple(callers[0].kernel)
    if padded:
        changes = ", ".join(f"{size} to {to}" for size, to in list(padded.items())[:3])
        advice = f"Pad the size {changes}, in the layer or the input that has it."
    elif any(each.operands for each in callers):
        advice = "The sizes fit, so an operand is probably a slice of a larger tensor: clone it first."
    else:
        advice = _NO_SHAPES
    return e.finding(
        Code.MISALIGNED_MATMUL,
        ns,
        f"Misaligned matrix products take {e.cost(ns)} in slow kernels{_led_by(e, callers)}.",
        f"{advice} The fast kernels need rows whose length is a multiple of {multiple}.",
        calls=_listed(e, callers),
        sizes=[{"size": size, "pad_to": to} for size, to in padded.items()],
    )


def layout_transposes(e: Evidence) -> Finding | None:
    """cuDNN and MIOpen convert a convolution's operands to the layout of its kernel, and its result back."""
    rows = _kernels(e, _TRANSPOSE)
    ns = e.spent[rows].sum()
    if ns < NOTABLE * e.total:
        return None
    callers = _callers(e, rows, Class.CONVOLUTION)
    images = [(each.operands[0], each.ns) for each in callers if each.operands]
    if 2 * sum(time for image, time in images if _is_channels_last(image)) > ns:
        advice = (
            "The inputs are channels last already. Convert the weights too, and use float16 or bfloat16; "
            "if the transposes stay, go back to torch.contiguous_format."
        )
    else:
        layout = "channels_last_3d" if images and len(images[0][0].dims) == 5 else "channels_last"
        advice = f"Convert the model and its input with .to(memory_format=torch.{layout})."
    return e.finding(
        Code.LAYOUT_TRANSPOSES,
        ns,
        f"Transposes between memory layouts around convolutions take {e.cost(ns)}{_led_by(e, callers)}.",
        advice,
        calls=_listed(e, callers),
    )


def _kernels(e: Evidence, pattern: str) -> Ints:
    """The kernels of such names that took some of the steps' time."""
    rows = np.flatnonzero(e.events.of_kind(Kind.KERNEL) & e.events.named(pattern))
    return rows[e.spent[rows] > 0] if len(rows) else rows


def _callers(e: Evidence, rows: Ints, op_class: Class) -> list[_Caller]:
    """Who launched these kernels, the dearest first. A graph's replay does not say."""
    events, operator = e.events, e.trace.operator[rows]
    operator = np.where(follow(e.trace.own_class, operator) == op_class, operator, -1)
    keys = np.column_stack(
        (events.name[rows], follow(events.name, operator), follow(events.inputs, operator))
    )
    unique, index = np.unique(keys, axis=0, return_inverse=True)
    times = np.bincount(index.ravel(), e.spent[rows]).tolist()
    callers: dict[str, _Caller] = {}
    for (kernel, name, inputs), ns in zip(unique.tolist(), times, strict=True):
        label = events.names[name] if name >= 0 else short_name(events.names[kernel])
        operands = _operands(label, events.input_sets[inputs]) if inputs >= 0 else []
        caller = _Caller(label, operands, events.names[kernel])
        callers.setdefault(str(caller), caller).ns += round(ns)
    return sorted(callers.values(), key=lambda each: -each.ns)


def _operands(operator: str, inputs: Inputs) -> list[_Operand]:
    """The two factors of a product, or a convolution's input and weight."""
    if re.search(r"_rnn|cdist|_dist$", operator):  # Their products are not of their first arguments.
        return []
    # What comes before them is the term to add, or the gradient of the output.
    first = 1 if re.search(r"addb?mm|convolution_backward$", operator) else 0
    found = []
    for at, dims in list(enumerate(inputs.dims))[first : first + 2]:
        strides = inputs.strides[at] if at < len(inputs.strides) else []
        if _are_sizes(dims):
            found.append(
                _Operand(dims, strides if _are_sizes(strides) and len(strides) == len(dims) else None)
            )
    return found


def _are_sizes(value: Any) -> bool:
    return isinstance(value, list) and 2 <= len(value) <= 8 and all(type(each) is int for each in value)


def _multiple(kernel: str) -> int:
    """How many of a kernel's elements make a full load. A name without a type is TF32's."""
    return _LOAD_BYTES // next((size for pattern, size in _ELEMENT_BYTES if re.search(pattern, kernel)), 4)


def _is_narrow(kernel: str) -> bool:
    found = re.match(_ALIGNMENT, kernel)
    return found is not None and int(found[1]) < _multiple(kernel)


def _odd_sizes(caller: _Caller) -> list[int]:
    """Only the lengths of rows in memory matter: those of each factor, and of the result."""
    if len(caller.operands) < 2:
        return []
    left, right = caller.operands
    lengths = [each.dims[-2 if each.strides and each.strides[-1] != 1 else -1] for each in (left, right)]
    odd = [size for size in (*lengths, right.dims[-1]) if size % _multiple(caller.kernel)]
    if odd or left.strides:
        return odd
    # Older traces have no strides, so either factor may be transposed.
    return [size for size in left.dims[-2:] if size % _multiple(caller.kernel)]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_channels_last(image: _Operand) -> bool:
    return image.strides is not None and image.strides[1] == 1 and image.strides[-1] > 1


def _led_by(e: Evidence, callers: list[_Caller]) -> str:
    first = next((each for each in callers if each.operands), callers[0])
    amount = units.microseconds(e.per_step(first.ns)) if len(callers) > 1 else "all"
    return f", {amount} of it in {first}"


def _listed(e: Evidence, callers: list[_Caller]) -> list[dict[str, Any]]:
    return [
        {"name": each.name, "shapes": [operand.dims for operand in each.operands], "us": e.per_step(each.ns)}
        for each in callers[:_MOST_CALLS]
    ]
