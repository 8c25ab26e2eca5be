import textwrap

import pytest

from torchgauge.explain.profile_script import profile_script, script
from torchgauge.records.options import Options
from torchgauge.records.profile import ProfileOptions
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.sources import resolve

PRELUDE = """\
import os, sys, time, torch
from pathlib import Path
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
HERE = Path(__file__).parent
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 1)
    def forward(self, x):
        return self.second(self.first(x).relu())
net, x = Net(), torch.randn(4, 8)
"""


@pytest.fixture(scope="package")
def launcher():
    """One fork server for all, since importing torch takes longer than most of these scripts do."""
    with Launcher(threads=1, timeout_s=300) as shared:
        shared.preload(script.ScriptSession)
        yield shared


@pytest.fixture
def write_script(tmp_path):
    """Write a script that has a small `net` and its input `x`."""

    def write(text, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def profiled(launcher, write_script):
    """The result of a brief `profile --script` of this text."""

    def run(text, *args, step=None, **wanted):
        (case,) = launcher.plan(resolve(write_script(text), True, args, step)).cases
        options = Options(warmup_s=0.0, max_warmup_s=0.0)
        wanted = ProfileOptions(budget_s=0.01, **wanted)
        (result,) = profile_script(launcher, case, options, wanted, lambda _: None, None)
        return result

    return run
