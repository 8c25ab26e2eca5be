"""A write reaches what it reaches in the loop, and nothing else, or the batch raises."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torchgauge.ragged import Ragged, RaggedError

D = 4
KINDS = {
    "sequences": [(3, D), (5, D), (4, D)],
    "with a sequence of length 1": [(3, D), (1, D), (4, D)],
    "equal sequences": [(3, D), (3, D)],
    "images": [(D, 4, 6), (D, 6, 4), (D, 3, 4)],
}
STEPS = """
x.contiguous()
x.contiguous()
x.reshape(len(x), -1)
x.flatten(1, 2)
x.flatten(-2)
x.view(len(x), -1)
x.transpose(1, -1)
x.mT
x.movedim(1, -1)
x.unsqueeze(2)
x[:, 0]
x[:, 1:]
x[:, ::2]
x[..., :2]
x[..., 1]
x.narrow(1, 0, 1)
x.chunk(2, -1)[1]
x.unbind(-1)[0]
x.unflatten(-1, (2, -1))
x.diagonal(0, 1, 2)
x.unfold(-1, 2, 2)
x.detach()
x * 2
x.sin() + x
x.clone()
x.clone(memory_format=torch.contiguous_format)
x.contiguous(memory_format=torch.channels_last)
x.to(memory_format=torch.channels_last)
x.float().double()
x.flip(1)
x.softmax(-1)
x.masked_fill(x > 0, 1.0)
torch.where(x > 0, x, 0.5)
torch.cat([x, x], 1)
F.max_pool2d(x, 1)
F.normalize(x, dim=-1)
F.layer_norm(x, x.shape[-1:])
""".strip().splitlines()
WRITES = ["x.add_(1)", "x[..., 0] = 7", "x.cumsum_(-1)"]


def chain(steps, write, written):
    """A model that keeps every intermediate result, writes to one of them, and returns them all."""

    def model(x):
        values = [x * 1]
        for step in steps:
            if values[-1].dim() < 3 and step not in STEPS[:3]:
                continue  # It might work along the batch.
            values.append(eval(step, {"x": values[-1], "torch": torch, "F": F}))
        exec(write, {"x": values[min(written, len(values) - 1)]})
        return values

    return model


def outcome(model, items, pack=Ragged):
    """Assert that each result is the loop's, and tell whether any raised instead."""
    try:
        looped = [model(item[None]) for item in items]
    except (RuntimeError, IndexError, ValueError):
        return "invalid"
    if any(len(out) != 1 for out in looped[0]):
        return "invalid"
    try:
        outs = model(pack(items))
    except RaggedError:
        return "raised"
    found = "right"
    for out, expected in zip(outs, zip(*looped, strict=True), strict=True):
        try:
            actual = list(out.unbind())
        except RaggedError:
            found = "raised"
        else:
            assert_close(actual, [one[0] for one in expected])
    return found


def random_chains(kind, count):
    rng = random.Random(kind)
    for _ in range(count):
        steps = rng.choices(STEPS, k=rng.randint(1, 3)) + rng.choices(STEPS[:5])
        pack = rng.choice([Ragged, lambda items: Ragged(items).map(torch.clone)])
        yield (steps, rng.choice(WRITES), rng.randint(0, len(steps))), pack


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_after_any_chain_is_right_or_raises(kind):
    items = [torch.randn(shape) for shape in KINDS[kind]]
    found = []
    for case, pack in random_chains(kind, 300):
        try:
            found.append(outcome(chain(*case), items, pack))
        except AssertionError as error:
            raise AssertionError(case) from error
    assert found.count("right") > 100


@pytest.mark.parametrize(
    "steps",
    [
        ["x[:, 1:]", "x.contiguous()"],
        ["x[:, 0]", "x.contiguous()"],
        ["x[..., :2]", "x.contiguous()"],
        ["x.mT", "x * 2", "x.contiguous()"],
        ["x.mT", "x.clone()", "x.mT", "x.contiguous()"],
        ["x.mT", "x.contiguous()", "x.contiguous()"],
        ["x.mT", "x + 1", "x.reshape(len(x), -1)"],
        ["x[:, 1:]", "x.reshape(len(x), -1)"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("written", [0, -2, -1])
def test_contiguous_and_reshape_copy_where_the_loop_does(matches_loop, steps, written):
    matches_loop(chain(steps, "x.add_(1)", written), [torch.randn(shape) for shape in KINDS["sequences"]])


def test_an_item_of_middle_size_may_be_the_one_that_is_contiguous():
    model = chain(["x.mT", "x.contiguous()", "x.unfold(-1, 2, 2)", "x.contiguous()"], "x.add_(1)", 2)
    assert outcome(model, [torch.randn(length, D) for length in (3, 5, 4)]) == "raised"


def test_a_convolution_keeps_channels_last():
    items = [torch.randn(shape) for shape in KINDS["images"]]
    conv = torch.nn.Conv2d(D, D, 3, padding=1)
    for layer in (conv, lambda x: conv(x.contiguous(memory_format=torch.channels_last))):
        assert layer(Ragged(items)).is_contiguous() == layer(items[0][None]).is_contiguous()
    assert conv.to(memory_format=torch.channels_last)(Ragged(items)).permute(0, 2, 3, 1).is_contiguous()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_item_of_length_one_outdates_only_what_it_shares(mode):
    items = [torch.randn(length, D) for length in (3, 1, 4)]
    with mode():
        x = Ragged(items)
        query = x[..., :2].mT.contiguous().mul_(2)
        assert_close(list(query), [2 * item[:, :2].T for item in items])
        assert_close(list(x[..., 2:] + 0), [item[:, 2:] for item in items])
        with pytest.raises(RaggedError, match="should share memory"):
            x.sum(1)


@pytest.mark.parametrize(
    "write", [lambda x: x[1].zero_(), lambda x: x.unbind()[0].zero_(), lambda x: x.map(torch.zero_)]
)
def test_a_write_through_an_item_of_a_copied_view_is_noticed(write):
    for read in (Ragged.to_padded, torch.sin, lambda x: torch.cat([x, x], 1)):
        x = Ragged([torch.randn(shape) for shape in KINDS["images"]])
        write(x.view(len(x), -1))
        with pytest.raises(RaggedError, match="should share memory"):
            read(x)


@pytest.mark.parametrize(
    "source",
    [
        "x.diagonal().zero_()",
        "x.fill_diagonal_(0)",
        "x.T.reshape(-1, 3).mul_(2)",
        "x.view(-1)[::3] = 0",
        "x[[2, 0]] = 1",
        "x[x[:, 0] > 0] = 1",
        "torch._foreach_mul_([x], 2)",
        "torch.cumsum(x.clone(), 0, out=x)",
    ],
)
@pytest.mark.parametrize("pool", [lambda x: x.mean(1), lambda x: x.max(1)[0]])
def test_a_write_across_pooled_items_is_right_or_raises(source, pool):
    x = pool(Ragged([torch.randn(shape) for shape in KINDS["sequences"]]))
    plain = x.to_dense().clone()
    exec(source, {"x": plain, "torch": torch})
    try:
        exec(source, {"x": x, "torch": torch})
        actual = x.to_dense()
    except RaggedError as error:
        assert "should share memory" in str(error)
    else:
        assert_close(actual, plain)


def test_a_batch_that_is_used_again_and_again_forgets_its_old_copies():
    x = Ragged([torch.randn(shape) for shape in KINDS["with a sequence of length 1"]])
    for _ in range(20):
        x.mT.contiguous().view(len(x), -1)
    assert len(x._links) <= 2


def test_a_copy_does_not_keep_its_source_alive():
    x = Ragged([torch.randn(shape) for shape in KINDS["images"]])
    memory = weakref.ref(x.to_packed()[0].untyped_storage())
    flat = x.view(len(x), -1)
    del x
    gc.collect()
    assert memory() is None
    assert not flat.zero_().any()
