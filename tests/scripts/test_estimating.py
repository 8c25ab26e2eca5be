"""Estimating scripts for a GPU that is not here."""

import json
import math

import psutil
import pytest

from torchgauge.estimates import devices
from torchgauge.estimates.capturing import session
from torchgauge.estimates.steps import estimated_peak
from torchgauge.workloads.sources import resolve

H100 = devices.find("h100-sxm")
WIDE = """
net = nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False) for _ in range(4)))
{load}
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for (batch,) in DataLoader(TensorDataset(torch.randn(64, 2**14)), 2, num_workers=2, pin_memory=True):
    net(batch.cuda()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(net.state_dict(), HERE / "best.pt")
"""


@pytest.fixture
def captured(launcher, write_script):
    """A script's log, and the memory that its capture took."""

    def run(text):
        launcher.preload(session.Captures)
        (case,) = launcher.plan(resolve(write_script(text), True)).cases
        with launcher.host(session.Captures, H100) as worker:
            return worker.remote.log(case), psutil.Process(worker.pid).memory_info().rss

    return run


def write_holes(path, form):
    """A checkpoint of 4 GiB that takes no room on the disk."""
    shapes = {f"{layer}.weight": (2**14, 2**14) for layer in range(4)}
    if form == "torch":
        import torch

        with torch.serialization.skip_data():
            torch.save({name: torch.empty(shape) for name, shape in shapes.items()}, path)
        return
    size = 4 * math.prod(shapes["0.weight"])
    places = {name: [at * size, (at + 1) * size] for at, name in enumerate(shapes)}
    header = json.dumps(
        {k: {"dtype": "F32", "shape": v, "data_offsets": places[k]} for k, v in shapes.items()}
    )
    with path.open("wb") as file:
        file.write((1024).to_bytes(8, "little") + header.encode().ljust(1024))
        file.truncate(8 + 1024 + 4 * size)


@pytest.mark.parametrize(
    ("form", "load"),
    [
        ("torch", "net.cuda().load_state_dict(torch.load(HERE / 'weights'))"),
        ("torch", "net.load_state_dict(torch.load(HERE / 'weights', map_location='cuda'), assign=True)"),
        (
            "safetensors",
            "net.cuda().load_state_dict(__import__('safetensors.torch').torch.load_file(HERE / 'weights'))",
        ),
    ],
)
def test_large_weights_are_loaded_in_little_memory_and_never_saved(captured, tmp_path, form, load):
    pytest.importorskip(form)
    write_holes(tmp_path / "weights", form)
    log, process_bytes = captured(WIDE.format(load=load))
    assert estimated_peak(log, H100) == pytest.approx(8 * 2**30, rel=0.02)  # weights and gradients
    assert process_bytes < 2**30 and not (tmp_path / "best.pt").exists()
    assert "SGD.step()" in log.findings[-1].message


def test_a_cache_of_made_up_values_is_not_written(captured, tmp_path):
    captured("""
        torch.save(torch.randn(10**4, 8), HERE / "cache.pt")
        net.cuda()
        for batch in torch.load(HERE / "cache.pt").split(4):
            net(batch.cuda())
        """)
    assert not (tmp_path / "cache.pt").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_only_loading_in_the_loop_is_priced(captured, workers):
    log, _ = captured(f"""
        net.cuda()
        for (batch,) in DataLoader(TensorDataset(torch.randn(64, 8)), 4, num_workers={workers}):
            net(batch.cuda())
        """)
    assert ("aten::stack" in {log.calls[event.call].name for event in log.events}) == (not workers)
