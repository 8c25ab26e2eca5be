"""Points on other machines. A point travels whole, with all its variants, so no ratio spans machines."""

import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, as_completed
from typing import Any, NamedTuple

import msgspec

from torchgauge.errors import InputError, MachineError
from torchgauge.measure import findings
from torchgauge.measure.points import measure_point
from torchgauge.records.bench import CaseResult
from torchgauge.records.environment import Environment
from torchgauge.records.options import Options
from torchgauge.workers.exclusion import machine_to_ourselves
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads.bundles import Bundle
from torchgauge.workloads.sources import Case


class Finished(NamedTuple):
    results: list[CaseResult]
    environment: Environment


def distribute(executor: Executor, calls: list[tuple[Any, ...]]) -> Iterator[Finished | BaseException]:
    """Run `run_point` with each of `calls`. Gives each point as it finishes, or why it will not.

    An executor's machines cannot be chosen. So a point that one of them refuses is sent again, for as
    long as others keep finishing.
    """
    succeeded = False
    while calls:
        futures, refused, progressed = {}, [], False
        try:
            for arguments in calls:
                futures[executor.submit(run_point, *arguments)] = arguments
            for future in as_completed(futures):
                try:
                    if isinstance(finished := future.result(), Exception):
                        raise finished
                except MachineError as error:
                    refused.append((futures[future], error))
                except InputError:
                    raise
                except (Exception, CancelledError) as error:
                    yield error
                else:
                    succeeded = progressed = True
                    yield finished
        finally:
            for future in futures:
                future.cancel()
        if refused and not succeeded:
            raise refused[0][1]
        if not progressed:
            yield from (error for _, error in refused)
            return
        calls = [arguments for arguments, _ in refused]


def run_point(*arguments: Any) -> Finished | Exception:
    """What an executor runs. An error is returned, and without its traceback.

    When Dask cannot pickle a raised error's traceback, its client waits for the task for ever.
    """
    try:
        return _measure(*arguments)
    except InputError as error:
        return type(error)(str(error))
    except Exception as error:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _measure(cases: list[Case], bundle: Bundle, options: Options, timeout_s: float | None) -> Finished:
    """Wait for this machine to be free, unpack the source, and measure."""
    with machine_to_ourselves(), Launcher(options.threads, timeout_s, _without_nanny_settings()) as launcher:
        source, folder = cases[0].source, launcher.scratch / "source"
        if source.path:
            source = msgspec.structs.replace(source, path=str(bundle.unpack(folder)))
        elif not (source.module or "").startswith("torchgauge."):
            bundle.unpack(folder)
            source = msgspec.structs.replace(source, folder=str(folder))
        try:
            environment = launcher.environment(options.device)
        except InputError as error:
            raise MachineError(str(error)) from None
        results = measure_point(launcher, [msgspec.structs.replace(c, source=source) for c in cases], options)
        return measured_here(*described(launcher, results, environment))


def described(launcher: Launcher, results: list[CaseResult], chosen: Environment) -> Finished:
    """A workload that put itself on a GPU is described by that GPU."""
    own = findings.own_device(results)
    return Finished(results, launcher.environment(own) if own else chosen)


def measured_here(results: list[CaseResult], environment: Environment) -> Finished:
    for result in results:
        result.machine = socket.gethostname()
    return Finished(results, environment)


def _without_nanny_settings() -> dict[str, str | None]:
    """Dask's nanny limits a worker to one thread and makes malloc trim eagerly; both would skew timings."""
    if "distributed" not in sys.modules:
        return {}
    import dask

    imposed = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    return {name: None for name, value in imposed.items() if os.environ.get(name) == str(value)}
