"""Code that runs for real is neither refused nor given the wrong work."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from torchgauge._torch.cuda_attention import efficient_kernel_groups_heads
from torchgauge.estimates import devices
from torchgauge.estimates.steps import estimated_peak, works_of
from torchgauge.operators.attention import kernel_on


def works(log):
    found = works_of(log)
    assert "unknown" not in {work.kind for work in found}
    return [found[event.call] for event in log.events]


def flops(log):
    return sum(work.matrix_flops for work in works(log))


def kernels(log, architecture):
    return {kernel_on(work, architecture) for work in works(log) if work.kind == "attention"} or {"math"}


def heads(*shape, dtype=torch.bfloat16, **options):
    return torch.randn(shape, device="cuda", dtype=dtype, **options)


@pytest.mark.parametrize("on", ["t4", "a100-sxm-80", "h100-sxm"])
@pytest.mark.parametrize(
    ("allowed", "ordered", "ampere", "hopper"),
    [
        (["FLASH_ATTENTION"], False, "flash", "flash"),
        (["EFFICIENT_ATTENTION", "MATH"], False, "efficient", "efficient"),
        (["CUDNN_ATTENTION"], False, "cudnn", "cudnn"),
        (["CUDNN_ATTENTION", "MATH"], False, "math", "cudnn"),
        (["FLASH_ATTENTION", "CUDNN_ATTENTION"], False, "flash", "cudnn"),
        (["FLASH_ATTENTION", "CUDNN_ATTENTION"], True, "flash", "flash"),
        (["CUDNN_ATTENTION", "FLASH_ATTENTION"], True, "cudnn", "cudnn"),
    ],
)
def test_the_allowed_attention_kernels_hold_on_every_gpu_and_in_backward(
    capture, on, allowed, ordered, ampere, hopper
):
    def step():
        x = heads(2, 8, 100, 64, requires_grad=True)
        with sdpa_kernel([getattr(SDPBackend, name) for name in allowed], set_priority=ordered):
            y = functional.scaled_dot_product_attention(x, x, x)
        y.sum().backward()

    log = capture(lambda: step, on)
    assert (kernels(log, "ampere"), kernels(log, "hopper")) == ({ampere}, {hopper})


@pytest.mark.parametrize(
    ("mask", "kernel"),
    [
        (lambda: heads(1, 8, 128, 128), "cudnn"),
        (lambda: heads(1, 8, 128, 128, requires_grad=True), "efficient"),
        (lambda: heads(128, 128, 8).permute(2, 0, 1)[None], "math"),
    ],
)
def test_a_mask_decides_the_attention_kernel(capture, mask, kernel):
    def step():
        functional.scaled_dot_product_attention(*[heads(2, 8, 128, 64)] * 3, mask())

    assert kernels(capture(lambda: step, "h100-sxm"), "hopper") == {kernel}


def test_attention_that_no_allowed_kernel_takes_fails_as_on_a_gpu(capture):
    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def step():
        functional.scaled_dot_product_attention(*[heads(2, 8, 128, 64, dtype=torch.float32)] * 3)

    with pytest.raises(RuntimeError, match="No available kernel"):
        capture(lambda: step)


@pytest.mark.skipif(not efficient_kernel_groups_heads(), reason="this torch does not fuse it")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_queries_with_a_mask_hold_no_scores(capture, dtype):
    def setup():
        query, key = (heads(1, count, 4096, 64, dtype=dtype, requires_grad=True) for count in (32, 8))
        mask = torch.ones(4096, 4096, dtype=torch.bool, device="cuda")
        attend = functional.scaled_dot_product_attention
        return lambda: attend(query, key, key, mask, enable_gqa=True).sum().backward()

    assert estimated_peak(capture(setup), devices.find("a100-sxm-80")) < 32 * 4096**2


@pytest.mark.parametrize("on", ["t4", "h100-sxm"])
def test_a_causal_bias_is_fused(capture, on):
    def step():
        query, key = (heads(2, 8, rows, 64, dtype=torch.float16) for rows in (100, 300))
        functional.scaled_dot_product_attention(query, key, key, causal)

    causal = bias.causal_lower_right(100, 300)
    log = capture(lambda: step, on)
    assert flops(log) == 4 * 16 * 100 * 300 * 64 and "math" not in kernels(log, "turing")


@pytest.mark.parametrize(
    ("on", "dtype", "scores"),
    [("a100-sxm-80", torch.float32, 115), ("h100-sxm", torch.float16, 115), ("cpu", torch.float32, 3 * 81)],
)
@pytest.mark.parametrize("trains", [False, True])
def test_jagged_attention_is_fused_on_a_gpu_and_padded_on_a_cpu(capture, on, dtype, scores, trains):
    def setup():
        options = {"dtype": dtype, "device": "cpu" if on == "cpu" else "cuda"}
        linear = nn.Linear(32, 32, **options)
        x = torch.nested.nested_tensor(
            [torch.randn(n, 32, **options) for n in (5, 9, 3)], layout=torch.jagged
        )

        def step():
            query = linear(x).unflatten(-1, (2, 16)).transpose(1, 2)
            y = functional.scaled_dot_product_attention(query, query, query)
            assert y.shape == query.shape
            if trains:
                y.values().sum().backward()

        return step

    passes = (2, 3 if on == "cpu" else 3.5) if trains else (1, 1)
    assert flops(capture(setup, on)) == passes[0] * 2 * 17 * 32 * 32 + passes[1] * 4 * 32 * scores


def test_packed_attention_is_priced_by_the_lengths_of_its_sequences(capture):
    varlen, lengths = pytest.importorskip("torch.nn.attention.varlen"), (1000, 24, 300, 7)

    def setup():
        x = heads(sum(lengths), 8, 64, requires_grad=True)
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
        return lambda: varlen.varlen_attn(x, x, x, ends, ends, 1024, 1024).sum().backward()

    assert flops(capture(setup)) == 14 * 8 * 64 * sum(each**2 for each in lengths)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("length", [512, 8192])
def test_flex_attention_is_fused_only_when_compiled(capture, length, trains):
    def setup(wrap):
        x, slopes, attend = heads(1, 4, length, 16, requires_grad=trains), heads(4), wrap(flex.flex_attention)
        mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, "cuda")

        def step():
            y = attend(x, x, x, lambda score, b, h, q, k: score + slopes[h] * (q - k), mask)
            return y.sum().backward() if trains else y

        return step

    eager, compiled = capture(lambda: setup(lambda f: f)), capture(lambda: setup(torch.compile))
    assert not eager.findings
    assert flops(eager) == flops(compiled) == (14 if trains else 4) * 4 * length**2 * 16
    largest = [max(each.nbytes for each in log.allocations if each.born >= 0) for log in (eager, compiled)]
    assert largest[0] >= 4 * 4 * length**2 > 50 * largest[1]
    blocks = length // 128
    executed = sum(work.executed_flops for work in works(compiled) if work.kind == "attention")
    assert executed == pytest.approx(flops(compiled) * (blocks + 1) / (2 * blocks))


@pytest.mark.parametrize("on", ["cpu", "a100-sxm-80"])
@pytest.mark.parametrize("length", [64, 4096])
def test_an_encoder_drops_its_padding_in_inference(capture, on, length):
    def setup():
        with torch.device("cpu" if on == "cpu" else "cuda"):
            net = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2).eval()
            x, padding = torch.randn(8, length, 256), torch.arange(length) >= torch.tensor(lengths)[:, None]

        @torch.no_grad()
        def step():
            assert net(x, src_key_padding_mask=padding).shape == x.shape

        return step

    lengths = [length] + [8] * 7
    scores = 8 * length**2 if on == "cpu" else sum(each**2 for each in lengths)
    log = capture(setup, on)
    assert flops(log) == 2 * (2 * sum(lengths) * 256 * 3072 + 4 * 256 * scores) and not log.findings


def test_an_encoder_whose_mask_depends_on_activations_stays_padded_and_says_so(capture):
    def setup():
        net = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 1).eval()
        x = torch.randn(8, 64, 256)
        return torch.no_grad()(lambda: net(x, src_key_padding_mask=x[..., 0] > 0))

    log = capture(setup, "cpu")
    assert flops(log) == 1_677_721_600 / 2 and [each.code for each in log.findings] == ["data-dependent"]


@pytest.mark.parametrize("on", ["cpu", "t4"])
def test_control_flow_operators_run_their_bodies(capture, on):
    from torch._higher_order_ops import associative_scan, scan

    def step():
        x = torch.randn(256, 256, requires_grad=True)
        torch.cond(torch.tensor(True), lambda x: x @ x, torch.sin, (x,)).sum().backward()
        x, rows = x.detach(), torch.randn(4, 256, 256)
        torch.while_loop(lambda i, x: i < 5, lambda i, x: (i + 1, x @ x), (torch.tensor(0), x))
        assert scan(lambda state, row: (state @ row, state + 1), x, rows)[1].shape == rows.shape
        assert associative_scan(torch.add, rows, 0, combine_mode="generic").shape == rows.shape

    log = capture(lambda: step, on)
    assert flops(log) == (3 + 5 + 4) * 2 * 256**3
    assert not [finding for finding in log.findings if finding.severity == "warning"]


def test_a_condition_on_activations_is_a_finding(capture):
    def step():
        x = torch.randn(256, 256)
        torch.cond(x.sum() > 0, torch.cos, torch.sin, (x,))

    assert "data-dependent" in [finding.code for finding in capture(lambda: step, "cpu").findings]


def test_bilinear_has_the_products_of_a_real_run(capture):
    def setup():
        net, x = nn.Bilinear(128, 128, 128), torch.randn(256, 128)
        return lambda: net(x, x)

    assert flops(capture(setup, "cpu")) == flops(capture(setup)) == 2 * 256 * 128 * 128 * 129


@pytest.mark.skipif(not hasattr(functional, "scaled_mm"), reason="this torch has no scaled_mm")
def test_a_scaled_product_is_a_product(capture):
    def step():
        x, scale = heads(512, 256).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        recipe = functional.ScalingType.TensorWise
        functional.scaled_mm(x, x.t(), scale, recipe, scale, recipe)

    assert flops(capture(lambda: step, "h100-sxm")) == 2 * 512 * 512 * 256


@pytest.mark.parametrize(
    "call",
    [
        lambda x, dim: x.sort(dim),
        lambda x, dim: x.sort(dim=dim, stable=True),
        lambda x, dim: x.topk(4, dim),
        lambda x, dim: x.kthvalue(2, dim),
        lambda x, dim: x.median(dim),
    ],
)
def test_sorting_follows_its_dimension(capture, call):
    def step():
        x = torch.randn(8, 5000)
        call(x, 0), call(x, 1), call(x.t(), 0)

    short, long, transposed = (work for work in works(capture(lambda: step, "cpu")) if work.kind == "sort")
    assert (short.row, long.row, transposed.elements) == (8, 5000, long.elements)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, rows: x.index_fill_(0, rows, 1.0),
        lambda x, rows: x.__setitem__(rows, 1.0),
        lambda x, rows: x.__setitem__(rows, x[0]),
        lambda x, rows: x.t().__setitem__((slice(None), rows), 1.0),
    ],
)
def test_an_indexed_fill_writes_whole_rows(capture, fill):
    log = capture(lambda: lambda: fill(torch.randn(1000, 4096), torch.arange(100)), "cpu")
    assert [work.written_bytes for work in works(log) if work.kind == "index"] == [100 * 4096 * 4]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.flatten().sort(),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2),
        lambda x: x.roll((1, 1), (1, 2)),
        # MKL fails on a batch of larger matrices once a process has set its thread count.
        lambda x: torch.linalg.inv(x.view(-1, 128, 128)),
    ],
)
def test_the_peak_includes_temporaries_inside_an_operator(capture, toy_cpu, real_peak, call):
    def setup():
        x = torch.randn(8, 256, 256)
        return lambda: call(x)

    assert estimated_peak(capture(setup, "cpu"), toy_cpu) == pytest.approx(real_peak(setup), rel=0.03)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, at: x.gather(1, at[:, None]),
        lambda x, at: x[at[:4]],
        lambda x, at: x.index_select(0, at[:4]),
        lambda x, at: x.max(1).values,
    ],
)
def test_the_gradient_of_a_selection_is_made_once(capture, toy_cpu, real_peak, pick):
    def setup():
        x, at = torch.randn(512, 2048, requires_grad=True), torch.arange(512)
        return lambda: torch.autograd.grad(pick(x, at).sum(), x)

    assert estimated_peak(capture(setup, "cpu"), toy_cpu) == pytest.approx(real_peak(setup), rel=0.02)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autocast_casts_weights_as_often_as_the_real_one(capture, operators, context):
    def setup(device):
        net, x = nn.Linear(8, 8, device=device), torch.ones(8, 8, device=device, dtype=torch.bfloat16)
        return context()(torch.autocast(device, torch.bfloat16)(lambda: net(net(net(x)))))

    step = setup("cpu")
    with torch.profiler.profile() as real:
        step()
    casts = sum(event.name == "aten::_to_copy" for event in real.events())
    assert operators(capture(lambda: setup("cuda")))["_to_copy"] == casts


@pytest.mark.parametrize("tf32", [False, True])
def test_recurrent_layers_follow_their_own_tf32_flag(capture, tf32):
    rnn, conv = torch.backends.cudnn.rnn, torch.backends.cudnn.conv
    before = rnn.fp32_precision, conv.fp32_precision
    rnn.fp32_precision, conv.fp32_precision = ("tf32", "ieee") if tf32 else ("ieee", "tf32")
    try:
        log = capture(lambda: lambda: nn.GRU(64, 64).cuda()(torch.randn(9, 4, 64).cuda()))
    finally:
        rnn.fp32_precision, conv.fp32_precision = before
    assert [call.tf32 for call in log.calls if call.name == "aten::_cudnn_rnn"] == [tf32]


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("p4", (6, 1)),
        ("t4", (7, 5)),
        ("a100-pcie-40", (8, 0)),
        ("a40", (8, 6)),
        ("rtx-3090", (8, 6)),
        ("l4", (8, 9)),
    ],
)
def test_the_gpu_describes_itself_as_the_real_card_does(capture, name, capability):
    def step():
        assert torch.cuda.get_device_capability() == capability and torch.cuda.is_bf16_supported()
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        assert native == torch.cuda.is_tf32_supported() == (capability >= (8, 0))
        free, total = torch.cuda.mem_get_info()
        assert (
            free
            < total
            == torch.cuda.get_device_properties(0).total_memory
            == devices.find(name).usable_bytes
        )
        held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        assert getattr(torch.accelerator, "get_memory_info", torch.cuda.mem_get_info)() == (
            free - 2**30,
            total,
        )
        assert torch.cuda.memory_allocated() >= held.nbytes

    capture(lambda: step, name)


@pytest.mark.parametrize("module", [torch, torch.cuda])
def test_streams_and_events_work_and_the_host_waits_for_them(capture, module):
    def step():
        stream, start, end = module.Stream("cuda"), module.Event(enable_timing=True), module.Event()
        stream.wait_stream(torch.accelerator.current_stream())
        with stream:
            start.record()
            heads(64, 64).sin()
            end.record(stream)
        end.synchronize()
        assert start.elapsed_time(end) > 0 and isinstance(stream.record_event(), module.Event)
        torch.cuda.synchronize()

    log = capture(lambda: step)
    assert [log.calls[event.call].waits for event in log.events] == [False, False, True, True]


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda x, mask: x[[1, 2]], True),
        (lambda x, mask: x.__setitem__(mask, x[0]), True),
        (lambda x, mask: x.__setitem__(mask, 0.0), False),
        (lambda x, mask: x[mask.long()], False),
        (lambda x, mask: functional.one_hot(mask.long(), 2), False),
        (lambda x, mask: functional.one_hot(mask.long()), True),
        (lambda x, mask: torch.linalg.inv(x.float()), True),
        (lambda x, mask: torch.linalg.inv_ex(x.float()), False),
    ],
)
def test_hidden_synchronisations_are_logged(capture, use, waits):
    log = capture(lambda: lambda: use(heads(256, 256), torch.arange(256, device="cuda") < 9))
    assert any(call.waits for call in log.calls) == waits


def test_a_pretrained_model_trains_without_kernels_from_the_hub(capture, operators, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path)

    def setup():
        net = transformers.LlamaForCausalLM.from_pretrained(tmp_path).cuda().train()
        assert not getattr(net, "use_kernels", False)
        ids = torch.ones(2, 8, dtype=torch.long, device="cuda")
        return lambda: net(ids, labels=ids).loss.backward()

    assert operators(capture(setup))["silu_backward"] == 1


@pytest.mark.parametrize("on", ["cpu", "t4"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_costs_its_rows_and_not_the_table(capture, layer, optimizer, on):
    def setup():
        with torch.device("cpu" if on == "cpu" else "cuda"):
            table, ids = layer(1_000_000, 64, sparse=True), torch.randint(1_000_000, (256, 8))
        updater = optimizer(table.parameters())

        def step():
            for _ in range(2):
                table(ids).square().sum().backward()
            assert table.weight.grad.is_sparse and table.weight.grad._nnz() == 2 * 2048
            updater.step()
            updater.zero_grad()

        return step

    log = capture(setup, on)
    assert 2048 * 256 <= max(each.nbytes for each in log.allocations if each.born >= 0) <= 2 * 2048 * 256
    assert sum(work.bytes for work in works(log)) < 1_000_000 * 256 / 2


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("on", ["cpu", "t4"])
def test_bfloat16_autocast_is_accepted_where_it_is_not_native(capture, on):
    def step():
        x = torch.randn(64, 64).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == (torch.float32 if on == "cpu" else torch.bfloat16)

    capture(lambda: step, on)
