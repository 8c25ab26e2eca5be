"""The shapes and strides that operators return, worked out once per distinct call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from torchgauge._torch.fakes import NEEDS_VALUES, NO_SHAPE_RULE, Operator, ShapeOracle
from torchgauge.estimates.capture.calls import facts_of, without_values
from torchgauge.estimates.capture.reads import CannotCapture, user_line
from torchgauge.records.oplog import TensorSpec, item_bytes

DEPENDS_ON_VALUES = object()


class Shapes:
    def __init__(self, gpu: bool) -> None:
        self._oracle, self._gpu = ShapeOracle(), gpu
        self._known: dict[Any, Any] = {}

    def of(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: tuple[Any, ...]
    ) -> Any:
        """The result with a `TensorSpec` for each tensor, or `DEPENDS_ON_VALUES`."""
        # 1, 1.0 and True are equal as keys, and promote differently.
        key = operator, specs, tuple(map(type, specs)), torch.get_default_dtype()
        try:
            return self._known[key]
        except KeyError:
            pass
        found = self._known[key] = self._work_out(operator, args, kwargs, specs)
        return found

    def _ask(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        facts = facts_of(operator)
        if (
            (self._gpu or facts.tag == "pointwise")
            and facts.name.startswith("aten::")
            and not facts.by_values
        ):
            with contextlib.suppress(Exception):  # Fake tensors know more operators, and explain errors.
                return self._oracle.run_on_meta(operator, args, kwargs)
        return self._oracle.run(operator, args, kwargs)

    def _work_out(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: Any) -> Any:
        facts = facts_of(operator)
        if rule := _RULES.get(facts.name) or (self._gpu and not facts.outs and _CUDA_RULES.get(facts.name)):
            return rule(specs)
        if facts.mutated and not facts.returned:
            return None
        try:
            result = without_values(self._ask(operator, args, kwargs))
        except NEEDS_VALUES:
            return DEPENDS_ON_VALUES
        except NO_SHAPE_RULE as error:
            raise CannotCapture(
                f"{user_line()[0]} calls {facts.name}, whose output shapes torch cannot work out "
                "without running "
                "it; describe them with torch.library.register_fake"
            ) from error
        if self._gpu and facts.name.startswith("aten::convolution"):
            return _cudnn_layout(result, specs)
        if facts.name == "aten::mkldnn_rnn_layer":
            return (*result[:3], _rnn_reserve(specs[0], specs[10], 1, 15) if specs[15] else result[3])
        return result


def _dense(shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> TensorSpec:
    if not channels_last or len(shape) < 4:
        return TensorSpec(shape, dtype)
    batch, *sides, channels = TensorSpec((shape[0], *shape[2:], shape[1]), dtype).steps
    return TensorSpec(shape, dtype, (batch, channels, *sides))


def _cudnn_layout(result: Any, specs: Any) -> Any:
    """cuDNN answers in channels last if the image or the weight is so, whatever a CPU kernel would do."""
    operands = specs[:2] if isinstance(result, TensorSpec) else specs[1:3]
    last = any(spec.channels_last for spec in operands)
    if isinstance(result, TensorSpec):
        return _dense(result.shape, result.dtype, last)
    return tuple(spec and _dense(spec.shape, spec.dtype, last) for spec in result)


def _like(image: TensorSpec) -> TensorSpec:
    return _dense(image.shape, image.dtype, image.channels_last)


def _statistics(shape: tuple[int, ...], x: TensorSpec) -> TensorSpec:
    return TensorSpec(shape, "float64" if x.dtype == "float64" else "float32")


def _wanted(results: Sequence[Any], mask: Sequence[bool]) -> Any:
    return tuple(each if wanted else None for each, wanted in zip(results, mask, strict=True))


def _batch_norm(specs: Any) -> Any:
    x, mean = specs[0], _statistics(specs[0].shape[1:2], specs[0])
    if any(each and each.numel != mean.numel for each in specs[1:5]):
        raise RuntimeError(f"batch norm's weights and statistics should contain {mean.numel} elements")
    return _like(x), mean, mean


def _batch_norm_backward(specs: Any) -> Any:
    x, weight = specs[1], specs[2] or _statistics(specs[1].shape[1:2], specs[1])
    return _wanted((_like(x), weight, weight), specs[9])


def _layer_norm_backward(specs: Any) -> Any:
    return _wanted((replace(specs[1], strides=None), *specs[5:7]), specs[7])


def _rnn_reserve(sequence: TensorSpec, hidden: int, cells: int, states: int) -> TensorSpec:
    """What a fused recurrent kernel keeps for backward: `states` vectors per cell and time step."""
    tokens = sequence.numel // sequence.shape[-1]
    return TensorSpec((tokens * hidden * cells * states * item_bytes(sequence.dtype),), "uint8")


def _time_first(sequence: TensorSpec) -> TensorSpec:
    """A batch-first sequence as cuDNN stores it."""
    batch, _, width = sequence.shape
    return replace(sequence, strides=(width, batch * width, 1))


def _cudnn_rnn(specs: Any) -> Any:
    sequence, _, _, _, state, cell, mode, hidden = specs[:8]
    directions, train = 1 + specs[13], specs[12]
    output = TensorSpec((*sequence.shape[:-1], directions * state.shape[-1]), sequence.dtype)
    output = _time_first(output) if specs[10] else output
    nothing = TensorSpec((0,), sequence.dtype)
    reserve = _rnn_reserve(sequence, hidden, state.shape[0], (2, 2, 5, 5)[mode] * train)
    return output, replace(state, strides=None), replace(cell or nothing, strides=None), reserve, nothing


def _cudnn_rnn_backward(specs: Any) -> Any:
    sequence, weights, _, _, state, cell = specs[:6]
    sequence, state, cell = (spec and replace(spec, strides=None) for spec in (sequence, state, cell))
    return _time_first(sequence) if specs[14] else sequence, state, cell, weights


def _gru_cell(specs: Any) -> Any:
    (batch, width), dtype = specs[2].shape, specs[2].dtype
    return TensorSpec((batch, width), dtype), TensorSpec((batch, 5 * width), dtype)


def _gru_cell_backward(specs: Any) -> Any:
    (batch, width), dtype = specs[0].shape, specs[0].dtype
    gates, bias = TensorSpec((batch, 3 * width), dtype), TensorSpec((3 * width,), dtype) if specs[2] else None
    return gates, gates, TensorSpec((batch, width), dtype), bias, bias


def _grouped_mm(specs: Any) -> Any:
    left, right, offsets, _, dtype = specs
    groups = {4: offsets and offsets.shape, 5: (), 6: left.shape[:1]}[len(left.shape) + len(right.shape)]
    return TensorSpec((*groups, left.shape[-2], right.shape[-1]), dtype.name if dtype else left.dtype)


# For operators whose shapes torch has no rule for, or a rule that refuses dtypes which the kernels take.
_RULES: dict[str, Callable[[Any], Any]] = {
    "aten::histc": lambda specs: TensorSpec((specs[1],), specs[0].dtype),
    "aten::multilabel_margin_loss_forward": lambda specs: (
        TensorSpec(() if specs[2] else specs[0].shape[:-1], specs[0].dtype),
        TensorSpec(specs[1].shape, specs[0].dtype),
    ),
    "aten::_grouped_mm": _grouped_mm,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::_cudnn_rnn": _cudnn_rnn,
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
}
# torch works these out from decompositions, which are slow, and whose layouts are not always CUDA's.
_CUDA_RULES: dict[str, Callable[[Any], Any]] = {
    "aten::native_batch_norm": _batch_norm,
    "aten::cudnn_batch_norm": lambda specs: (*_batch_norm(specs), TensorSpec((0,), "uint8")),
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::cudnn_batch_norm_backward": lambda specs: (_like(specs[0]), specs[2], specs[2]),
    "aten::native_layer_norm_backward": _layer_norm_backward,
    "aten::native_group_norm_backward": lambda specs: _wanted(
        (_like(specs[1]), *[TensorSpec((specs[6],), (specs[4] or specs[1]).dtype)] * 2), specs[9]
    ),
}
