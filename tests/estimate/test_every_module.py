"""Every module of `torch.nn`, in each form of input, as a GPU estimate against a real run on the CPU."""

import os
import warnings
from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from torchgauge._torch.fakes import TorchDispatchMode, spelled_out
from torchgauge.estimates import devices
from torchgauge.estimates.capture import values
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.estimates.steps import PricedStep
from torchgauge.workloads import Step

pytest.importorskip("expecttest")
# Importing torch's tests would forbid every later test to set a flag of cuDNN.
with warnings.catch_warnings(action="ignore"), mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore")
# torch's tests have hundreds of samples of some modules.
SAMPLES_PER_FORM = int(os.environ.get("TORCHGAUGE_SAMPLES", "1"))


def floats(*shape):
    return torch.randn(shape).requires_grad_()


def ids(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) % 10


def jagged(*row):
    return torch.nested.nested_tensor([torch.randn(n, *row) for n in (5, 9, 3)], layout=torch.jagged)


def packed():
    return rnn.pack_padded_sequence(floats(3, 7, 8), [4, 7, 2], batch_first=True, enforce_sorted=False)


def unpooling(dims):
    pool = getattr(nn, f"MaxPool{dims}d")(2, return_indices=True)
    return lambda: (getattr(nn, f"MaxUnpool{dims}d")(2), *pool(floats(2, 3, *[4] * dims)))


def plain(name, shape, *args, inputs=1, **options):
    return lambda: (getattr(nn, name)(*args, **options), *(floats(*shape) for _ in range(inputs)))


def decoder():
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 8), 2), floats(5, 2, 16), floats(7, 2, 16)


IMAGES = (2, 4, 6, 6)
WITHOUT_OPTIONS = """Dropout Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout RReLU Flatten Identity
    Softsign Hardsigmoid"""
WITH_A_SIZE = """PixelShuffle PixelUnshuffle ChannelShuffle Unfold CrossMapLRN2d UpsamplingNearest2d
    UpsamplingBilinear2d"""
RANKS = {"linear": 1, "bicubic": 2, "trilinear": 3, "area": 2, "nearest-exact": 3}
# What torch's own samples leave out. Each gives a module and its arguments.
OTHERS = {
    **{name: plain(name, IMAGES) for name in WITHOUT_OPTIONS.split()},
    **{name: plain(name, IMAGES, 2) for name in WITH_A_SIZE.split()},
    **{name: plain(name, (4, 6), inputs=2) for name in ("CosineSimilarity", "PairwiseDistance")},
    **{f"TripletMargin{kind}": plain(f"TripletMargin{kind}", (4, 6), inputs=3)
       for kind in ("Loss", "WithDistanceLoss")},
    **{f"Upsample {mode}": plain("Upsample", (2, 3, *[4] * dims), scale_factor=2, mode=mode)
       for mode, dims in RANKS.items()},
    **{f"Lazy{kind}{dims}d": plain(f"Lazy{kind}{dims}d", (2, 3, *[4] * dims))
       for kind in ("BatchNorm", "InstanceNorm") for dims in (1, 2, 3)},
    **{f"MaxUnpool{dims}d": unpooling(dims) for dims in (1, 2, 3)},
    **{f"{name} packed": lambda name=name: (getattr(nn, name)(8, 6, 2), packed())
       for name in ("RNN", "GRU", "LSTM")},
    "Dropout1d": plain("Dropout1d", (2, 4, 6)),
    "SyncBatchNorm": plain("SyncBatchNorm", IMAGES, 4),
    "TransformerDecoder": decoder,
    "LazyLinear": plain("LazyLinear", (4, 6), 5),
    "Unflatten": plain("Unflatten", (4, 6), 1, (2, 3)),
    "Fold": plain("Fold", (2, 12, 9), 4, 2),
    "NLLLoss2d": lambda: (nn.NLLLoss2d(), floats(2, 10, 3, 3), ids(2, 3, 3)),
    "AdaptiveLogSoftmaxWithLoss": lambda: (nn.AdaptiveLogSoftmaxWithLoss(16, 10, [4]), floats(9, 16), ids(9)),
    "Linear weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), floats(3, 8)),
    "Conv1d spectral": lambda: (nn.utils.parametrizations.spectral_norm(nn.Conv1d(3, 8, 2)), floats(3, 8)),
    "DataParallel": lambda: (nn.DataParallel(nn.Linear(8, 8)), floats(3, 8)),
    "Embedding renormed": lambda: (nn.Embedding(10, 8, max_norm=1.0), ids(3, 4)),
    "Embedding sparse": lambda: (nn.Embedding(10, 8, sparse=True), ids(3, 4)),
    "EmbeddingBag": lambda: (nn.EmbeddingBag(10, 8, mode="max"), ids(3, 4)),
    "EmbeddingBag sparse": lambda: (nn.EmbeddingBag(10, 8, sparse=True), ids(3, 4)),
    "EmbeddingBag weighted": lambda: (nn.EmbeddingBag(10, 8, mode="sum"), ids(12), ids(3), floats(12)),
    "Sequential jagged": lambda: (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout()), jagged(8)),
    "RMSNorm jagged": lambda: (nn.RMSNorm(8), jagged(8)),
    "Softmax jagged": lambda: (nn.Softmax(1), jagged(8)),
}  # fmt: skip


def tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def step_of(module, args, kwargs, training):
    def step():
        with torch.set_grad_enabled(training):
            results = tensors(module.train(training)(*args, **kwargs))
            results = [each.values() if each.is_nested else each for each in results]
            if losses := [each.sum() for each in results if each.requires_grad and training]:
                sum(losses).backward(retain_graph=True)
        return [each.shape for each in results]

    return step


class Products(TorchDispatchMode):
    """Counts a real run's FLOPs. torch's counter cannot see into some operators, and miscounts groups."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if any(kind.__name__ == "NestedTensor" for kind in types):
            return NotImplemented
        if func.overloadpacket in (aten._trilinear, aten.linear, aten.matmul) or func.namespace == "torch_nn":
            with self:
                return spelled_out(func)(*args, **kwargs)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__.rstrip("_")
        if name == "convolution_backward":
            pixels = args[1] if args[7] else args[0]
            self.flops += 2 * sum(args[10][:2]) * args[2].numel() * pixels.numel() // pixels.shape[1]
        elif name in ("mv", "dot", "vdot"):
            self.flops += 2 * args[0].numel()
        elif formula := flop_registry.get(getattr(aten, name, None)):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


def real_run(step):
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH), Products() as counter:
            return step(), counter.flops
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def check(run, step, shapes, flops):
    found = []
    priced = PricedStep(run.step(Step(lambda: found.extend(step())), warm_up=False), devices.find("h100-sxm"))
    works = [priced.works[event.call] for event in priced.log.events]
    assert found == shapes and priced.timeline().total_s >= 0
    assert not [
        call.name for call, work in zip(priced.log.calls, priced.works, strict=True) if work.kind == "unknown"
    ]
    # In backward, fused attention computes its scores again, and cuDNN the gradient of the first state.
    fused = [work.geometry for work in works if work.kind == "attention" and work.geometry.backward]
    ours = sum(work.matrix_flops for work in works) - sum(2 * each.scores * each.width for each in fused)
    assert flops <= ours <= flops * (1.1 if any(work.kind == "recurrent" for work in works) else 1)


@pytest.fixture(autouse=True)
def without_values(monkeypatch):
    """The samples are small, and should be as fake as a model's tensors."""
    monkeypatch.setattr(values, "_MOST_FLOATS", 1)


def chosen(samples):
    """For each form of input, samples that are evenly spread over the module's options."""
    forms = defaultdict(list)
    for at, sample in reversed(list(enumerate(samples))):
        if given := sample.forward_input:
            dims = tuple(each.dim() for each in tensors((given.args, given.kwargs)))
            forms[dims, *map(type, given.args)].append(at)
    for places in forms.values():
        yield from places[:: max(len(places) // SAMPLES_PER_FORM, 1)][:SAMPLES_PER_FORM]


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_torchs_samples_have_the_shapes_and_flops_of_a_real_run(info):
    def samples(device, training):
        torch.manual_seed(0)
        return info.module_inputs_func(info, device, torch.float32, training, training)

    def step(sample, device, training):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(device, torch.float32)
        return step_of(module, given.args, given.kwargs, training)

    for training in (True, False) if info.train_and_eval_differ else (True,):
        real = samples("cpu", training)
        expected = {at: real_run(step(real[at], "cpu", training)) for at in chosen(real)}
        with FakeRun(devices.find("a100-sxm-80")) as run:
            fake = samples("cuda", training)
            for at, (shapes, flops) in expected.items():
                check(run, step(fake[at], "cuda", training), shapes, flops)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_modules_and_inputs_have_them_too(name):
    def step(device):
        module, *args = OTHERS[name]()
        return step_of(module.to(device), [each.to(device) for each in args], {}, "Sync" not in name)

    expected = real_run(step("cpu"))
    with FakeRun(devices.find("a100-sxm-80")) as run:
        check(run, step("cuda"), *expected)


def test_no_module_is_left_out():
    classes = {
        name for name, each in vars(nn).items() if isinstance(each, type) and issubclass(each, nn.Module)
    }
    tested = {info.module_cls.__name__ for info in module_db} | {name.split()[0] for name in OTHERS}
    assert {name for name in classes - tested if "forward" in vars(getattr(nn, name))} <= {
        "Module",
        "ModuleList",
        "ModuleDict",
    }
