"""A model has the same module names in a profile, in an estimate and in the check of its parameters."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchgauge.estimates import devices
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.operators.naming import parameter_names
from torchgauge.workloads import Step


class Net(nn.Module):
    def __init__(self, run=None):
        super().__init__()
        self.run, self.stem = run, nn.Linear(4, 4)
        self.heads = nn.ModuleDict({'a "b"': nn.Sequential(nn.Tanh())})

    def forward(self, x):
        return self.run(self, x)


def parts():
    net = Net()
    return lambda x: net.heads['a "b"'](net.stem(x))


def twins_and_a_temporary():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    return lambda x: nn.Softsign()(nn.Softsign()(first(second(x))).sin())


def shared():
    layer = nn.Linear(4, 4)
    return nn.Sequential(nn.Sequential(layer), nn.Sequential(nn.Tanh(), layer))


def stranger():
    scale = torch.jit.script(nn.Softsign())
    return Net(lambda net, x: scale(net.stem(x)))


def checkpointed():
    return Net(lambda net, x: checkpoint(net.heads['a "b"'], net.stem(x), use_reentrant=True))


def compiled_part():
    net = Net()
    stem = torch.compile(net.stem, backend="eager")
    return lambda x, net=net: stem(x)


def compiled_alias():
    net = Net(lambda net, x: net.quick(x))
    net.quick = torch.compile(net.stem, backend="eager")
    return net


EXPECTED = {
    parts: {"Net.stem": "Linear", "Net.heads.a _b_": "Sequential", "Net.heads.a _b_.0": "Tanh"},
    twins_and_a_temporary: {
        "Linear": "Linear",
        "Linear#2": "Linear",
        "Softsign": "Softsign",
    },
    shared: dict.fromkeys(["Sequential", "Sequential.0", "Sequential.1"], "Sequential")
    | {"Sequential.0.0": "Linear", "Sequential.1.0": "Tanh", "Sequential.1.1": "Linear"},
    stranger: {"Net": "Net", "Net.stem": "Linear", "Net.Softsign": "Softsign"},
    checkpointed: {
        "Net": "Net",
        "Net.stem": "Linear",
        "Net.heads.a _b_": "Sequential",
        "Net.heads.a _b_.0": "Tanh",
    },
    compiled_part: {"Net.stem": "Linear"},
    compiled_alias: {"Net": "Net", "Net.stem": "Linear"},
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("build", EXPECTED)
def test_profile_and_estimate_agree(profile_loop, build):
    def setup():
        run, x = build(), torch.ones(3, 4)
        return lambda: run(x).sum().backward()

    profiled = profile_loop(setup()).modules
    with FakeRun(devices.find("t4")) as capture:
        log = capture.step(Step(setup()))
    assert {each.name: each.class_name for each in profiled if each.calls} == EXPECTED[build]
    assert {name: log.module_classes[name] for name in log.module_order.forward_pre} == EXPECTED[build]
    assert {event.module for event in log.events} <= {"", *EXPECTED[build]}


def test_parameters_are_named_for_their_model_and_not_for_what_was_made_of_it():
    net = Net(lambda net, x: net.stem(x))
    made = torch.compile(net, backend="eager"), torch.export.export(net, (torch.ones(4),)).module()
    gc.collect()
    names = parameter_names()
    for each in (net, *made):
        assert sorted(names[id(x)] for x in each.parameters()) == ["Net.stem.bias", "Net.stem.weight"]
