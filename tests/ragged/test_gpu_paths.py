"""What a batch does on a GPU: through reference kernels and fake tensors, and with a GPU for real."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from torchgauge._torch.tracing import autograd_in_kernel
from torchgauge.ragged import Ragged, fallbacks, planning, tiles, varlen
from torchgauge.ragged.buckets import tiling

aten = torch.ops.aten
FLASH, EFFICIENT = "_flash_attention_forward", "_efficient_attention_forward"


class Calls(TorchDispatchMode):
    """The arguments of each operator, by name."""

    def __init__(self):
        super().__init__()
        self.of = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.of.setdefault(func.overloadpacket.__name__, []).append(args)
        return func(*args, **(kwargs or {}))

    def attention(self):
        return {name: len(calls) for name, calls in self.of.items() if "attention" in name}


def reference(q, k, v, of_q, of_k, most_q, most_k, causal, scale, *, flash, dropout=0.0, seed=0):
    """What the two kernels compute and demand. Flash aligns a causal mask at the last key."""
    assert q.dtype == k.dtype == v.dtype and of_q.dtype == of_k.dtype == torch.int32
    assert all(x.stride(2) == 1 and x.shape[2] % 8 == x.stride(0) % 8 == 0 for x in (q, k, v))
    assert (of_q[-1], of_k[-1]) == (len(q), len(k))
    assert of_q.diff().min() > 0 and of_q.diff().max() <= most_q <= len(q)
    assert of_k.diff().min() > 0 and of_k.diff().max() <= most_k <= len(k)
    assert k.shape == v.shape if flash else q.shape[1] == k.shape[1]
    generator, outs = torch.Generator().manual_seed(seed), []
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    counts = [offsets.diff().tolist() for offsets in (of_q, of_k, of_k)]
    for a, b, c in zip(
        *(x.double().split(own) for x, own in zip((q, k, v), counts, strict=True)), strict=True
    ):
        scores = torch.einsum("qhd,khd->hqk", a, b) * (q.shape[2] ** -0.5 if scale is None else scale)
        if causal:
            later = torch.ones(len(a), len(b), dtype=torch.bool).triu(1 + flash * (len(b) - len(a)))
            scores = scores.masked_fill(later, -math.inf)
        kept = torch.rand(scores.shape, generator=generator) >= dropout
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept / (1 - dropout), c))
    return torch.cat(outs).to(q.dtype)


def pulled_back(function, operands, grad):
    with autograd_in_kernel():
        operands = [x.detach().requires_grad_() for x in operands]
        return torch.autograd.grad(function(*operands), operands, grad)


def flash_forward(q, k, v, of_q, of_k, most_q, most_k, dropout, causal, _, scale=None):
    seed = torch.randint(1 << 30, (2,))
    options = {"flash": True, "dropout": dropout, "seed": int(seed[0])}
    out = reference(q, k, v, of_q, of_k, most_q, most_k, causal, scale, **options)
    return out, torch.empty(q.shape[1], len(q), dtype=torch.float32), seed, torch.empty(()), torch.empty(0)


def flash_backward(grad, q, k, v, out, lse, of_q, of_k, most_q, most_k, dropout, causal, seed, _, scale=None):
    options = {"flash": True, "dropout": dropout, "seed": int(seed[0])}
    rest = (of_q, of_k, most_q, most_k, causal, scale)
    return pulled_back(lambda *qkv: reference(*qkv, *rest, **options), (q, k, v), grad)


def efficient_forward(q, k, v, bias, of_q, of_k, most_q, most_k, dropout, mask, keeps_lse=False, scale=None):
    assert bias is None and dropout == 0 and len(q) == 1
    out = reference(q[0], k[0], v[0], of_q, of_k, most_q, most_k, mask == 1, scale, flash=False)
    lse = torch.empty(len(of_q) - 1, q.shape[2], 32 * math.ceil(most_q / 32) * keeps_lse, dtype=torch.float32)
    return out[None], lse, torch.empty(()), torch.empty(()), most_q, most_k


def efficient_backward(grad, q, k, v, _, out, of_q, of_k, most_q, most_k, lse, p, a, b, mask, c, scale=None):
    assert lse.numel()
    rest = (of_q, of_k, most_q, most_k, mask == 1, scale)
    grads = pulled_back(lambda *qkv: reference(*(x[0] for x in qkv), *rest, flash=False), (q, k, v), grad[0])
    return (*grads, torch.empty(0))


@pytest.fixture(scope="module")
def reference_kernels():
    """The real operators, with their schemas and derivatives, get kernels for the CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(FLASH, flash_forward, "CPU")
        library.impl(EFFICIENT, efficient_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        library.impl("_efficient_attention_backward", efficient_backward, "CPU")
        yield


@pytest.fixture(scope="class")
def as_on_a_gpu(reference_kernels):
    """The CPU is planned for as an H100, but one whose launches are worth only a few tiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "capability", lambda device: (9, 0))
        patch.setattr(planning, "is_accelerator", lambda device: True)
        patch.setattr(planning, "LAUNCH_S", 2e-8)
        patch.setattr(tiles, "LAUNCH_S", 2e-9)
        patch.setattr(tiles, "LAUNCHES", 1)
        patch.setattr(tiles, "_SIDES", dict.fromkeys((1, 2, 3), (3, 3, 3)))
        tiles.sides_for.cache_clear()
        yield
    tiles.sides_for.cache_clear()


def sequences(lengths, *shape, dtype=torch.float32, device="cpu"):
    return [torch.randn(*shape[:-1], length, shape[-1], dtype=dtype, device=device) for length in lengths]


def encoder_layer(dropout=0.0, **options):
    return nn.TransformerEncoderLayer(
        16, 2, 32, dropout, batch_first=True, **{"dtype": torch.float32} | options
    )


def check_attention(matches_loop, sizes, dtype, causal, heads, widths, scale, device="cpu"):
    queries, keys = zip(*sizes, strict=True)
    options = {"dtype": dtype, "device": device}
    batches = [sequences(queries, 4, widths[0], **options)]
    batches += [sequences(keys, heads, width, **options) for width in widths]

    def model(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=causal, scale=scale, enable_gqa=heads != 4)

    with fallbacks() as slow:
        matches_loop(model, *batches, tolerance={torch.float16: 2e-2, torch.float32: 1e-4}.get(dtype, 1e-1))
    assert not slow


@pytest.mark.usefixtures("as_on_a_gpu")
class TestWithReferenceKernels:
    @settings(max_examples=60)
    @given(
        st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=5),
        st.booleans(),
        st.sampled_from([torch.float16, torch.float32]),
        st.booleans(),
        st.sampled_from([4, 2, 1]),
        st.sampled_from([(8, 8), (3, 3), (8, 5)]),
        st.sampled_from([None, 0.7]),
    )
    def test_attention_equals_the_loop(self, matches_loop, sizes, cross, dtype, causal, heads, widths, scale):
        sizes = sizes if cross else [(length, length) for length, _ in sizes]
        check_attention(matches_loop, sizes, dtype, causal, heads, widths, scale)

    @pytest.mark.parametrize(("dtype", "kernel"), [(torch.float16, FLASH), (torch.float32, EFFICIENT)])
    def test_a_transformer_makes_one_call_per_attention_and_pass(self, matches_loop, dtype, kernel):
        model = nn.Transformer(16, 2, 2, 1, 16, 0.0, F.gelu, batch_first=True, dtype=dtype)
        batches = [sequences(lengths, 16, dtype=dtype) for lengths in ((3, 9, 4), (4, 2, 6))]

        def run(source, target):
            mask = model.generate_square_subsequent_mask(9 if isinstance(target, Ragged) else target.size(1))
            return model(source, target, tgt_mask=mask.to(dtype), tgt_is_causal=True)

        matches_loop(run, *batches, tolerance=5e-2 if dtype == torch.float16 else 1e-4)
        with Calls() as calls:
            run(*map(Ragged, batches)).sum().backward()
        assert calls.attention() == {kernel: 4, kernel.replace("forward", "backward"): 4}
        offsets = {id(x) for args in calls.of[kernel] for x in args if getattr(x, "dtype", 0) == torch.int32}
        assert len(offsets) == 2
        assert "_local_scalar_dense" not in calls.of

    @pytest.mark.parametrize(
        ("backends", "dtype", "dropout", "kernel"),
        [
            ([SDPBackend.FLASH_ATTENTION], torch.bfloat16, 0.1, FLASH),
            ([SDPBackend.EFFICIENT_ATTENTION], torch.bfloat16, 0.0, EFFICIENT),
            ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], torch.bfloat16, 0.0, EFFICIENT),
            ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], torch.bfloat16, 0.1, None),
            ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], torch.float32, 0.1, None),
            ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], torch.float64, 0.0, None),
        ],
    )
    def test_sdpa_kernel_decides(self, backends, dtype, dropout, kernel):
        layer, batch = encoder_layer(dropout, dtype=dtype), Ragged(sequences((3, 9, 4), 16, dtype=dtype))
        with sdpa_kernel(backends, set_priority=True), Calls() as calls:
            layer(batch)
        assert calls.attention() == ({kernel: 1} if kernel else {})

    def test_autocast_reaches_the_kernel(self, matches_loop):
        with torch.autocast("cpu", torch.bfloat16), Calls() as calls:
            x = Ragged(sequences((3, 9, 4), 2, 8))
            assert F.scaled_dot_product_attention(x, x, x.bfloat16()).dtype == torch.bfloat16
        assert calls.attention() == {FLASH: 1}
        model = torch.autocast("cpu", torch.bfloat16)(encoder_layer(activation=F.gelu).forward)
        matches_loop(model, sequences((3, 9, 4), 16), tolerance=5e-2)

    @pytest.mark.parametrize(("dtype", "kernel"), [(torch.float16, FLASH), (torch.float32, EFFICIENT)])
    def test_a_compiled_layer_holds_the_kernel(self, matches_loop, dtype, kernel):
        layer, graphs = encoder_layer(dtype=dtype, activation=F.gelu), []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        for lengths in [(3, 9, 4), (40, 2)]:
            items = sequences(lengths, 16, dtype=dtype)
            matches_loop(lambda x: (compiled if isinstance(x, Ragged) else layer)(x), items, tolerance=2e-2)
        assert len(graphs) == 1 and f"aten.{kernel}" in graphs[0]

    def test_dropout_drops_in_training_only(self):
        attention = nn.MultiheadAttention(16, 2, dropout=0.5, batch_first=True, dtype=torch.float16)
        x = Ragged(sequences((3, 9, 4), 16, dtype=torch.float16))
        with Calls() as calls:
            for training in (True, False):
                attention.train(training)(x, x, x, need_weights=False)
        assert [args[7] for args in calls.of[FLASH]] == [0.5, 0.0]

    @settings(max_examples=20)
    @given(st.lists(st.integers(1, 40), min_size=2, max_size=7), st.booleans())
    def test_masked_attention_on_the_ladder(self, matches_loop, lengths, boolean):
        def model(x):
            bias = x[:, :1] @ x[:, :1].mT
            return F.scaled_dot_product_attention(x, x, x, bias > -1 if boolean else bias)

        with fallbacks() as slow:
            matches_loop(model, sequences(lengths, 2, 4, dtype=torch.float64))
        assert not slow

    @settings(max_examples=80)
    @given(
        st.integers(1, 3), st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AvgPool", "same"]), st.data()
    )
    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    def test_windows_equal_the_loop(self, matches_loop, rank, kind, data):
        def per_axis(low, high):
            return data.draw(st.tuples(*[st.integers(low, high)] * rank))

        kernel, stride, dilation, padding = per_axis(1, 3), per_axis(1, 3), per_axis(1, 2), per_axis(0, 2)
        inner = tuple(min(pad, size // 2) for pad, size in zip(padding, kernel, strict=True))
        groups, ceil = data.draw(st.sampled_from([1, 2])), data.draw(st.booleans())
        options = {
            "Conv": (2, 4, kernel, stride, padding, dilation, groups),
            "ConvTranspose": (2, 4, kernel, stride, inner, 0, groups),
            "same": (2, 4, kernel, 1, "same", dilation, groups),
            "MaxPool": (kernel, stride, inner, dilation, False, ceil),
            "AvgPool": (kernel, stride, inner),
        }[kind]
        layer = getattr(nn, f"{kind.replace('same', 'Conv')}{rank}d")(*options)
        items = [torch.randn(2, *per_axis(5, 19 if rank < 3 else 8)) - 3 for _ in range(3)]
        with fallbacks() as slow:
            matches_loop(layer, items)
        assert not slow

    def test_a_window_too_wide_for_tiles(self, matches_loop):
        items = [torch.randn(2, *sides) for sides in ((20, 9), (33, 17), (8, 8))]
        matches_loop(nn.Conv2d(2, 3, 3, padding=13, dilation=13), items)

    def test_a_bad_item_spoils_no_other(self):
        items = [torch.randn(2, side, side) for side in (4, 5, 6)]
        items[1][:, 0, 0] = items[1][:, -1, -1] = torch.nan
        outs = nn.Conv2d(2, 2, 3, padding=1)(Ragged(items)).unbind()
        assert [int(out.isnan().sum()) for out in outs] == [0, 16, 0]


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, FLASH), (torch.float32, EFFICIENT)])
@pytest.mark.parametrize("heads", [4, 2])
def test_the_real_meta_functions_take_the_arguments(monkeypatch, dtype, kernel, heads):
    monkeypatch.setattr(varlen, "capability", lambda device: (9, 0))
    with FakeTensorMode(), Calls() as calls:
        q = Ragged(sequences((3, 9, 4), 4, 8, dtype=dtype)).requires_grad_()
        k = Ragged(sequences((5, 2, 7), heads, 8, dtype=dtype)).requires_grad_()
        out = F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
        out.sum().backward()
        assert (out._data.dims, k.grad._data.dims) == (q._data.dims, k._data.dims)
    assert calls.attention() == {kernel: 1, kernel.replace("forward", "backward"): 1}


def test_each_buckets_bias_starts_where_the_efficient_kernel_can_read_it():
    layout = tiling(((3, 2, 16, 12),), planning.Buckets(((0, 1), (2, 3)), 16))
    biases = [layout.bias(bucket, torch.empty(0, dtype=torch.float16, device="meta")) for bucket in (0, 1)]
    assert [(bias.shape[-1], bias.storage_offset() % 8) for bias in biases] == [(3, 0), (16, 0)]


def test_new_batches_bring_no_new_shapes():
    draw, seen = random.Random(0), []
    layers = [
        nn.Conv2d(3, 64, 7, 2, 3),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(64, 64, 3, 2, 1),
        nn.Conv2d(64, 8, 1, 2),
    ]
    model = nn.Sequential(*layers).to("meta")
    for _ in range(6):
        sides = [(draw.randint(32, 320), draw.randint(32, 320)) for _ in range(draw.randint(6, 12))]
        with Calls() as calls:
            model(Ragged([torch.empty(3, *side, device="meta") for side in sides]))
        seen.append({args[0].shape for args in calls.of["convolution"] + calls.of["max_pool2d_with_indices"]})
    assert len(seen[0]) <= 4 and all(shapes == seen[0] for shapes in seen)


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=60), st.floats(1e-12, 1e-8))
def test_on_the_ladder_the_sides_decide_the_slots(lengths, cell_s):
    buckets = planning.ladder([tuple(lengths)] * 2, len(lengths), cell_s)
    assert sorted(itertools.chain(*buckets.groups)) == list(range(len(lengths)))
    shapes = set()
    for group, slots in zip(buckets.groups, buckets.slots, strict=True):
        side = buckets.side(tuple(lengths), group)
        assert len(group) <= slots and max(lengths[item] for item in group) <= side
        shapes.add((side, slots))
    assert len(shapes) == len(dict(shapes)) <= 9


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def without_tf32(self):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    def test_attention_equals_the_loop(self, matches_loop, dtype):
        batches = [[(3, 3), (0, 0), (150, 150), (1, 1), (70, 70)], [(3, 140), (150, 9), (1, 1), (70, 70)]]
        for sizes, *options in itertools.product(
            batches, (False, True), (4, 2), ((64, 64), (20, 20), (32, 16))
        ):
            check_attention(matches_loop, sizes, dtype, *options, None, "cuda")

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_backward_sees_the_dropout_of_forward(self, dtype):
        q, k, v = (Ragged(sequences((30, 150, 70), 4, 64, dtype=dtype, device="cuda")) for _ in range(3))
        out = F.scaled_dot_product_attention(q, k, v.requires_grad_(), dropout_p=0.5)
        # The result is linear in the values, so both sums are the same form in the mask.
        (grad,) = torch.autograd.grad(out, v, out.detach())
        torch.testing.assert_close((grad.float() * v).sum(), out.float().square().sum(), rtol=1e-2, atol=0)

    @pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    def test_a_step_never_waits_for_the_device(self, backend):
        layer = encoder_layer(0.1, device="cuda")
        batch = Ragged(sequences((31, 151, 71), 16, device="cuda"))
        torch.cuda.set_sync_debug_mode("error")
        try:
            with sdpa_kernel(backend), torch.autocast("cuda", torch.bfloat16):
                layer(batch).mean(1).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    def test_a_compiled_layer_equals_the_loop(self, matches_loop, dtype):
        layer = encoder_layer(dtype=dtype, activation=F.gelu, device="cuda")
        compiled = torch.compile(layer, fullgraph=True)
        for lengths in [(3, 90, 4), (40, 2)]:
            items = sequences(lengths, 16, dtype=dtype, device="cuda")
            matches_loop(lambda x: (compiled if isinstance(x, Ragged) else layer)(x), items, tolerance=2e-2)

    def test_masks_and_tiles_equal_the_loop(self, matches_loop):
        layers = [
            nn.Conv2d(3, 32, 7, 2, 3),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(32, 8, 3),
            nn.ConvTranspose2d(8, 4, 2, 2),
        ]
        items = [torch.randn(3, side, 90 - side, device="cuda") for side in range(20, 70, 7)]
        matches_loop(nn.Sequential(*layers).cuda(), items, tolerance=1e-7)
        matches_loop(
            lambda x: F.scaled_dot_product_attention(x, x, x, x @ x.mT > -1),
            sequences((3, 150, 70), 4, 64, dtype=torch.float16, device="cuda"),
            tolerance=2e-2,
        )
