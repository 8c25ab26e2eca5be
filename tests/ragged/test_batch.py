"""The type itself: construction, conversions, sizes, autograd, nesting and loading."""

import copy
import doctest
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torchgauge import ragged
from torchgauge.ragged import Ragged, RaggedError, collate_fn, layouts

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:.*is deprecated")


def sequences(*lengths, width=4):
    return [torch.randn(length, width) for length in lengths]


@st.composite
def any_items(draw, smallest=0):
    """Items of any rank, ragged in any dimensions, and not contiguous."""
    n = draw(st.integers(1, 4))
    size = st.integers(smallest, 4)
    even = size.map(lambda k: [k] * n)
    columns = draw(st.lists(even | st.lists(size, min_size=n, max_size=n), max_size=4))
    shapes = [[column[item] for column in columns] for item in range(n)]
    return [torch.randn(shape[::-1]).permute(tuple(reversed(range(len(shape))))) for shape in shapes]


@given(any_items())
def test_round_trips(items):
    batch = Ragged(items)
    assert len(batch) == len(items)
    assert batch.numel() == sum(item.numel() for item in items)
    assert_close(list(batch), items)
    assert_close([batch[i] for i in range(-len(items), 0)], items)
    assert_close(list(pickle.loads(pickle.dumps(batch))), items)
    assert_close(list(copy.deepcopy(batch.map(torch.clone))), items)
    assert_close(list(Ragged.from_packed(*batch.to_packed(), shape=batch.shape)), items)


@settings(max_examples=50)
@given(any_items(smallest=1))
def test_padding_round_trips(items):
    padded, mask = Ragged(items).to_padded(fill=7)
    assert (padded.masked_select(~mask) == 7).all()
    assert_close(padded.masked_fill(~mask, 0), layouts.padded.pack(items))
    assert_close(list(Ragged.from_padded(padded, mask)), items)


@given(any_items(smallest=1), st.data())
def test_any_chain_of_views_matches_the_loop(items, data):
    batch, slices = Ragged(items), [item[None] for item in items]
    for _ in range(4):
        dim = st.integers(1, batch.dim())
        a, b = sorted([data.draw(dim), data.draw(dim)])
        steps = [lambda x: x.unsqueeze(a)]  # noqa: B023
        if b < batch.dim():
            steps += [
                lambda x: x.transpose(a, b),  # noqa: B023
                lambda x: x.flatten(a, b),  # noqa: B023
                lambda x: x.reshape(x.transpose(a, b).shape),  # noqa: B023
                lambda x: x.select(a, -1),  # noqa: B023
                lambda x: x + x.sum(a, keepdim=True),  # noqa: B023
            ]
        step = data.draw(st.sampled_from(steps))
        batch, slices = step(batch), [step(part) for part in slices]
        assert_close(list(batch), [part[0] for part in slices])


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "empty"),
        (5, "list of tensors"),
        ([torch.ones(2), torch.ones(2), torch.ones(2, 2)], "item 2 has rank 2, but item 0 has rank 1"),
        ([torch.ones(2), torch.ones(2, dtype=torch.int64)], "item 1 has dtype torch.int64"),
        ([torch.ones(2), torch.ones(2, device="meta")], "item 1 has device meta"),
        ([torch.ones(2), "text"], "item 1 is a str"),
        ([torch.ones(2), torch.ones(2).to_sparse()], "item 1 is a sparse"),
        ([[torch.ones(2)], []], "item 1 is an empty list"),
        ([[torch.ones(2)], torch.ones(2)], "item 1 is not a list"),
        ([[torch.ones(2)], [torch.ones(2), torch.ones(2, 2)]], "in item 1, tensor 1 has rank 2"),
    ],
)
def test_bad_items_are_named(items, message):
    with pytest.raises(RaggedError, match=message):
        Ragged(items)


@pytest.mark.parametrize("offsets", [[0], [1, 5], [0, 4], [0, 4, 3, 5], [0.0, 5.0], [[0, 5]]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(RaggedError, match="offsets"):
        Ragged.from_packed(torch.ones(5, 2), offsets)


def test_items_are_views_and_packed_values_are_not_copied():
    values = torch.zeros(5, 2)
    batch = Ragged.from_packed(values, torch.tensor([0, 2, 5]))
    batch.unbind()[0].add_(1)
    batch[1][0] = 2
    batch[1:].mul_(3)
    assert values[:, 0].tolist() == [1, 1, 6, 0, 0]
    assert batch.to_packed()[0].data_ptr() == values.data_ptr()


def test_indexing_the_batch_picks_items():
    items = sequences(3, 1, 4, 2)
    batch = Ragged(items)
    for index, chosen in [
        (slice(1, 3), [1, 2]),
        (slice(None, None, 2), [0, 2]),
        ([3, 0, 0], [3, 0, 0]),
        (torch.tensor([False, True, False, True]), [1, 3]),
        (np.array([-1]), [3]),
    ]:
        assert_close(list(batch[index]), [items[i] for i in chosen])
    assert_close(batch[2, 1:, 0], items[2][1:, 0])
    with pytest.raises(IndexError):
        batch[4]
    with pytest.raises(RaggedError, match="no item"):
        batch[2:2]


def test_repeated_items_can_be_picked_padded_and_packed():
    items = [torch.randn(length, 4, requires_grad=True) for length in (5, 9, 3)]
    twice, expected = Ragged(items).repeat_interleave(2, 0), [item for item in items for _ in range(2)]
    assert_close([twice[at] for at in range(-6, 6)], expected * 2)
    assert_close(list(twice.index_select(0, torch.tensor([5, 0, 2]))), [items[2], items[0], items[1]])
    assert_close(twice.to_padded(), Ragged(expected).to_padded())
    assert_close(twice.to_packed(), Ragged(expected).to_packed())
    twice.map(torch.sum).sum().backward()
    assert_close(items[1].grad, torch.full((9, 4), 2.0))
    with pytest.raises(IndexError, match="batch of 6 items"):
        twice[6]


def split_heads(x):
    return x.view(len(x), -1, 2, 2).transpose(1, 2).reshape(2 * len(x), -1, 2)


@pytest.mark.parametrize("fold", [split_heads, lambda x: x.repeat_interleave(2, 0)])
def test_rows_of_a_folded_batch_can_be_cut_repeated_and_written_to(fold):
    items = [torch.randn(length, 4, requires_grad=True) for length in (5, 9, 3)]
    folded, rows = fold(Ragged(items) * 2), [row.clone() for item in items for row in fold(item[None] * 2)]
    for target in folded, rows:
        target[3].mul_(3)
        target[-1] += 1
    folded[0, :2], rows[0][:2] = 7, 7
    assert_close(list(folded), rows)
    assert_close(folded[3, 1:, 0], rows[3][1:, 0])
    repeated = folded.repeat_interleave(torch.tensor([0, 1, 0, 2, 0, 0]), 0)
    assert_close(list(repeated), [rows[1], rows[3], rows[3]])
    losses = folded.square().sum(), sum(row.square().sum() for row in rows)
    assert_close(*(torch.autograd.grad(loss, items) for loss in losses))


@pytest.mark.parametrize("head", [0, 1, -1, -2])
def test_the_length_of_one_head_does_not_pass_for_every_items(head):
    def model(x):
        return x / len(split_heads(x)[head])

    with pytest.raises(RaggedError, match="first item alone"):
        model(Ragged([torch.randn(length, 4) for length in (5, 9, 3)]))


def test_index_select_and_repeat_interleave_pick_items():
    items = sequences(3, 1, 4)
    batch = Ragged(items)
    assert_close(list(batch.index_select(0, torch.tensor([2, 0]))), [items[2], items[0]])
    assert_close(list(batch.repeat_interleave(2, 0)), [item for item in items for _ in range(2)])
    counts = torch.tensor([0, 2, 1])
    assert_close(list(batch.repeat_interleave(counts, 0)), [items[1], items[1], items[2]])
    with pytest.raises(IndexError):
        batch.index_select(0, torch.tensor([3]))


def test_a_batch_of_scalars_prints_its_values():
    assert repr(Ragged([[1, 2], [4]]).sum(1)) == "Ragged([2], dtype=torch.int64, values: [3, 4])"


def test_torch_load_takes_a_batch_by_default():
    items, file = sequences(3, 1), io.BytesIO()
    torch.save([Ragged(items), Ragged([items, items[:1]])], file)
    file.seek(0)
    flat, nested = torch.load(file, weights_only=True)
    assert_close([list(flat), *map(list, nested)], [items, items, items[:1]])


def test_masks_and_lengths_of_the_usual_kinds():
    padded = torch.arange(12.0).view(2, 3, 2)
    assert_close(list(Ragged.from_padded(padded, [1, 3])), [padded[0, :1], padded[1]])
    left_padded = torch.tensor([[0, 1, 1], [0, 0, 0]])
    assert_close(list(Ragged.from_padded(padded, left_padded)), [padded[0, 1:], padded[1, :0]])
    images = [torch.randn(3, 2, 5), torch.randn(3, 4, 1)]
    padded, mask = Ragged(images).to_padded()
    assert_close(list(Ragged.from_padded(padded, mask[:, 0])), images)
    mask[0, 0, 0, 0] = False
    with pytest.raises(RaggedError, match="item 0 does not select a rectangular"):
        Ragged.from_padded(padded, mask)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("shapes", [[(3, 4), (1, 4)], [(2, 3, 4), (2, 5, 4)], [(2, 4), (2, 4)]])
def test_nested_round_trips_with_gradients(layout, shapes):
    items = [torch.randn(shape, requires_grad=True) for shape in shapes]
    nested = Ragged(items).to_nested(layout)
    assert nested.layout == layout
    assert_close(list(nested.unbind()), items)
    Ragged.from_nested(nested).square().sum().backward()
    assert_close([item.grad for item in items], [2 * item for item in items])


def test_sizes_are_values_per_item():
    b, c, h, w = Ragged([torch.ones(3, 4, 6), torch.ones(3, 5, 6)]).shape
    assert (b, c, w) == (2, 3, 6)
    assert ((h * w + 1) // 2).tolist() == [12, 15]
    assert math.ceil(h / 2).tolist() == [2, 3]
    assert (h > 0, h - h, max(h, 0) is h) == (True, 0, True)
    for force, name in [(int, "int"), (float, "float"), (range, "range"), (lambda k: bool(k == 4), "bool")]:
        with pytest.raises(RaggedError, match=rf"{name}\(\).*4\.\.5|{name}\(\).*False"):
            force(h)


def test_repr_and_to():
    batch = Ragged(sequences(3, 5)).to(torch.float16)
    assert repr(batch) == "Ragged([2, 3..5, 4], dtype=torch.float16, items: [3, 4], [5, 4])"
    assert batch not in (None, "text")
    assert batch.to("meta").sum(1).device.type == "meta"


def test_batches_built_apart_combine_only_if_their_sizes_agree():
    first, second = sequences(3, 5), sequences(3, 5)
    assert_close(list(Ragged(first) * Ragged(second)), list(map(torch.mul, first, second)))
    with pytest.raises(RuntimeError, match="must match"):
        Ragged(first) * Ragged(second[::-1])
    with pytest.raises(RaggedError, match="batches of 2 and 3 items"):
        Ragged(first) * Ragged(sequences(3, 5, 1))


@pytest.mark.parametrize("loose", [False, True])
def test_a_batch_is_a_leaf_like_any_tensor(loose):
    items = sequences(3, 5)
    batch = (Ragged(items).map(torch.clone) if loose else Ragged(items)).requires_grad_()
    assert batch.grad is None
    batch.square().sum().backward()
    batch.sin().backward(Ragged(items))
    assert_close(list(batch.grad), [2 * item + item * item.cos() for item in items])
    (grad,) = torch.autograd.grad(batch.exp(), batch, torch.ones_like(batch))
    assert_close(list(grad), [item.exp() for item in items])
    batch.grad = None
    assert batch.grad is None
    with pytest.raises(RaggedError, match="needs a gradient"):
        batch.sin().backward()


def test_hooks_see_a_batch():
    batch = Ragged(sequences(1, 2, width=1)).requires_grad_()
    batch.register_hook(lambda grad: grad * grad.size(1))
    batch.sum().backward()
    assert batch.grad.tolist() == [[[1]], [[2], [2]]]


def test_full_reductions_pool_the_real_elements():
    items = [torch.randn(3, 2, 5), torch.randn(3, 4, 1)]
    batch, pixels = Ragged(items), torch.cat([item.flatten(1) for item in items], 1)
    for name in ("sum", "mean", "max", "min", "std", "var", "norm", "median", "prod"):
        assert_close(getattr(batch, name)(), getattr(pixels, name)())
    assert_close(batch.var((0, 2, 3), keepdim=True), pixels.var(1).view(1, 3, 1, 1))
    assert_close(batch[batch > 0].mean(), pixels[pixels > 0].mean())
    assert torch.equal(batch, batch.clone()) and not torch.allclose(batch, batch + 1)


def test_map_takes_scripted_functions_and_other_arguments():
    def scale(x: torch.Tensor, y: torch.Tensor, factor: float):
        return (x @ y.T) * factor, x.sum()

    first, second = sequences(3, 5), sequences(2, 1)
    products, sums = Ragged(first).map(torch.jit.script(scale), Ragged(second), 2.0)
    assert_close(list(products), [x @ y.T * 2 for x, y in zip(first, second, strict=True)])
    assert_close(sums.to_dense(), torch.stack([x.sum() for x in first]))
    with pytest.raises(RaggedError, match="result for item 0 is a int"):
        Ragged(first).map(len)


def test_map_gives_images_the_loops_layout_and_keeps_writes(matches_loop):
    images, norm = [torch.randn(3, 2, 5), torch.randn(3, 4, 2)], torch.nn.InstanceNorm2d(3, affine=True)
    conv = torch.nn.Conv2d(3, 3, 1)
    matches_loop(lambda x: conv(x.map(norm) if isinstance(x, Ragged) else norm(x)), images)
    batch = Ragged(images)
    batch.map(lambda x: x.view(-1).mul_(2))
    assert_close(list(batch), [2 * image for image in images])


def test_two_levels():
    groups = [sequences(3, 1), sequences(2), sequences(4, 2, 5)]
    batch = Ragged([groups[0], Ragged(groups[1]), groups[2]]).requires_grad_()
    linear = torch.nn.Linear(4, 2)

    def model(x):
        return (linear(x * x).softmax(-2) + 1).sum(2)[..., 1:]

    def nested(x):
        return [list(group) for group in x.unbind()]

    assert (len(batch), batch.dim(), batch.shape[1].tolist()) == (3, 4, [2, 1, 3])
    assert_close(nested(pickle.loads(pickle.dumps(batch))), groups)
    assert_close(batch[2][1], groups[2][1])
    assert_close(nested(model(batch)), [[model(x[None, None])[0, 0] for x in group] for group in groups])
    assert_close(nested(batch.map(torch.mul, batch)), [[x * x for x in group] for group in groups])
    batch.square().sum().backward()
    assert_close(nested(batch.grad), [[2 * x for x in group] for group in groups])
    padded, mask = batch.to_padded()
    assert (padded.shape, int(mask.sum())) == ((3, 3, 5, 4), 17)
    for mixing in (lambda x: x.sum(1), lambda x: x.softmax(0), lambda x: x[:, 0], lambda x: x.sum((1, 2))):
        with pytest.raises(RaggedError, match="two-level"):
            mixing(batch)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda z: F.scaled_dot_product_attention(z, z, z),
        lambda z: F.group_norm(z, 1),
        lambda z: torch.cdist(z, z),
    ],
)
def test_pooled_leaves_of_different_groups_never_meet(mixing):
    with pytest.raises(RaggedError, match="two-level"):
        mixing(Ragged([sequences(3, 1), sequences(4, 2, 5)]).mean(2))


def test_data_loader_workers():
    samples = [{"x": torch.full((size, 2), float(size)), "rest": (size, np.ones(2))} for size in (3, 1, 2, 2)]
    loader = torch.utils.data.DataLoader(samples, batch_size=2, collate_fn=collate_fn, num_workers=1)
    first, second = loader
    assert_close([*first["x"], *second["x"]], [sample["x"] for sample in samples])
    assert first["rest"][0].tolist() == [3, 1]
    assert isinstance(second["x"], Ragged)


@pytest.mark.parametrize("layout", layouts.ALL.values(), ids=str)
@pytest.mark.parametrize("lengths", [(3, 5, 1), (2, 2)])
def test_every_layout_gives_the_loops_answer_for_rowwise_models(layout, lengths):
    items, model = sequences(*lengths), torch.nn.Linear(4, 5)
    assert_close(layout.unpack(layout.apply(model, layout.pack(items)), items), [model(x) for x in items])


@pytest.mark.parametrize("layout", [layouts.loop, layouts.padded, layouts.packed, layouts.ragged], ids=str)
def test_layouts_of_images(layout):
    items, model = [torch.randn(3, 2, 5), torch.randn(3, 4, 1)], torch.nn.Conv2d(3, 2, 1)
    assert_close(layout.unpack(layout.apply(model, layout.pack(items)), items), [model(x) for x in items])
    assert layouts.padding_share(items) == 1 - 14 / 40


def test_autocast_and_checkpointing(matches_loop):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    items = sequences(3, 4, 5, width=8)
    checkpoint = torch.utils.checkpoint.checkpoint
    matches_loop(
        lambda x: checkpoint(layer, src=x, use_reentrant=False), items, parameters=list(layer.parameters())
    )
    with torch.autocast("cpu"):
        matches_loop(layer.float(), [item.float() for item in items], grad=False, tolerance=0.05)


def test_a_plan_made_in_inference_mode_serves_training(matches_loop):
    items, weight = [torch.randn(2, size) for size in (11, 12, 13)], torch.randn(2, 2, 3)
    with torch.inference_mode():
        F.conv1d(Ragged(items), weight)
    matches_loop(lambda x: F.conv1d(x, weight), items)


@pytest.mark.parametrize("documented", [Ragged, ragged.fallbacks])
def test_docstring_examples(documented):
    result = doctest.DocTestRunner()
    for test in doctest.DocTestFinder(recurse=False).find(documented, globs={"torch": torch, **vars(ragged)}):
        result.run(test)
    assert result.tries and not result.failures
