"""Points on other machines. A point travels whole, with all its variants, so no ratio spans machines."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchgauge.errors import InputError
from torchgauge.launch.launcher import Launcher
from torchgauge.launch.points import measure_point
from torchgauge.records.bench import CaseResult, Options
from torchgauge.records.environment import Environment
from torchgauge.workloads.bundles import Bundle
from torchgauge.workloads.sources import Case

_CONNECT_S = 10


class Finished(NamedTuple):
    results: list[CaseResult]
    environment: Environment


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise InputError(
            "--cluster needs Dask, which is torchgauge's `cluster` extra: pip install 'dask[distributed]'"
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        if not client.scheduler_info()["workers"]:
            logging.getLogger("torchgauge").info("The scheduler has no workers yet; waiting for some.")
        yield client.get_executor(pure=False)


def distribute(
    executor: Executor, points: list[list[Case]], bundle: Bundle, options: Options, timeout_s: float | None
) -> Iterator[Finished | BaseException]:
    """Each point as it finishes, or the error with which the executor gave up on it."""
    futures = []
    try:
        for cases in points:
            futures.append(executor.submit(run_point, cases, bundle, options, timeout_s))
        for future in as_completed(futures):
            try:
                yield future.result()
            except InputError:
                raise
            except (Exception, CancelledError) as error:
                yield error
    finally:
        for future in futures:
            future.cancel()


def run_point(cases: list[Case], bundle: Bundle, options: Options, timeout_s: float | None) -> Finished:
    """What an executor runs: unpack the source, wait for this machine to be free, and measure."""
    with _machine_to_ourselves(), Launcher(options.threads, timeout_s, _without_nanny_settings()) as launcher:
        source, folder = cases[0].source, launcher.scratch / "source"
        if source.path:
            source = msgspec.structs.replace(source, path=str(bundle.unpack(folder)))
        elif not (source.module or "").startswith("torchgauge."):
            bundle.unpack(folder)
            source = msgspec.structs.replace(source, folder=str(folder))
        environment = launcher.environment(options.device)
        results = measure_point(launcher, [msgspec.structs.replace(c, source=source) for c in cases], options)
    return measured_here(results, environment)


def measured_here(results: list[CaseResult], environment: Environment) -> Finished:
    for result in results:
        result.machine = socket.gethostname()
    return Finished(results, environment)


@contextmanager
def _machine_to_ourselves() -> Iterator[None]:
    """One point at a time, however many workers share the machine. The kernel frees a dead holder's lock."""
    import fcntl

    # Batch schedulers give each job its own TMPDIR, which would give each its own lock.
    path = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir(), "torchgauge-timing.lock")
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)  # whatever the umask, since other users' workers queue on it too
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _without_nanny_settings() -> dict[str, str | None]:
    """Dask's nanny limits a worker to one thread and makes malloc trim eagerly; both would skew timings."""
    if "distributed" not in sys.modules:
        return {}
    import dask

    imposed = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    return {name: None for name, value in imposed.items() if os.environ.get(name) == str(value)}
