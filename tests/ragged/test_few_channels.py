"""Images of few channels, which are stored plane by plane."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchgauge.ragged import Ragged, shifts, storage, strips


def pair(draw, least, most):
    return draw.randint(least, most), draw.randint(least, most)


def test_pooling_on_strips_equals_the_loop(matches_loop):
    draw = random.Random(0)
    with torch.no_grad(), mock.patch.object(strips, "max_pool", wraps=strips.max_pool) as used:
        for _ in range(20):
            channels, kernel = draw.randint(1, 4), pair(draw, 1, 5)
            items = [torch.randn(channels, *pair(draw, 24, 70)) for _ in range(draw.randint(2, 12))]
            padding = tuple(draw.randint(0, side // 2) for side in kernel)
            items[0][0, -1, 3] = torch.nan
            matches_loop(nn.MaxPool2d(kernel, pair(draw, 1, 6), padding, pair(draw, 1, 2)), items, grad=False)
    assert used.call_count == 20


@pytest.mark.parametrize("seed", range(25))
def test_a_convolution_by_shifts_equals_the_loop(matches_loop, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(shifts, "_MOST_ELEMENTS", draw.choice([1, 60_000, 1 << 20]))
    channels, halves, dilation = draw.randint(1, 4), pair(draw, 0, 3), pair(draw, 1, 3)
    sides = [(1, 1), (40, 2), (2, 40), *(pair(draw, 40, 60) for _ in range(3))]
    items = [torch.randn(channels, *each) for each in draw.sample(sides, len(sides))]
    # What is not finite must not reach the next row, or the next image.
    for item in items[::2]:
        item[0, 0, -1], item[-1, -1, 0] = torch.nan, torch.nan
    kernel = [2 * half + 1 for half in halves] if any(halves) else 3
    layer = nn.Conv2d(channels, draw.randint(1, 7), kernel, 1, "same", dilation, bias=seed % 2)
    with torch.no_grad(), mock.patch.object(shifts, "by_shifts", wraps=shifts.by_shifts) as used:
        matches_loop(layer, items, grad=False)
        matches_loop(lambda x: layer(F.max_pool2d(x, 1)), items, grad=False)
    assert used.call_count == 2


@pytest.mark.parametrize("options", [{"padding": 0}, {"padding": 3}, {"padding": 3, "stride": 2}], ids=str)
def test_the_result_goes_on_as_in_the_loop(matches_loop, options):
    conv = nn.Conv2d(3, 3, 7, **options)
    items = [torch.randn(3, *size) for size in [(30, 40), (25, 33), (50, 31)]]
    with torch.no_grad():
        matches_loop(lambda x: conv(conv(x).relu_()).view(len(x), -1), items, grad=False)
        matches_loop(lambda x: nn.MaxPool2d(2)(conv(x)).flatten(2).mul_(2), items, grad=False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels", [1, 3])
def test_layers_and_their_gradients_equal_the_loops(matches_loop, channels):
    items = [torch.randn(channels, *size) for size in [(30, 40), (25, 33), (50, 31)]]
    for layer in (
        *(nn.Conv2d(channels, outputs, k, padding="same") for outputs in (2, 8) for k in (2, 3, 7)),
        nn.GroupNorm(1, channels),
        nn.BatchNorm2d(channels).eval(),
        nn.AdaptiveAvgPool2d(1),
        nn.ReflectionPad2d(2),
        nn.Upsample((9, 9), mode="bilinear"),
        lambda x: x - x.mean(3, keepdim=True),
        lambda x: x.amax((2, 3)),
        lambda x: x.softmax(2),
    ):
        matches_loop(layer, items)


@pytest.mark.parametrize("channels", [1, 2, 3, 12, 20])
@pytest.mark.parametrize("sides", [[(30, 40), (25, 33), (50, 31)], [(3, 4), (0, 2), (5, 1)]], ids=str)
def test_work_along_the_channels_equals_the_loop(matches_loop, channels, sides):
    items = [torch.randn(channels, *each) for each in sides]
    labels = [torch.randint(channels, each) for each in sides]
    for layer in (
        lambda x: x.softmax(1),
        lambda x: F.log_softmax(x.transpose(1, 2), 2),
        lambda x: x.cumsum(1),
        lambda x: x.sort(1, True),
        lambda x: x.topk(1, 1),
        lambda x: F.glu(torch.cat([x, x.cos()], 1), 1),
        F.normalize,
    ):
        matches_loop(layer, items)
    matches_loop(lambda x, y: F.nll_loss(x.log_softmax(1), y, reduction="none"), items, labels)
    matches_loop(lambda x, y: F.cross_entropy(x, y, reduction="none"), items, labels)


@pytest.mark.parametrize("channels", [3, 12])
def test_a_softmax_over_channels_goes_on_as_in_the_loop(matches_loop, channels):
    def written_through_a_view(x):
        out = x.softmax(1)
        out[:, 1:].mul_(2)
        return out.view(len(x), -1)

    items = [torch.randn(channels, *size) for size in [(30, 40), (25, 33), (50, 31)]]
    matches_loop(written_through_a_view, items, grad=False)
    for layer in nn.Conv2d(channels, 9, 3), nn.Conv2d(channels, 2, 1), nn.BatchNorm2d(channels).eval():
        matches_loop(nn.Sequential(nn.Softmax(1), layer, nn.MaxPool2d(2)), items)


@pytest.mark.parametrize("classes", [2, storage.FEW_CLASSES - 1])
def test_softmax_gets_few_classes_as_planes(classes):
    """On rows that do not fill a vector, it takes over ten times as long."""
    x = Ragged([torch.randn(classes, *size) for size in [(30, 40), (25, 33)]])
    with torch.profiler.profile(record_shapes=True) as run:
        x.softmax(1), F.log_softmax(x, 1), F.cross_entropy(x, x.argmax(1))
    shapes = [
        each.input_shapes[0] for each in run.events() if each.name.endswith("_softmax") and "::_" in each.name
    ]
    assert [shape[-2:] for shape in shapes] == [[classes, 30 * 40 + 25 * 33]] * 3


def test_kernels_get_one_channel_with_the_loops_strides():
    """With the strides of channels last, which fit as well, some take ten times as long."""
    items = [torch.randn(1, *size) for size in [(30, 40), (25, 33)]]
    assert [part.stride() for part in Ragged(items)._data.slices()] == [x[None].stride() for x in items]
