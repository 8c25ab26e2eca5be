"""What the fixture and collected workloads share: the options, and a record as a test's outcome."""

import hashlib
import re
from typing import Any

import pytest

from torchgauge.records.bench import BenchRecord
from torchgauge.reports import to_document
from torchgauge.reports.cells import printable
from torchgauge.testing.plugin import CONCLUSION

_QUICK = {"rounds": 2, "budget": 0.02, "warmup": 0, "max_warmup": 0.05}
_LONGEST_STEM = 120


def is_quick(config: pytest.Config) -> bool:
    return bool(config.getoption("torchgauge_quick"))


def options(config: pytest.Config, own: dict[str, Any]) -> dict[str, Any]:
    """A test's own options win over the command line's, except that a quick run is always quick."""
    given = {name: config.getoption(f"torchgauge_{name}") for name in ("device", "threads")}
    return (
        {name: v for name, v in given.items() if v is not None} | own | (_QUICK if is_quick(config) else {})
    )


def conclude(item: pytest.Item, record: BenchRecord) -> None:
    """Keep the record, and fail the test if a case failed or gave another answer."""
    __tracebackhide__ = True
    earlier = sum(name == CONCLUSION for name, _ in item.user_properties)
    item.user_properties.append((CONCLUSION, printable(" ".join(to_document(record).summary))))
    if folder := item.config.getoption("torchgauge_save"):
        folder = item.config.invocation_params.dir / folder
        folder.mkdir(parents=True, exist_ok=True)
        record.save(folder / f"{_stem(item.nodeid)}{f'-{earlier + 1}' * bool(earlier)}.json")
    if all(each.status == "skipped" for each in record.results):
        pytest.skip(record.results[0].findings[0].message)
    if not record.passed(strict=True):
        pytest.fail(str(record), pytrace=False)


def _stem(test: str) -> str:
    """Tests' names may differ only in what a file's name cannot hold, so a digest keeps them apart."""
    digest = hashlib.sha1(test.encode(errors="replace"), usedforsecurity=False).hexdigest()[:6]
    return re.sub(r"[^\w.=-]+", "_", test, flags=re.ASCII)[-_LONGEST_STEM:].strip("_.") + f"-{digest}"
