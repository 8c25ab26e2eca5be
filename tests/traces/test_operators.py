"""The table of operators, as traces read it."""

import pytest

import torchgauge as tg
from torchgauge.operators.classes import Class, operator_class, replaced_operators
from torchgauge.operators.formulas import OPERATORS


def test_a_trace_gives_every_operator_its_class_in_the_table(sketch):
    trace = sketch()
    for at, name in enumerate(OPERATORS):
        trace.op(f"aten::{name}", 10 * at + 1, 5)
    classes = {row.name: row.op_class for row in tg.trace(trace).results[0].operators}
    assert classes == {f"aten::{name}": known.op_class.label for name, known in OPERATORS.items()}
    assert "other" not in classes.values()
    assert sum(known.formula is not None for known in OPERATORS.values()) > 400


def test_in_place_and_foreach_forms_have_the_class_of_the_plain_one():
    for name, known in OPERATORS.items():
        assert operator_class(f"aten::{name}_") == known.op_class, name
    for name in ("add", "lerp", "sqrt", "norm", "max", "zero"):
        assert operator_class(f"aten::_foreach_{name}_") == OPERATORS[name].op_class


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_cudnn_rnn_backward", Class.MATMUL),
        ("_amp_foreach_non_finite_check_and_unscale_", Class.POINTWISE),
        ("unfold_backward", Class.COPY),
        ("mse_loss_backward", Class.REDUCTION),
        ("_foreach_copy_", Class.COPY),
        ("_jagged_to_padded_dense_forward", Class.COPY),
    ],
)
def test_classes_that_a_name_does_not_give_away(name, expected):
    assert operator_class(f"aten::{name}") == expected


@pytest.mark.parametrize(
    ("kernel", "operators"),
    [
        ("cpp_fused_add_mul_sin_0", "add mul sin"),
        (
            "graph_1_cpp_fused__log_softmax_native_layer_norm_backward_12",
            "_log_softmax native_layer_norm_backward",
        ),
        ("triton_poi_fused__to_copy_add_threshold_backward_3", "_to_copy add threshold_backward"),
        ("triton_red_fused_ones_like_sum_0", "ones_like sum"),
        ("cpp_fused_0", ""),
        ("ampere_sgemm_128x64_nn", ""),
    ],
)
def test_what_a_fused_kernel_replaces(kernel, operators):
    assert replaced_operators(kernel) == [f"aten::{name}" for name in operators.split()]
