"""Handing tasks to a Dask cluster, one to a machine.

Dask's own placement does not suit timing. It gives a worker a task for each of its threads, though they
would only queue there, and it waits for ever when no worker is left.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torchgauge.errors import InputError, MachineError

Result = TypeVar("Result")

DEFAULT_WAIT_S = 30.0
_CONNECT_S, _POLL_S = 10, 0.5
_MOST_DEATHS = 3
_MOST_PLACEHOLDERS = 100

logger = logging.getLogger("torchgauge")


@contextmanager
def connect(address: str) -> Iterator[Any]:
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
        yield client


@dataclass(eq=False)
class _Task:
    arguments: tuple[Any, ...]
    errors: dict[str, BaseException] = field(default_factory=dict)
    """By worker. The fault may be the worker's own, so every other one gets a try."""
    deaths: int = 0


class DaskQueue(Generic[Result]):
    """Calls `function` with each of `calls`. It may return an error in place of raising it.

    A worker that gives a `MachineError` is left out. The first worker is awaited without limit, as a
    batch queue can take hours. After that, the queue gives up when it has had no usable worker for
    `wait_s`.
    """

    def __init__(
        self,
        client: Any,
        function: Callable[..., Result | Exception],
        calls: list[tuple[Any, ...]],
        wait_s: float,
    ) -> None:
        self._client, self._function, self._wait_s = client, function, wait_s
        self._waiting = [_Task(arguments) for arguments in calls]
        self._running: dict[str, tuple[_Task, Future[Result | Exception]]] = {}
        self._unfit: dict[str, MachineError] = {}
        self._last_used: dict[str, float] = {}
        self._placeholders: list[Any] = []

    def outcomes(self) -> Iterator[Result | BaseException]:
        """Each result as it comes, or the reason why one or more will not."""
        deadline, succeeded = None, False
        while self._waiting or self._running:
            try:
                present = list(self._client.nthreads())
                self._show_demand()
                usable = [worker for worker in present if worker not in self._unfit]
                self._hand_out(usable)
            except Exception as error:  # which one depends on how far the client has got in closing
                yield from (future.result() for future in self._futures() if _succeeded(future))
                yield ConnectionError(f"the scheduler no longer answers ({type(error).__name__})")
                return
            if usable:
                deadline = None
            elif deadline is None:
                deadline = time.monotonic() + (self._wait_s if self._last_used else float("inf"))
                limit = f"up to {self._wait_s:g} s " if self._last_used else ""
                logger.info(f"The scheduler has no worker that can measure; waiting {limit}for one.")
            elif time.monotonic() >= deadline:
                if not succeeded and self._last_used.keys() <= self._unfit.keys():
                    raise MachineError(f"no worker can measure: {next(iter(self._unfit.values()))}")
                yield TimeoutError(f"the cluster has had no usable worker for {self._wait_s:g} s")
                return
            if self._running:
                wait(self._futures(), _POLL_S, FIRST_COMPLETED)
            else:
                time.sleep(_POLL_S)
            for outcome in self._collect(present):
                succeeded |= not isinstance(outcome, BaseException)
                yield outcome

    def _futures(self) -> list[Future[Result | Exception]]:
        return [future for _, future in self._running.values()]

    def _hand_out(self, usable: list[str]) -> None:
        for worker in sorted(usable, key=lambda worker: self._last_used.get(worker, 0.0)):
            task = next((task for task in self._waiting if worker not in task.errors), None)
            if task and _host(worker) not in map(_host, self._running):
                executor = self._client.get_executor(pure=False, workers=[worker])
                self._running[worker] = task, executor.submit(self._function, *task.arguments)
                self._waiting.remove(task)
                self._last_used[worker] = time.monotonic()

    def _collect(self, present: list[str]) -> Iterator[Result | BaseException]:
        for worker, (task, future) in list(self._running.items()):
            if worker in present and not future.done():
                continue
            del self._running[worker]
            future.cancel()
            try:
                if isinstance(result := future.result(), Exception):
                    raise result
            except CancelledError:
                task.deaths += 1
            except MachineError as error:
                self._unfit[worker] = error
                logger.warning(f"The worker {worker} is left out: {error}")
            except InputError:
                raise
            except Exception as error:
                task.errors[worker] = error
            else:
                yield result
                continue
            if task.deaths < _MOST_DEATHS:
                self._waiting.insert(0, task)
            else:
                yield RuntimeError(f"{_MOST_DEATHS} workers ended while measuring it")
        usable = set(present) - self._unfit.keys()
        for task in [task for task in self._waiting if usable and usable <= task.errors.keys()]:
            self._waiting.remove(task)
            yield next(iter(task.errors.values()))

    def _show_demand(self) -> None:
        """An adaptive cluster sizes itself by the scheduler's backlog, so keep one there that cannot run."""
        wanted = min(len(self._waiting), _MOST_PLACEHOLDERS)
        del self._placeholders[wanted:]
        while len(self._placeholders) < wanted:
            key = f"{self._function.__name__}-{uuid.uuid4().hex}"  # Dask expects one duration of one name
            self._placeholders.append(self._client.submit(int, key=key, resources={"torchgauge-backlog": 1}))


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _host(worker: str) -> str:
    from distributed.comm import get_address_host

    return get_address_host(worker)
