"""The `workload` decorator, and the cases that a workload stands for."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from torchgauge.errors import InputError, unknown
from torchgauge.records.base import Label, Labels
from torchgauge.workloads import grids
from torchgauge.workloads.grids import Grid, GridSpec

Presets = Mapping[str, Mapping[str, Any]]


class Workload:
    """A setup function with its axes. Calling it calls the function."""

    def __init__(
        self,
        setup: Callable[..., Any],
        compare: GridSpec | None,
        sweep: GridSpec | None,
        presets: Presets | None,
    ) -> None:
        if not callable(setup):
            raise InputError("give axes by keyword: @tg.workload(compare={...}, sweep={...})")
        functools.update_wrapper(self, setup)
        self.setup = setup
        self.name: str = getattr(setup, "__name__", "workload")
        self.compare = grids.parse("compare", compare)
        self.sweep = grids.parse("sweep", sweep)
        self.presets = dict(presets or {})
        self._parameters = inspect.signature(setup).parameters
        self._check_axes()
        for preset in self.presets:
            self.grids(preset)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.setup(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<workload {self.name}({', '.join(self.axes)})>"

    @property
    def axes(self) -> list[str]:
        return [*self.compare.axes, *self.sweep.axes]

    @property
    def takes_device(self) -> bool:
        """Whether setup has a `device` parameter for torchgauge to fill."""
        return "device" in self._parameters and "device" not in self.axes

    def grids(
        self, preset: str | None = None, select: Mapping[str, Sequence[Label]] | None = None
    ) -> tuple[Grid, Grid]:
        """The variants and the points, after a preset and then `--set`. Names that it lacks are ignored."""
        values = self.presets.get(preset, {}) if preset else {}
        if not isinstance(values, Mapping):
            raise InputError(f"preset {preset!r} must be a dict of axis: values, not {values!r}")
        for axis in values:
            if axis not in self.axes:
                raise unknown(f"axis in preset {preset!r},", axis, self.axes)

        def narrow(grid: Grid) -> Grid:
            axes = grid.axes
            grid = grid.replace({axis: each for axis, each in values.items() if axis in axes})
            for axis, labels in (select or {}).items():
                grid = grid.select(axis, labels) if axis in axes else grid
            return grid

        return narrow(self.compare), narrow(self.sweep)

    def arguments(self, preset: str | None, point: Labels, variant: Labels) -> dict[str, Any]:
        """The values behind a case's labels."""
        compare, sweep = self.grids(preset)
        return compare.values(variant) | sweep.values(point)

    def _check_axes(self) -> None:
        named = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        for axis in self.axes:
            if axis in self.compare.axes and axis in self.sweep.axes:
                raise InputError(f"axis {axis!r} of {self.name} is in both `compare` and `sweep`; keep one")
            if not isinstance(axis, str) or (axis not in named and not takes_any):
                raise InputError(f"axis {axis!r} is not a parameter of {self.name}({', '.join(named)})")
        always = {"device"} if self.takes_device else set()
        for grid in (self.compare, self.sweep):
            listed = grid.combinations if isinstance(grid, grids.Listed) else []
            always |= set(grid.axes).intersection(*listed)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in always:
                raise InputError(
                    f"parameter {name!r} of {self.name} has no value in some case; "
                    "add it to `compare` or `sweep`, or give it a default"
                )


@overload
def workload(setup: Callable[..., Any], /) -> Workload: ...
@overload
def workload(
    *, compare: GridSpec | None = None, sweep: GridSpec | None = None, presets: Presets | None = None
) -> Callable[[Callable[..., Any]], Workload]: ...
def workload(
    setup: Callable[..., Any] | None = None,
    /,
    *,
    compare: GridSpec | None = None,
    sweep: GridSpec | None = None,
    presets: Presets | None = None,
) -> Workload | Callable[[Callable[..., Any]], Workload]:
    """Mark a setup function, which returns (or yields) the step to measure.

    Args:
        compare: Ways to get the same answer. Each combination is a variant; the first is the baseline.
        sweep: Different problems. Each combination is a point.
        presets: Other values for some axes, by name: `{"full": {"batch": [4096]}}`.

    Both grids take a dict of lists, which are crossed, or a list of dicts.
    """
    if setup is None:
        return lambda function: Workload(function, compare, sweep, presets)
    return Workload(setup, compare, sweep, presets)
