import gc
from collections import Counter

import pytest
from msgspec.structs import replace

from torchgauge._torch.allocations import Allocations
from torchgauge.estimates import devices
from torchgauge.records.device import Device


@pytest.fixture(scope="session")
def toy_cpu():
    """A CPU with round numbers: 100 GFLOP/s, 10 GB/s and a microsecond of Python per call."""
    host = dict.fromkeys(("host.view", "host.module", "host.node", "host.cold", "call"), 1e-6)
    rates = {"matmul.fp32.flops": 1e-11, "matmul.fp32": 0.0, "conv": 1e-11, "bytes.read.private": 1e-10}
    return Device(
        key="toy",
        name="Toy CPU",
        backend="cpu",
        memory_bytes=2**34,
        bytes_per_s=1e10,
        units=1,
        cache_bytes=2**25,
        flops_per_s={"fp32": 1e11, "vector": 1e11},
        origin="calibration",
        coefficients=host | rates | {"bytes": 0.0, "bytes.read": 0.0, "bytes.cold": 0.0, "bytes.fresh": 0.0},
    )


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGAUGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def calibrated(home, toy_cpu):
    """The toy CPU, saved as this machine's calibration for one thread."""
    from torchgauge.workers.machine import environment

    machine = replace(devices.machine_of(environment("cpu")), threads=1)
    return devices.save(replace(toy_cpu, key="cpu-1t", machine=machine))


@pytest.fixture(scope="session")
def capture(toy_cpu):
    """`capture(setup)` logs the step that `setup()` returns, for a GPU unless `on="cpu"`."""
    from torchgauge.estimates.capture.session import FakeRun
    from torchgauge.workloads import Step

    def run(setup, on="a100-sxm-80"):
        with FakeRun(toy_cpu if on == "cpu" else devices.find(on)) as session:
            return session.step(Step(setup()))

    return run


@pytest.fixture(scope="session")
def operators():
    """How often a log runs each operator, views aside."""

    def count(log, phase=None):
        calls = (log.calls[event.call] for event in log.events if phase in (None, event.phase))
        return Counter(call.name.removeprefix("aten::") for call in calls if call.tag != "view")

    return count


@pytest.fixture
def real_peak():
    """The peak of a real call of what `setup` makes, less the tensors that other tests have left alive."""

    def measure(setup, warm=True):
        gc.collect()
        with (allocations := Allocations()).tracking():
            step = setup()
            if warm:
                step()
            allocations.start_peak()
            step()
        return allocations.peak_bytes

    return lambda setup, warm=True: -measure(lambda: int) + measure(setup, warm)
