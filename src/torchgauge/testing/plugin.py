"""The options, the fixture and the hooks that pytest sees."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torchgauge.testing.gauging import Gauge

CONCLUSION = "torchgauge"
"""The property of a test's report that holds a conclusion. Reports cross processes, as under xdist."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("torchgauge").addoption
    add("--torchgauge", action="store_true", help="Also run the workloads in all files, as tests.")
    add("--torchgauge-device", metavar="DEVICE", help="Measure on this device, such as cuda.")
    add("--torchgauge-threads", type=int, metavar="N", help="Measure with this many threads.")
    add("--torchgauge-preset", metavar="NAME", help="Use this preset of each workload.")
    add("--torchgauge-quick", action="store_true", help="Check answers, time briefly and assert no speed.")
    add("--torchgauge-save", type=Path, metavar="DIR", help="Save each result in this folder.")
    parser.addini("torchgauge_files", "Patterns of the workload files that are always run.", "args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "torchgauge: a workload, or a test that uses the gauge fixture")


@pytest.hookimpl(hookwrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
    """Workloads run only if they were asked for: by the flag, by a pattern, or by their file's name."""
    collectors = (yield).get_result()
    config = parent.config
    if file_path.suffix != ".py":
        return
    has_tests = any(map(file_path.match, config.getini("python_files")))
    named = parent.session.isinitpath(file_path) and not has_tests
    if (
        named
        or config.getoption("torchgauge")
        or any(map(file_path.match, config.getini("torchgauge_files")))
    ):
        from torchgauge.testing.collecting import WorkloadFile, workload_names

        if workload_names(file_path):
            # pytest would import any file that it is given, and that is the workers' job.
            collectors[:] = [each for each in collectors if has_tests or type(each) is not pytest.Module]
            collectors.append(WorkloadFile.from_parent(parent, path=file_path))


def pytest_itemcollected(item: pytest.Item) -> None:
    if "gauge" in getattr(item, "fixturenames", ()):
        item.add_marker("torchgauge")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (each for outcome in ("passed", "skipped") for each in terminalreporter.stats.get(outcome, ()))
    lines = [
        f"{each.nodeid}: {text}"
        for each in reports
        for name, text in getattr(each, "user_properties", ())
        if name == CONCLUSION
    ]
    if lines:
        terminalreporter.section("torchgauge")
        for line in lines:
            terminalreporter.line(line)


@pytest.fixture
def gauge(request: pytest.FixtureRequest) -> "Gauge":
    """`gauge({"old": f, "new": g}).assert_faster("new")` times callables, and checks their answers."""
    from torchgauge.testing.gauging import Gauge

    return Gauge(request.node)
