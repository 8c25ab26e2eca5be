"""Every bucketed operator against the loop, over random sizes and settings."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchgauge.ragged import Ragged, fallbacks, planning, products
from torchgauge.ragged.arguments import leaves
from torchgauge.ragged.ops import pointwise

pytestmark = pytest.mark.usefixtures("any_plan")
some = settings(max_examples=30)
lengths = st.lists(st.integers(0, 12), min_size=1, max_size=7)


@st.composite
def images(draw, channels, ranks=(1, 2, 3), smallest=1):
    """Some of these are large enough to move item by item, and not by index."""
    rank = draw(st.sampled_from(ranks))
    largest = draw(st.sampled_from([6, 24])) if rank < 3 else 7
    sizes = draw(st.lists(st.tuples(*[st.integers(smallest, largest)] * rank), min_size=1, max_size=6))
    return [torch.randn(channels, *size) for size in sizes]


def per_axis(data, rank, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * rank))


def check(matches_loop, model, *batches):
    """Hold the model to the loop, by fast paths alone; where the loop fails, so must the batch."""
    try:
        for items in zip(*batches, strict=True):
            model(*(item[None] for item in items))
    except RuntimeError:
        with pytest.raises(RuntimeError):
            model(*map(Ragged, batches))
        assume(False)
    with fallbacks() as slow:
        matches_loop(model, *batches)
    assert not slow


@some
@given(images(4, smallest=2), st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_convolution(matches_loop, items, groups, transposed, data):
    rank = items[0].dim() - 1
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    kernel, stride, dilation = (per_axis(data, rank, 1, high) for high in (3, 3, 2))
    extra = {"output_padding": tuple(step - 1 for step in stride)} if transposed else {}
    check(
        matches_loop,
        kind(4, 8, kernel, stride, per_axis(data, rank, 0, 2), dilation=dilation, groups=groups, **extra),
        items,
    )


@some
@given(images(2, smallest=3), st.booleans(), st.data())
def test_max_pool(matches_loop, items, ceil, data):
    rank = items[0].dim() - 1
    kernel, stride, dilation = (per_axis(data, rank, 1, high) for high in (3, 3, 2))
    padding = tuple(data.draw(st.integers(0, size // 2)) for size in kernel)
    pool = getattr(nn, f"MaxPool{rank}d")(kernel, stride, padding, dilation, ceil_mode=ceil)
    check(matches_loop, pool, [item - 5 for item in items])  # Negative, so that padding with zeros would win.


@some
@given(images(2, smallest=3), st.booleans(), st.booleans(), st.data())
def test_average_pool(matches_loop, items, ceil, count_padding, data):
    rank = items[0].dim() - 1
    kernel, stride = per_axis(data, rank, 1, 3), per_axis(data, rank, 1, 3)
    padding = tuple(data.draw(st.integers(0, size // 2)) for size in kernel)
    check(matches_loop, getattr(nn, f"AvgPool{rank}d")(kernel, stride, padding, ceil, count_padding), items)


@some
@given(
    images(2, ranks=[2]),
    st.sampled_from(["nearest", "bilinear", "bicubic", "area"]),
    st.sampled_from([1, 1.5, 2]),
)
def test_interpolation(matches_loop, items, mode, scale):
    check(matches_loop, lambda x: F.interpolate(x, scale_factor=scale, mode=mode), items + items[:1])


@some
@given(images(3), st.booleans(), st.data())
def test_reductions_and_softmax(matches_loop, items, keepdim, data):
    dims = data.draw(st.lists(st.integers(1, items[0].dim()), min_size=1, unique=True))
    check(
        matches_loop,
        lambda x: (
            x.sum(dims, keepdim),
            x.mean(dims, keepdim),
            x.amax(dims, keepdim),
            x.log_softmax(dims[0]),
        ),
        items,
    )


@some
@given(images(3, smallest=2), st.sampled_from([0.1, None]))
def test_batch_norm_in_training_pools_the_real_elements(items, momentum):
    items = [item.requires_grad_() for item in items]
    norm = getattr(nn, f"BatchNorm{items[0].dim() - 1}d")(3, momentum=momentum)
    reference = nn.BatchNorm1d(3, momentum=momentum)
    expected = reference(torch.cat([item.flatten(1) for item in items], 1)[None])[0]
    actual = torch.cat([out.flatten(1) for out in norm(Ragged(items)).unbind()], 1)
    seed = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())
    torch.testing.assert_close(
        torch.autograd.grad(actual, [*items, norm.weight], seed),
        torch.autograd.grad(expected, [*items, reference.weight], seed),
    )


@some
@given(images(3) | images(9), st.sampled_from(["mean", "sum"]), st.sampled_from([0.0, 0.1]))
def test_losses_pool_the_real_elements(items, reduction, smoothing):
    items = [item.requires_grad_() for item in items]
    labels = [torch.randint(3, item.shape[1:]) for item in items]
    options = {
        "weight": torch.rand(len(items[0])),
        "ignore_index": 1,
        "label_smoothing": smoothing,
        "reduction": reduction,
    }

    def losses(x, target):
        return F.cross_entropy(x, target, **options), F.smooth_l1_loss(x, x.sin() * 3, reduction=reduction)

    actual = losses(Ragged(items), Ragged(labels))
    expected = losses(
        torch.cat([item.flatten(1) for item in items], 1)[None],
        torch.cat([t.flatten() for t in labels])[None],
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)
    torch.testing.assert_close(
        torch.autograd.grad(actual, items), torch.autograd.grad(expected, items), equal_nan=True
    )


@some
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=7),
    st.booleans(),
    st.booleans(),
)
def test_scaled_dot_product_attention(matches_loop, sizes, causal, grouped):
    queries = [torch.randn(4, size, 3) for size, _ in sizes]
    keys, values = ([torch.randn(2 if grouped else 4, size, width) for _, size in sizes] for width in (3, 5))
    options = {"is_causal": causal, "enable_gqa": grouped, "scale": 0.7}
    check(matches_loop, lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), queries, keys, values)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=6),
    st.fixed_dictionaries(
        dict.fromkeys(["batch_first", "cross", "causal", "weights", "average", "bias"], st.booleans())
    ),
)
def test_multi_head_attention(matches_loop, sizes, case):
    width = 6 if case["cross"] else 8
    attention = nn.MultiheadAttention(
        8, 2, bias=case["bias"], kdim=width, vdim=width, batch_first=case["batch_first"]
    )
    for parameter in attention.parameters():
        nn.init.normal_(parameter, std=0.5)

    def model(x, memory):
        if not case["batch_first"]:
            x, memory = x.transpose(0, 1), memory.transpose(0, 1)
        memory = memory if case["cross"] else x
        mask = None
        if case["causal"] and not isinstance(x, Ragged):
            mask = (
                torch.ones(x.size(case["batch_first"] + 0), memory.size(case["batch_first"] + 0))
                .triu(1)
                .bool()
            )
        options = {"need_weights": case["weights"], "average_attn_weights": case["average"]}
        out, weights = attention(x, memory, memory, attn_mask=mask, is_causal=case["causal"], **options)
        return out if case["batch_first"] else out.transpose(0, 1), weights

    batches = [torch.randn(size, 8) for size, _ in sizes], [torch.randn(size, width) for _, size in sizes]
    with fallbacks() as slow:
        matches_loop(model, *batches, parameters=list(attention.parameters()))
    assert not slow


def test_attention_with_masks_and_extra_keys_runs_item_by_item(matches_loop):
    attention = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)
    items = [torch.randn(size, 4) for size in (3, 5, 2, 4)]
    matches_loop(lambda x: attention(x, x, x, key_padding_mask=x[..., 0] > 0.5), items)


def test_a_mask_that_says_more_than_the_causal_hint_is_obeyed_where_torch_obeys_it(matches_loop):
    attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def model(x):
        ones = torch.ones((x.size(1), x.size(1)))
        return attention(x, x, x, attn_mask=(ones.triu(1) + ones.tril(-2)).bool(), is_causal=True)

    matches_loop(model, [torch.randn(size, 4) for size in (3, 5, 2)])


@settings(max_examples=15)
@given(lengths, st.booleans(), st.booleans())
def test_transformer_encoder(matches_loop, sizes, norm_first, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).train(training)
    check(matches_loop, model, [torch.randn(size, 8) for size in sizes])


def test_causal_transformer_with_a_decoder(matches_loop):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def run(source, target):
        # For the batch any mask will do: the hint says what it is.
        mask = model.generate_square_subsequent_mask(target.size(1) if not isinstance(target, Ragged) else 9)
        return model(source, target, tgt_mask=mask, tgt_is_causal=True)

    batches = ([torch.randn(size, 8) for size in sizes] for sizes in ((3, 5, 4), (4, 2, 6)))
    matches_loop(run, *batches, parameters=list(model.parameters()))


@some
@given(lengths)
def test_embedding_and_products_of_batches(matches_loop, sizes):
    embedding = nn.Embedding(7, 4, padding_idx=0)

    def model(tokens):
        x = embedding(tokens)
        return (x @ x.mT) @ x

    with fallbacks() as slow:
        matches_loop(model, [torch.randint(7, (size,)) for size in sizes], parameters=[embedding.weight])
    assert not slow


@pytest.mark.parametrize("shape", [(64,), (3, 64)])
@pytest.mark.skipif(not products.has_onednn_linear(), reason="needs a torch with oneDNN")
def test_large_float32_products_by_onednn(shape, monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", lambda: True)
    linear = nn.Linear(64, 96).float()
    items = [torch.randn(size, *shape).float().requires_grad_() for size in (1000, 37, 600)]

    def derivatives(pack):
        out = torch.cat(list(pack(lambda x: linear(x).tanh_() @ linear.weight)))
        first = torch.autograd.grad(out.square().mean(), [*items, *linear.parameters()], create_graph=True)
        return out, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), linear.weight)

    actual = derivatives(lambda model: model(Ragged(items)))
    torch.testing.assert_close(actual, derivatives(lambda model: map(model, items)), rtol=1e-4, atol=1e-5)
    with torch.inference_mode():
        torch.testing.assert_close(list(linear(Ragged(items))), list(map(linear, items)))


@pytest.mark.parametrize(("slow", "rows", "calls"), [(True, 256, 1), (False, 256, 0), (False, 2048, 1)])
@pytest.mark.skipif(not products.has_onednn_linear(), reason="needs a torch with oneDNN")
def test_where_mkl_lags_a_little_only_the_largest_products_leave_it(slow, rows, calls, monkeypatch):
    monkeypatch.setattr(products, "_mkl_lags", lambda: True)
    monkeypatch.setattr(products, "mkl_is_slow", lambda: slow)
    monkeypatch.setattr(products, "onednn_linear", spy := mock.Mock(wraps=products.onednn_linear))
    x, weight = torch.randn(rows, 256).float(), torch.randn(256, 256).float()
    torch.testing.assert_close(products.rows_times(x, weight), x @ weight.T, rtol=1e-4, atol=1e-4)
    assert spy.call_count == calls


def test_a_batch_too_large_for_the_allocator_to_reuse_runs_a_call_per_item(matches_loop, monkeypatch):
    monkeypatch.setattr(pointwise, "_UNREUSED_BYTES", 1 << 20)
    items = [torch.randn(16, 48, side) for side in (50, 70, 60)]
    assert pointwise.prefers_items(Ragged(items))
    conv, norm = nn.Conv2d(16, 24, 1), nn.BatchNorm2d(16).eval()

    def model(x):
        return x.relu() * x + x.mean(1, keepdim=True), conv(x).relu_(), conv(x.sin()), norm(x)

    with fallbacks() as slow:
        matches_loop(model, items, parameters=list(conv.parameters()))
        with torch.no_grad():
            matches_loop(model, items, grad=False)
    assert not slow


def test_large_images_of_three_channels_and_wide_kernels(matches_loop):
    items = [torch.randn(3, 60, side) for side in (70, 80)]
    layers = [
        nn.Conv2d(3, 3, 1),
        nn.BatchNorm2d(3).eval(),
        nn.Conv2d(3, 3, 3, padding=1),
        nn.MaxPool2d(3, 1, 1),
    ]
    check(matches_loop, nn.Sequential(*layers, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 7)), items)


def test_second_derivatives_pass_through_buckets():
    conv = nn.Conv1d(2, 2, 3, padding=1)
    items = [torch.randn(2, size, requires_grad=True) for size in (3, 4, 5)]
    assert torch.autograd.gradgradcheck(lambda *xs: conv(Ragged(xs)).tanh().softmax(2).unbind(), items)


@pytest.mark.parametrize("op", [lambda x: x.softmax(2), lambda x: F.max_pool1d(x, 3, 1, 1)])
def test_one_long_item_pads_no_other(op):
    x = Ragged([torch.randn(8, size) for size in [20] * 63 + [2000]])
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.extend(part.numel() for part in leaves(out) if type(part) is torch.Tensor)
            return out

    with Watch():
        assert op(x).numel() == x.numel()
    assert 0 < max(sizes) <= 2 * x.numel()


def test_a_bad_item_does_not_spoil_its_bucket():
    items = [torch.randn(size, 8) for size in (4, 5, 6)]
    items[0][-1] = torch.nan
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    assert [bool(out.isfinite().all()) for out in layer(Ragged(items)).unbind()] == [False, True, True]


def test_dropout_scales_and_drops_real_elements():
    values = F.dropout(Ragged([torch.ones(900), torch.ones(100)]), 0.25).to_packed()[0]
    assert set(values.tolist()) == {0, 4 / 3}
    assert 0.2 < (values == 0).double().mean() < 0.3


def test_instance_norm_moves_its_running_statistics_once():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    items = [torch.randn(2, size) for size in (3, 6)]
    copies = [copy.deepcopy(norm) for _ in items]
    expected = [alone(item[None])[0] for alone, item in zip(copies, items, strict=True)]
    torch.testing.assert_close(list(norm(Ragged(items)).unbind()), expected)
    torch.testing.assert_close(norm.running_var, (copies[0].running_var + copies[1].running_var) / 2)


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300)), min_size=1, max_size=40),
    st.floats(1e-12, 1e-4),
)
def test_no_bucket_holds_more_than_twice_its_real_elements(sizes, cell_s):
    groups = planning.plan(
        torch.device("cpu"), list(zip(*sizes, strict=True)), len(sizes), cell_s, cell_s / 4
    ).groups
    assert sorted(item for group in groups for item in group) == list(range(len(sizes)))
    for group in groups:
        heights, widths = zip(*(sizes[item] for item in group), strict=True)
        assert len(group) * max(heights) * max(widths) <= 2 * sum(sizes[i][0] * sizes[i][1] for i in group)
