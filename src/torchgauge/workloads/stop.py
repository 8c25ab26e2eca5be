"""Keeps a script that calls torchgauge at its top level from doing so again inside each worker."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

_importing = False


class _StopImport(BaseException):
    pass


@contextmanager
def importing_workload() -> Iterator[None]:
    """Run a workload's file up to its first call of a command; the workloads above it are defined."""
    global _importing
    _importing = True
    try:
        with suppress(_StopImport):
            yield
    finally:
        _importing = False


def stop_if_importing() -> None:
    if _importing:
        raise _StopImport
