"""Driving code that owns its loop, such as a training script, one step at a time."""

from collections.abc import Callable
from typing import Any

from greenlet import greenlet

from torchgauge.errors import InputError


class Loop:
    """Makes a step of `main`, which calls the function that it is given at the end of each of its own steps.

    A call runs `main` to the next of those ends, and returns what it passed there. So timing and checks need
    not know who owns the loop. `main` stays on the caller's thread, where torch's profiler and modes see it.
    """

    def __init__(self, main: Callable[[Callable[[Any], None]], object]) -> None:
        self._main, self._steps = greenlet(lambda: main(self._end_step)), 0

    def __call__(self) -> Any:
        self._main.parent = greenlet.getcurrent()
        output = self._main.switch()
        if self._main.dead:
            raise InputError(f"the loop ended after {self._steps} steps, before it had been measured")
        self._steps += 1
        return output

    def close(self) -> None:
        """Stop the loop where it is. Its `finally` blocks run, and its later work does not."""
        self._main.throw()

    def _end_step(self, output: Any = None) -> None:
        assert self._main.parent is not None
        self._main.parent.switch(output)
