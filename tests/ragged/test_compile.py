"""`torch.compile` on a batch: one graph for all lengths where it can be, and always the loop's answer."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from torchgauge.ragged import Ragged, RaggedError, products

LENGTHS = [(3, 5), (2, 6, 4), (1, 17, 9, 9, 30)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def sequences(lengths, width=8):
    return [torch.randn(length, width) for length in lengths]


def check(matches_loop, model, *, inputs=1, parameters=(), backend="aot_eager", tolerance=1e-9, **options):
    """Hold the compiled model to the loop on several batches, and count those that compiled something."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, **{"fullgraph": True} | options)
    parameters = list(model.parameters() if isinstance(model, nn.Module) else parameters)
    counts = set()
    for lengths in LENGTHS:
        batches = [sequences(lengths), sequences([length + 1 for length in lengths[::-1]])][:inputs]
        matches_loop(
            lambda *xs: (compiled if isinstance(xs[0], Ragged) else model)(*xs),
            *batches,
            parameters=parameters,
            tolerance=tolerance,
        )
        counts.add(counter.frame_count)
    return len(counts - {0})


@pytest.mark.parametrize(("training", "dynamic"), [(True, None), (False, True)])
def test_a_stock_encoder_is_one_graph_for_all_lengths(matches_loop, training, dynamic):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, norm_first=not training)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).train(training)
    assert check(matches_loop, model, dynamic=dynamic) == 1


def test_a_sequence_first_causal_decoder_layer(matches_loop):
    layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0)

    def model(x, memory):
        mask = None if isinstance(x, Ragged) else nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return layer(x.transpose(0, 1), memory.transpose(0, 1), mask, tgt_is_causal=True).transpose(0, 1)

    assert check(matches_loop, model, inputs=2, parameters=layer.parameters()) == 1


def test_attention_written_by_hand(matches_loop):
    project, scale = nn.Linear(8, 16), torch.randn(8, requires_grad=True)

    def model(x):
        b, t, c = x.shape
        normed = scale * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        q, k, v = (part.view(b, t, -1, 4).transpose(1, 2) for part in project(normed).split([8, 4, 4], dim=2))
        q = torch.cat([-q[..., 2:], q[..., :2]], -1)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + out.transpose(1, 2).contiguous().view(b, t, c)
        x += 1
        return F.relu(1 - x / 2, inplace=True).softmax(-1), torch.where(x > 0, scale.exp() ** x, 2**x).sum(2)

    assert check(matches_loop, model, parameters=[scale, *project.parameters()]) == 1


def test_generated_code(matches_loop, monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", products.has_onednn_linear)
    torch.set_default_dtype(torch.float32)
    try:
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, F.gelu, batch_first=True)
        assert check(matches_loop, layer, backend="inductor", tolerance=1e-4) == 1
    finally:
        torch.set_default_dtype(torch.float64)


@pytest.mark.parametrize(
    "source",
    [
        "x.sin().cumsum(1) * 2",
        "x - x.mean(1, keepdim=True)",
        "x.cos().softmax(1) / x.size(1)",
        "x.sin()[:, 1:] + 1",
        "x.sin().view(len(x), -1, 4) + 1",
        "x.sin().map(torch.cos) * (x.size(1) + 1)",
        "Ragged(x.sin().unbind()) + 1 if isinstance(x, Ragged) else x.sin() + 1",
    ],
)
def test_other_operations_end_the_graph_and_stay_right(matches_loop, source):
    source = source.replace(
        "x.sin().map(torch.cos)", "(x.map(torch.cos) if isinstance(x, Ragged) else x.cos())"
    )
    check(matches_loop, eval(f"lambda x: {source}", {"torch": torch, "Ragged": Ragged}), fullgraph=False)


def test_lengths_that_are_equal_or_do_not_fit():
    compiled = torch.compile(lambda x, y: x * y.sin(), backend="eager")
    for lengths in [(3, 5), (4, 4), (6,), (0, 2)]:
        xs, ys = sequences(lengths), sequences(lengths)
        assert_close(
            list(compiled(Ragged(xs), Ragged(ys))), [x * y.sin() for x, y in zip(xs, ys, strict=True)]
        )
    with pytest.raises(RuntimeError):
        compiled(Ragged(sequences((3, 5))), Ragged(sequences((5, 3))))
    per_item = torch.tensor([1.0, 2.0]).view(2, 1, 1)
    xs = sequences((3, 5))
    assert_close(
        list(compiled(Ragged(xs), per_item)), [x * y.sin() for x, y in zip(xs, per_item, strict=True)]
    )


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(lambda x: x.sin() * 2, backend=counter, fullgraph=True)
    for lengths in LENGTHS:
        items = sequences(lengths)
        out = step(step(Ragged(items)))
        assert type(out) is Ragged
        assert_close(list(out), [(item.sin() * 2).sin() * 2 for item in items])
    assert counter.frame_count == 1
    torch.save(out, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file), step(step(Ragged(items))))


def test_views_and_writes_are_the_loops(matches_loop):
    inner = lambda x: (x.mul_(2), x.transpose(1, 2), x[..., :2])  # noqa: E731
    compiled = torch.compile(inner, backend="aot_eager", fullgraph=True)

    def model(x):
        same, turned, part = (compiled if isinstance(x, Ragged) else inner)(x)
        assert same is x and not turned.is_contiguous() and not part.is_contiguous()
        part.contiguous().zero_()
        turned.add_(1)
        return x

    matches_loop(model, sequences((3, 5)), grad=False)


def test_backward_sees_the_dropout_of_forward():
    def model(q, v):
        q, v = (x.unflatten(2, (2, 4)).transpose(1, 2) for x in (q, v))
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5).transpose(1, 2).flatten(2)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    q, v = (Ragged(sequences((9, 5, 7))) for _ in range(2))
    out, again = compiled(q, v.requires_grad_()), compiled(q, v)
    # The result is linear in the values, so both sums are the same form in the mask.
    (grad,) = torch.autograd.grad(out, v, out.detach())
    assert_close((grad * v).sum(), out.square().sum())
    assert not torch.equal(out, again)


def test_autocast(matches_loop):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, F.gelu, batch_first=True).float()
    items = [item.float() for item in sequences((3, 5))]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    model = torch.autocast("cpu", torch.bfloat16)(lambda x: (compiled if isinstance(x, Ragged) else layer)(x))
    matches_loop(model, items, tolerance=5e-2)


def test_a_custom_backward_is_not_lost():
    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad

    with pytest.raises(RaggedError, match="would lose the gradients"):
        torch.compile(lambda x: Straight.apply(x), backend="eager")(
            Ragged(sequences((3, 5))).requires_grad_()
        )
