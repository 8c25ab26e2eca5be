"""The one rule, over a table of operations and over the kinds of batch that take different paths."""
# ruff: noqa: E501 (a row of a table is one case)

import math

import pytest
import torch
import torch.nn.functional as F

from torchgauge.ragged import Ragged, RaggedError, fallbacks, ragged_slices, storage

D = 4
# The second has as many items as features, so that no size tells a weight from a batch.
LENGTHS = {"ragged": [3, 5, 2], "confusable": [4, 2, 4, 7], "equal": [3, 3], "single": [5]}
SIDES = {
    "ragged": [(4, 6), (5, 3), (3, 3)],
    "confusable": [(4, 4), (6, 4), (3, 4), (4, 4)],
    "equal": [(4, 5), (4, 5)],
    "single": [(3, 4)],
}
PACKS = {"packed": Ragged, "loose": lambda items: Ragged(items).map(torch.clone)}

ON_SEQUENCES = """
x.sin() + x * 2 - 1 / (x.abs() + 1) ** 2
2**x - (1 - x) % 3 + (-x).detach() // 1
torch.add(input=x, other=v, alpha=2), torch.pow(x, 3.0), torch.pow(2, x), torch.remainder(x, 2)
v * x + m[:1], v.exp() ** x, v.sin() / x.exp(), v.sin() - x, v.exp() % x.exp()
torch.where(x > 0, x, v), x.where(x < 0, 0.5), x.masked_fill(x[..., :1] > 0, 1.0)
torch.max(x, v), x.min(x * 2), x.clamp(min=v), torch.lerp(x, x.cos(), 0.3)
((x > 0) & (x < 1)) | ~(x > -1), (x > 0).float(), x.to(torch.int32) << 1
x.float() * torch.tensor(2.0), x[..., 0].float() * torch.tensor([2.0])
F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x, 0.2), F.hardswish(x), F.softplus(x), F.glu(x)
F.relu(x * 1, inplace=True), (x * 1).add_(v).mul_(x.cos()), (x * 1).clamp_(0, 1)
x - x.mean(1, keepdim=True), x / x.norm(dim=-1, keepdim=True), x * x.amax((1, 2), keepdim=True)
x[:, :, None] * x[:, None], x.unsqueeze(1) - x.unsqueeze(2)
x / x.shape[1], x.shape[1] * x, x * x.size(1) ** -0.5, x.sum(1) / x.size(1)
F.linear(x, m, v), x @ m, x @ v, torch.matmul(x, m[None]), m @ x.mT
x @ x.mT, x.mT @ x, torch.bmm(x, x.transpose(1, 2)).softmax(-1) @ x
torch.einsum("bld,bmd->blm", x, x), torch.einsum("bld,de->ebl", x, m).transpose(0, 1), torch.cdist(x, x + 1)
torch.addmm(v, x.view(-1, D), m).view(x.shape), x.flatten(0, 1).mm(m).view_as(x)
F.layer_norm(x, (D,), v, v), F.rms_norm(x, (D,), v), F.layer_norm(x, x.shape[1:]), F.normalize(x, dim=-1)
F.normalize(x), F.cosine_similarity(x, x + 1, dim=2), F.prelu(x.mT, v), F.prelu(x, v[:1])
x.softmax(-1), x.softmax(1), F.log_softmax(x, dim=1), torch.softmax(x.mT, 2), F.softmin(x, 1)
x.sum(1), x.sum(-1), x.sum((1, 2)), x.mean(1), x.mean(dim=(1, 2), keepdim=True), x.sum(axis=1)
x.amax(1), x.amin((1, 2)), x.max(1), x.min(-1), x.argmax(1), x.argmin(-1), x.median(1)
x.var(1), x.std(-1), torch.var_mean(x, (1, 2)), x.std(1, False), x.logsumexp(1), x.prod(1), x.norm(2, 1)
(x > 0).any(1), (x > -2).all(1), (x > 0).sum(1), x.count_nonzero(1), torch.linalg.vector_norm(x, 1, (1, 2))
x.cumsum(1), x.cumsum(2), x.sort(1), x.sort(), x.topk(2), x.topk(2, 1), x.flip(1), x.roll(1, 1), x.diff(dim=1)
x.transpose(0, 1).sin().transpose(0, 1), x.permute(2, 0, 1).sum(0), x.movedim(0, 2).cumsum(0).movedim(2, 0)
x.transpose(0, 1).reshape(x.size(1), x.size(0) * 2, 2).sin().reshape(-1, x.size(0), D).transpose(0, 1)
x.view(len(x), -1, 2, 2).transpose(1, 2), x.flatten(1), x.unflatten(2, (2, -1)), x.mT.reshape(len(x), -1)
x.reshape(-1, D).softmax(-1).reshape(len(x), -1, D), x.flatten().view(x.shape), x.reshape(len(x), D, -1)
x.view(len(x), -1, 2, 2).transpose(1, 2).flatten(0, 1).cumsum(1).unflatten(0, (len(x), 2))
x.reshape(len(x), x.size(1), 2, 2).permute(2, 0, 3, 1).unbind(0)
x.unsqueeze(0).squeeze(0), x[None][0], x[:, None].squeeze(1), x[..., :1].squeeze(-1), x.unsqueeze(-1).expand(-1, -1, -1, 3)
x[:, 0], x[:, -1, 1:], x[:, 1:], x[:, ::2, None], x[..., 0], x[:, x.size(1) - 1], x[:, : x.size(1) // 2]
x[:, [1, 0]], x[..., torch.tensor([3, 0])], x[:, [0, 1], [1, 2]], x.index_select(2, torch.tensor([0, 1, 1, 3]))
x[torch.arange(len(x)), x[..., 0].argmax(1)], x[torch.arange(len(x))[:, None], x[..., 0].argsort(1)]
x.gather(1, x.argsort(1)), x.take_along_dim(x.argsort(2), 2), m[x.argmax(-1)], F.one_hot(x.argmax(-1), D)
x.chunk(2, -1), x.split([1, 3], 2), x.split([1, x.size(1) - 1], 1), x.narrow(1, 1, 1), x.select(2, 1), x.unbind(2)
torch.cat([x, x.sin()], -1), torch.cat([x, x], 1), torch.stack([x, x * 2], 1), torch.stack([x, x]).sum(0)
torch.cat([v.expand(len(x), 1, D), x], 1), torch.cat([x, x]).sin().chunk(2)
x.repeat(1, 2, 1), x.repeat_interleave(2, 1), x.repeat_interleave(2, 0).view(len(x), -1), F.pad(x, (1, 0, 0, 2))
x.mean(1, keepdim=True).expand_as(x), v.expand_as(x), v.expand(x.shape), x[:, :1].expand(-1, x.size(1), -1)
x + torch.arange(x.size(1))[:, None], x + x.new_ones(x.shape), x * torch.ones((len(x), x.size(1), 1))
(x @ x.mT).masked_fill(torch.ones((x.size(1), x.size(1))).triu(1).bool(), -math.inf).softmax(-1), (x @ x.mT).tril()
torch.zeros_like(x), x.new_full(x.shape, 2.0), x + x.new_zeros(len(x), 1, D), v.detach().type_as(x.float()) * x.float()
torch.fft.rfft(x, dim=1).abs(), torch.linalg.svdvals(x), torch.view_as_complex(x.unflatten(2, (2, 2))).imag
F.conv1d(x.mT, m[:, :, None].repeat(1, 1, 3), v, padding=1), F.max_pool1d(x.mT, 2), F.adaptive_avg_pool1d(x.mT, 1)
F.batch_norm(x.mT, v, v.abs(), v, v), F.group_norm(x.mT, 2, v, v), F.instance_norm(x.mT)
F.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x, x @ x.mT)
F.mse_loss(x, x.sin(), reduction="none"), F.cross_entropy(x.mT, x.argmax(-1), reduction="none")
torch.distributions.Categorical(logits=x).entropy(), torch.distributions.Normal(x, 1).log_prob(x.sin())
x[:, : (x[..., 0] > -9).sum(1) - 1].mT.contiguous(), x[:, : (x[..., 0] > -9).sum(1) - 1].flip(1)
x[:, [-1, 0]], x.diff(dim=1, prepend=x[:, :1] * 2, append=x), (x > 0).cumsum(1), (x * 9).int().cumsum(1, dtype=torch.int8), (x * 9).long().argmin(1)
F.pad(x, (0, 0, 2, 1), value=3.0), torch.cat([x.new_empty(0), x], 1), torch.cat([x[:, :1], x.sin().float(), x], 1), x[torch.arange(len(x)), x[..., 0].argmin(1) - 1]
x * torch.arange(2, x.size(1) + 2)[None, :, None].float().cos(), x + v.gather(0, torch.arange(x.size(1)) % D)[:, None], x[..., -3:], x[..., 3:1], x[..., 1:9]
F.scaled_dot_product_attention(x, x, x, torch.ones((x.size(1), x.size(1))).tril().bool()), F.scaled_dot_product_attention(x, x, x, x[:, None, :, 0] > 0)
F.dropout(x, 0.5, training=False), x.contiguous(), x.clone(), x.detach(), x.double()
""".strip().splitlines()

ON_IMAGES = """
x * v[:, None, None] + x.mean((2, 3), keepdim=True), x * x.mean(1, keepdim=True), x - x.mean(3, keepdim=True)
x.sum(2), x.mean(3), x.amax((1, 3)), x.softmax(1), x.softmax(2), x.softmax(3), x.flatten(2).softmax(-1)
x.flatten(2).transpose(1, 2).sin().transpose(1, 2).reshape(x.shape), x.flatten(1), x.transpose(2, 3).flatten(2)
x + x.transpose(2, 3).clone().transpose(2, 3), x.transpose(2, 3).contiguous().transpose(2, 3) * x
F.layer_norm(x.permute(0, 2, 3, 1), (D,)).permute(0, 3, 1, 2), F.linear(x.movedim(1, -1), m), x @ x.mT
x.view(len(x), 2, 2, *x.shape[2:]).transpose(1, 2).reshape(x.shape), x.view(len(x), 2, -1).var(-1)
F.conv2d(x, m[:, :, None, None], v), F.conv2d(x, m[:, :, None, None], stride=2), F.conv2d(x, m[:, :, None, None], padding=1)
F.conv2d(x.transpose(2, 3), m.view(D, 1, 2, 2), groups=D, padding="same"), F.conv_transpose2d(x, m.view(D, 1, 2, 2), stride=2)
F.interpolate(x, size=(x.shape[2] * 2, x.shape[3] + 1), mode="bilinear"), F.interpolate(x, scale_factor=1.5)
F.interpolate(F.adaptive_avg_pool2d(x, 1), size=x.shape[-2:]), F.adaptive_max_pool2d(x, 2, return_indices=True)
F.max_pool2d(x, 2, return_indices=True), F.adaptive_avg_pool2d(x, (2, None)), F.avg_pool2d(x, x.shape[2:]), F.lp_pool2d(x, 2, 2)
F.pad(x, (1, 1, 2, 0), mode="reflect"), F.pad(x, (0, x.size(3) % 2, 0, x.size(2) % 2)), F.pixel_shuffle(x, 2)
F.fold(F.unfold(x, 2), x.shape[2:], 2), F.local_response_norm(x, 2), F.group_norm(x, 2), F.instance_norm(x, weight=v, bias=v)
F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False), x.rot90(1, (2, 3)), torch.fft.fft2(x).real
F.batch_norm(x, v, v.abs(), v, v), torch.cat([x, x], 1), torch.cat([x, x], 3), x[:, 1:3], x[:, :, 1:, :-1], x[..., 0]
F.cross_entropy(x, x.argmin(1), v.abs(), reduction="none"), F.cross_entropy(x, x.softmax(1), reduction="none")
""".strip().splitlines()

IN_PLACE = """
x[:, 0] = 1
x[:, 1:] += x[:, :1].clone()
x[..., :2] = x[..., 2:] * 2
x[..., 1].zero_()
x[:, 1:].mul_(v)
x[:, 1:][:, :1].relu_()
x[x > 0] = 0
x[x[..., 0] > 0] = v
x[:, [0, 1]] = v
x[torch.arange(len(x)), x[..., 0].argmax(1)] = v
x.transpose(1, 2).add_(v[:, None])
x.view(len(x), -1).mul_(2)
x.scatter_(2, x.argmax(2, keepdim=True), 5.0)
x.masked_fill_(x > 0, 2).cumsum_(1)
x -= x.mean(1, keepdim=True)
x.transpose(1, 2).contiguous().add_(1)
x.unsqueeze_(1).transpose_(1, 2)
x.view(len(x), -1).contiguous().add_(1)
x.mT.mT.contiguous().add_(1)
x.mT.unsqueeze(1).contiguous().add_(1)
x.mT.reshape(len(x), 2, 2, -1).add_(1)
x.diagonal(0, 1, 2).zero_()
x.unfold(1, 2, 2).mul_(v[:2])
torch.einsum("bld->bdl", x).add_(1)
torch.einsum("bld->bdl", x).contiguous().add_(1)
""".strip().splitlines()

ACROSS = """
x.softmax(0)
x.cumsum(0)
x.sum(0)
x.flip(0)
x.roll(1)
x.flipud()
torch.fft.fftshift(x)
x.masked_scatter(x > 0, torch.ones(99))
x.argmax()
x.nonzero()
x.unique()
x.repeat(2, 1, 1)
x.transpose(0, 1).flatten(0, 1)
x[:, None] - x[None]
torch.einsum("ald,bld->ab", x, x)
torch.vstack([x, x])
F.pad(x, (0, 0, 0, 0, 1, 0))
F.max_pool1d(x.permute(1, 2, 0), 3, 1, 1)
F.avg_pool1d(x.permute(1, 2, 0), 3, 1, 1, count_include_pad=False)
F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3)
F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3, dropout_p=0.1)
F.scaled_dot_product_attention(x, x.mean(1)[None], x.mean(1)[None])
torch.nn.MultiheadAttention(D, 2, dropout=0.1)(x, x, x, need_weights=False)
F.group_norm(x.permute(1, 2, 0), 1)
F.group_norm(0 * x.permute(1, 2, 0), 1)
F.instance_norm(x.permute(2, 0, 1)[None])
F.local_response_norm(x.transpose(0, 1), 3)
F.pad(x.permute(1, 2, 0), (1, -1), mode="circular")
F.interpolate(x.permute(1, 2, 0), size=3)
torch.zeros(3, 5, 4).add_(x)
x.item()
torch.isin(torch.arange(3), x)
""".strip().splitlines()


def scope():
    generator = torch.Generator().manual_seed(1)
    v, m = (torch.randn(shape, generator=generator, requires_grad=True) for shape in ((D,), (D, D)))
    return {"torch": torch, "F": F, "math": math, "D": D, "v": v, "m": m}


def check(matches_loop, source, items):
    names = scope()
    if "batch_norm" in source or "cross_entropy" in source:
        names["v"] = names["v"].detach()  # Running statistics and class weights take no gradient.
    for pack in PACKS.values():
        matches_loop(
            eval(f"lambda x: ({source})", names), items, parameters=[names["v"], names["m"]], pack=pack
        )


@pytest.mark.parametrize("source", ON_SEQUENCES)
def test_sequences(matches_loop, source):
    for lengths in LENGTHS.values():
        check(matches_loop, source, [torch.randn(length, D) for length in lengths])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("source", ON_IMAGES)
def test_images(matches_loop, source):
    for sides in SIDES.values():
        check(matches_loop, source, [torch.randn(D, *side) for side in sides])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("source", ON_IMAGES)
def test_images_that_are_stored_plane_by_plane(matches_loop, monkeypatch, source):
    monkeypatch.setattr(storage, "PLANE", 1)
    items = [torch.randn(D, *side) for side in SIDES["ragged"]]
    assert storage.is_planar(Ragged(items).to_packed()[0])
    check(matches_loop, source, items)


@pytest.mark.parametrize("source", IN_PLACE)
def test_writes_reach_the_batch(matches_loop, source):
    names = scope()

    def model(x):
        x = x * 1
        exec(source, {**names, "x": x})
        return x

    for lengths in LENGTHS.values():
        for pack in PACKS.values():
            matches_loop(model, [torch.randn(k, D) for k in lengths], parameters=[names["v"]], pack=pack)


@pytest.mark.parametrize(
    "source",
    [
        "x[:, 1:]",
        "x.unfold(2, 2, 1)",
        "x[..., :1].expand_as(x)",
        "x.permute(0, 2, 3, 1).reshape(len(x), -1, D)",
        "x.permute(0, 2, 3, 1).reshape(len(x), -1, 2)",
        "x.permute(0, 2, 3, 1).unsqueeze(1).flatten(1)",
    ],
)
def test_a_write_shows_in_what_is_a_view_in_the_loop_and_in_nothing_else(matches_loop, source):
    def model(x):
        x = x * 1
        other = eval(source, {"x": x, "D": D})
        x += 1
        return other

    for pack in PACKS.values():
        matches_loop(model, [torch.randn(D, *side) for side in SIDES["ragged"]], pack=pack)


@pytest.mark.parametrize("lengths", [[3, 0, 2], [0, 0], [0]])
@pytest.mark.parametrize(
    "source",
    [
        "F.gelu(F.linear(F.layer_norm(x, (D,)), m)) + v, x * x.sum(1, keepdim=True)",
        "x.sum(1), x.mean(1), x.softmax(1), x.softmax(2), x.cumsum(1), x.flip(1), x[:, 1:]",
        "x @ x.mT, x.mT @ x, F.scaled_dot_product_attention(x, x, x), torch.cat([x, x], 1)",
        "x.view(len(x), x.size(1), 2, 2).transpose(1, 2).flatten(2), x.flatten(1), x.unflatten(2, (-1, 2))",
    ],
)
def test_items_of_length_zero(matches_loop, source, lengths):
    check(matches_loop, source, [torch.randn(length, D) for length in lengths])


@pytest.mark.parametrize("source", ACROSS)
def test_mixing_unequal_items_is_refused(source):
    with pytest.raises(RaggedError, match=r"across the batch|into a plain tensor"):
        eval(source, {**scope(), "x": Ragged([torch.randn(length, D) for length in (3, 5, 2)])})


@pytest.mark.parametrize(
    "source",
    [
        "x.softmax(0)",
        "x @ x.T",
        "x.T @ x",
        "torch.cdist(x, x)",
        "x[:, 0].argsort()",
        "x[:, 0].topk(2).indices",
        "x.tril()",
        "x.roll(1, 0)",
        "x.repeat(2, 1)",
        "x.mean(0)",
        "x[:, None] - x[None]",
        "torch.cov(x)",
        "torch.fft.fftn(x)",
        "F.batch_norm(x, None, None, training=True).to_dense() if isinstance(x, Ragged) else F.batch_norm(x, None, None, training=True)",
        "x.clone().cumsum_(0) + 0",
        "F.scaled_dot_product_attention(x, x, x)",
        "F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)",
        "F.max_pool1d(x.T, 3, 1, 1)",
        "F.group_norm(x.T[None], 1)",
        "F.instance_norm(x.T[None])",
        "F.local_response_norm(x[None], 3)",
        "F.one_hot(x.argmax(1))",
        "x[x[:, 0] > 99]",
        "x.H.ravel()",
        "torch.isin(x.argmax(1), x.argmin(1))",
        "torch.searchsorted(x[:, 0].sort()[0], x[:, 1].sort()[0])",
        "(torch.manual_seed(0), torch.nn.TransformerEncoderLayer(D, 2, 8, 0.0, batch_first=True)(x[None]))[1]",
        "(torch.manual_seed(0), torch.nn.GRU(D, 2, batch_first=True)(x[None])[0])[1]",
        "(torch.manual_seed(0), torch.nn.LSTM(D, 2)(x)[0])[1]",
    ],
)
def test_mixing_pooled_items_means_what_it_does_on_a_tensor(source):
    items = [torch.randn(length, D) for length in (3, 5, 2, 4)]
    names = {**scope(), "Ragged": Ragged}
    actual = eval(source, {**names, "x": Ragged(items).mean(1)})
    expected = eval(source, {**names, "x": torch.stack([item.mean(0) for item in items])})
    torch.testing.assert_close(actual.to_dense() if isinstance(actual, Ragged) else actual, expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, d: x + d[:, None],
        lambda x, d: torch.cat([d[:, None], x], 1),
        lambda x, d: x @ d[:, :, None],
        lambda x, d: torch.einsum("bld,bd->bl", x, d),
        lambda x, d: d.gather(1, x.argmax(-1)),
        lambda x, d: x.gather(1, (d[:, None] > 0).long()),
        lambda x, d: x.scatter(1, (d[:, None] > 0).long(), 1.0),
        lambda x, d: d[:, None].expand_as(x),
        lambda x, d: d[:, None].expand(-1, x.size(1), -1) * x,
        lambda x, d: x[torch.arange(len(x)), (d[:, 0] > 0).long()],
        lambda x, d: F.scaled_dot_product_attention(d[:, None], x, x),
        lambda x, d: F.cross_entropy(x.sum(1), d.argmax(1), reduction="none"),
    ],
)
@pytest.mark.parametrize("lengths", LENGTHS.values())
def test_a_plain_tensor_that_runs_along_the_batch_is_cut_by_item(model, lengths):
    items, rows = [torch.randn(length, D) for length in lengths], torch.randn(len(lengths), D)
    expected = [model(item[None], row[None])[0] for item, row in zip(items, rows, strict=True)]
    torch.testing.assert_close(list(model(Ragged(items), rows).unbind()), expected)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("lengths", [[3, 5], [2, 1, 4, 2]])
def test_recurrent_layers_get_their_own_initial_state(matches_loop, kind, lengths):
    layer = kind(D, 4, num_layers=2, batch_first=True, bidirectional=True)

    def model(x):
        out, state = layer(x)
        return out, (state[0] if kind is torch.nn.LSTM else state).transpose(0, 1)

    matches_loop(model, [torch.randn(length, D) for length in lengths], parameters=list(layer.parameters()))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_cross_entropy_over_ragged_positions(reduction):
    items, target = [torch.randn(length) for length in (3, 5, 2)], torch.tensor([2, 4, -100])
    padded = Ragged(items).to_padded(-math.inf)[0]
    losses = [F.cross_entropy(x, target, reduction=reduction) for x in (Ragged(items), padded)]
    torch.testing.assert_close(*losses)


def test_fallbacks_names_what_ran_item_by_item():
    x = Ragged([torch.randn(length, D) for length in (3, 5)])
    with fallbacks() as outer:
        x.flip(1).flip(1)
        with fallbacks() as inner:
            x.cumsum(1).cumsum(2).sin().sum(1)
    assert (outer, inner) == ({"flip": 2, "cumsum": 1}, {"cumsum": 1})


def test_a_trial_draws_no_random_numbers():
    items = [torch.ones(D, length, 2) for length in (3, 5, 2)]
    torch.manual_seed(3)
    expected = [F.dropout2d(item[None])[0] for item in items]
    torch.manual_seed(3)
    torch.testing.assert_close(list(F.dropout2d(Ragged(items)).unbind()), expected)


def test_a_write_that_could_not_reach_a_view_is_refused():
    x = Ragged([torch.randn(D, 3, 4), torch.randn(D, 2, 5)])
    flat = x.view(2, -1)
    for target in (flat, x, flat[:, 1:]):
        with pytest.raises(RaggedError, match="should share memory"):
            target.zero_()
    del flat, target
    assert not x.zero_().any()


def test_ragged_slices_lets_a_size_cut_a_table(matches_loop):
    table = torch.randn(1, 9, D, requires_grad=True)
    items = [torch.randn(length, D) for length in (3, 5, 2)]
    with pytest.raises(RaggedError, match="ragged_slices"):
        table[:, : Ragged(items).size(1)]
    with ragged_slices():
        matches_loop(lambda x: x + table[:, : x.size(1)], items, parameters=[table])


def test_a_custom_function_cannot_lose_gradients_silently():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    x = Ragged([torch.ones(2), torch.ones(3)]).requires_grad_()
    with pytest.raises(RaggedError, match=r"autograd\.Function"):
        Double.apply(x)
    x.map(Double.apply).sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 2, 2]]


def test_no_trial_gives_wrong_pivots_to_a_kernel_that_trusts_them():
    factors, pivots = torch.linalg.lu_factor(torch.randn(3, 4, 5))
    expected = torch.lu_unpack(factors, pivots)
    if torch.__version__ < "2.14":
        with pytest.raises(RaggedError, match="cannot be found out safely"):
            torch.lu_unpack(Ragged(factors.unbind()), pivots)
        pivots = Ragged(pivots.unbind())
    actual = torch.lu_unpack(Ragged(factors.unbind()), pivots)
    torch.testing.assert_close([part.to_dense() for part in actual], list(expected))
