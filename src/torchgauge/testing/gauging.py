"""The `gauge` fixture, and the assertions on what it measured."""

import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

import pytest

import torchgauge
from torchgauge.errors import InputError, unknown
from torchgauge.records.bench import BenchRecord, CaseResult, Interval
from torchgauge.testing import outcomes
from torchgauge.workloads import Step


class Gauge:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item

    def __call__(self, steps: Mapping[str, Callable[[], Any] | Step], **options: Any) -> "Gauged":
        """`tg.compare`, with its options. The test fails if a callable raises or gives another answer."""
        __tracebackhide__ = True
        record = torchgauge.compare(steps, **outcomes.options(self._item.config, options))
        outcomes.conclude(self._item, record)
        return Gauged(record, outcomes.is_quick(self._item.config))


class Gauged:
    """The results by name, with `record` as a whole. Each assertion is against the first callable."""

    def __init__(self, record: BenchRecord, quick: bool = False) -> None:
        self.record, self._quick = record, quick
        self._results = {str(each.variant["variant"]): each for each in record.results}

    def __getitem__(self, name: str) -> CaseResult:
        if name not in self._results:
            raise unknown("callable", name, self._results)
        return self._results[name]

    def __repr__(self) -> str:
        return repr(self.record)

    def assert_faster(self, name: str, by: float = 1.0) -> None:
        """The verdict is `faster`, and the whole interval of the speed-up is at least `by`."""
        __tracebackhide__ = True
        _check("by", by, 1)
        if (speedup := self._speedup(name)) and (self[name].verdict != "faster" or speedup.low < by):
            self._fail(name, "faster" if by == 1 else f"{by:g} times as fast")

    def assert_not_slower(self, name: str, percent: float = 5.0) -> None:
        """It fails as a gate does: on a verdict of `slower`, by more than `percent`. Doubt is a warning."""
        __tracebackhide__ = True
        _check("percent", percent, 0)
        if (speedup := self._speedup(name)) is None:
            return
        least = 1 / (1 + percent / 100)
        if speedup.value < least and (self[name].verdict == "slower" or speedup.high < least):
            self._fail(name, f"at most {percent:g}% slower")
        if speedup.low < least:
            doubt = f"{name} may be over {percent:g}% slower: {_said(speedup)}. More rounds would decide."
            warnings.warn(doubt, stacklevel=2)

    def assert_same(self, name: str) -> None:
        """The verdict is `same`, within the `margin` that `gauge` was given."""
        __tracebackhide__ = True
        if self._speedup(name) and self[name].verdict != "same":
            self._fail(name, f"the same within {self.record.options.margin_percent:g}%")

    def _speedup(self, name: str) -> Interval | None:
        """None in a quick run, whose times decide nothing."""
        __tracebackhide__ = True
        result = self[name]
        if result is self.record.results[0]:
            raise InputError(f"{name!r} is the baseline; name a later callable, to be held against it")
        if result.speedup is None:
            pytest.skip(f"{name} or its baseline was skipped")
        return None if self._quick else result.speedup

    def _fail(self, name: str, wanted: str) -> NoReturn:
        __tracebackhide__ = True
        result = self[name]
        assert result.speedup
        found = f"the verdict is {result.verdict}, and {_said(result.speedup)}"
        raise AssertionError(f"{name} was not shown to be {wanted}: {found}.\n\n{self.record}")


def _said(speedup: Interval) -> str:
    return f"the speed-up is {speedup.value:.3g} ({speedup.low:.3g} to {speedup.high:.3g})"


def _check(name: str, value: float, least: int) -> None:
    if not (isinstance(value, Real) and least <= value < math.inf):
        raise InputError(f"{name} must be a number from {least} up, not {value!r}")
