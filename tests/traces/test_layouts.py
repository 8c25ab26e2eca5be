"""Misaligned products and layout transposes, with the call to change."""

import pytest

import torchgauge as tg

BF16 = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align{}>(Params)"
TF32 = "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_256x64_16x4_tn_align{}>(Params)"
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float>(params)"


def found(sketch, operator, kernel, dims=None, strides=None, us=400):
    trace = sketch()
    for start in trace.steps(2, 1000):
        trace.launch(operator, start, kernel, start + 5, us)
        trace.events[-3]["args"] |= {"Input Dims": dims, "Input Strides": strides}
        trace.launch("aten::mm", start + 10, "nvjet", start + 5 + us, 995 - us)
    return {each.code: each for each in tg.trace(trace).results[0].findings}


@pytest.mark.parametrize(
    ("operator", "dims", "strides", "sizes"),
    [
        ("aten::mm", [[7, 768], [768, 50257]], [[768, 1], [1, 768]], {50257: 50304}),
        ("aten::mm", [[50257, 4095], [4095, 768]], [[1, 50257], [768, 1]], {50257: 50304}),
        ("aten::addmm", [[3, 64], [3, 100], [100, 64]], [[64, 1], [100, 1], [1, 100]], {100: 104}),
        ("aten::bmm", [[5, 197, 64], [5, 64, 197]], None, {197: 200}),
        ("aten::mm", [[1001, 64], [64, 64]], None, {1001: 1008}),
        ("aten::mm", [[64, 64], [64, 64]], [[65, 1], [64, 1]], {}),
        ("aten::mm", [["a", 1], 3], "b", {}),
        ("aten::_cudnn_rnn", [[7, 3, 100], [1, 3]], None, {}),
        ("Torch-Compiled Region: 0/0", [[3, 3], [3, 3]], None, {}),
    ],
)
def test_the_size_to_pad_is_named(sketch, operator, dims, strides, sizes):
    finding = found(sketch, operator, BF16.format(1), dims, strides)["misaligned_matmul"]
    assert finding.evidence["at_stake_us"] == 400
    assert {each["size"]: each["pad_to"] for each in finding.evidence["sizes"]} == sizes
    for size, padded in sizes.items():
        assert f"{size} to {padded}" in finding.advice and f"{operator} on [" in finding.message


@pytest.mark.parametrize(
    ("operator", "kernel", "codes"),
    [
        ("aten::mm", BF16.format(4), {"misaligned_matmul"}),
        ("aten::mm", BF16.format(8), set()),
        ("aten::mm", TF32.format(2), {"misaligned_matmul"}),
        ("aten::mm", TF32.format(4), set()),
        ("aten::mm", "cutlass_80_simt_sgemm_128x32_8x5_nn_align1", set()),
        ("aten::mm", "cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1", set()),
        ("aten::_int_mm", "cutlass_80_tensorop_i16832gemm_s8_128x64_128x3_tn_align16", set()),
        ("aten::cudnn_convolution", BF16.format(2), set()),
        ("aten::cudnn_convolution", TO_NHWC, {"layout_transposes"}),
        ("aten::miopen_convolution", "batched_transpose_32x32_half", {"layout_transposes"}),
        ("aten::cudnn_convolution", "sm80_xmma_fprop_implicit_gemm_tf32f32_nhwckrsc_nchw", set()),
    ],
)
def test_kernels_that_count(sketch, operator, kernel, codes):
    assert set(found(sketch, operator, kernel)) == codes
    assert not found(sketch, operator, kernel, us=20)


@pytest.mark.parametrize(
    ("strides", "advice"), [([1024, 64, 8, 1], "torch.channels_last)"), ([1024, 1, 128, 16], "already")]
)
def test_the_advice_follows_the_inputs_layout(sketch, strides, advice):
    dims = [[2, 4, 6, 6], [2, 16, 8, 8], [4, 16, 3, 3]]
    finding = found(sketch, "aten::convolution_backward", TO_NHWC, dims, [[], strides])["layout_transposes"]
    assert "aten::convolution_backward on [2, 16, 8, 8] and [4, 16, 3, 3]" in finding.message
    assert advice in finding.advice


@pytest.mark.parametrize(
    ("name", "code", "us", "words"),
    [
        ("gpt2_train_eager", "misaligned_matmul", 7929, "aten::mm on [4096, 768] and [768, 50257]"),
        ("resnet50_train_nchw", "layout_transposes", 3538, "aten::convolution_backward on [64, 64, 56, 56]"),
        ("resnet50_train_nhwc", None, 0, ""),
    ],
)
def test_traces_from_an_h100(public_data, name, code, us, words):
    findings = tg.trace(public_data("gpu_runs") / "traces" / f"{name}.json.gz").results[0].findings
    ours = [each for each in findings if each.code in ("misaligned_matmul", "layout_transposes")]
    assert [(each.code, each.evidence["at_stake_us"]) for each in ours] == (
        [(code, pytest.approx(us, rel=0.01))] if code else []
    )
    assert all(words in each.message for each in ours)
