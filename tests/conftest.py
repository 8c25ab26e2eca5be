import os
import signal
import subprocess
import sys
import textwrap
import tomllib
import traceback
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from torchgauge.records.findings import Code

FIRED_BY = tomllib.loads((Path(__file__).parent / "findings" / "fired_by.toml").read_text())

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that is listed for a finding fails unless the product makes it, in this process."""
    owed, make = {code for code, name in FIRED_BY.items() if name == item.name}, Code.finding

    def watched(code, *args, **kwargs):
        callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if next(name for name in callers if name != Code.__module__).startswith("torchgauge."):
            owed.discard(code)
        return make(code, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        if owed:
            patch.setattr(Code, "finding", watched)
        result = yield
    assert not owed, f"fired_by.toml lists this test for {sorted(owed)}, which the product did not report"
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.name in FIRED_BY.values():
        report.outcome, report.longrepr = (
            "failed",
            "a test in fired_by.toml may not skip or be expected to fail",
        )
        vars(report).pop("wasxfail", None)
    return report


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the tests away from the user's calibrations and caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHGAUGE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def public_data():
    """`public_data("traces")` is that folder of public data; the test skips where it is absent."""

    def find(name):
        root = Path(os.environ.get("TORCHGAUGE_DATA") or Path(__file__).parents[2] / "shared")
        if not (root / name).exists():
            pytest.skip(f"the public data set {name!r} is absent; set TORCHGAUGE_DATA to its parent folder")
        return root / name

    return find


@pytest.fixture(scope="session")
def cli():
    """Run the command line in a real process."""

    def run(*args, **options):
        command = [sys.executable, "-m", "torchgauge", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture
def write_workload(tmp_path):
    """Write a workload file that has torch and torchgauge imported."""

    def write(source, name="work.py"):
        path = tmp_path / name
        path.write_text("import torch\nimport torchgauge as tg\n" + textwrap.dedent(source))
        return path

    return write


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
