"""Starting worker processes, and planning a target's cases in one."""

import itertools
import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from torchgauge.errors import InputError, is_disk_full, no_scratch
from torchgauge.records.environment import Environment, check_threads
from torchgauge.workers.forkserver import ForkServer
from torchgauge.workers.handle import Worker, WorkerError
from torchgauge.workers.scratch import make_scratch
from torchgauge.workloads import Skip
from torchgauge.workloads.grids import selection
from torchgauge.workloads.sources import Case, Plan, Source
from torchgauge.workloads.stop import stop_if_importing

DEFAULT_TIMEOUT_S = 900.0
_MOST_LOGGED_LINES = 40
_SHORTEST_IMPORT_TIMEOUT_S = 60.0
# What Kineto prints whenever a profiler starts or stops, and what it and Inductor say on finding no GPU.
_CHATTER = re.compile(
    r"(USDT|STAGE|ERROR|WARNING):[\d-]+ [\d:]+ \d+:\d+ \w+\.cpp:\d+\]|.* No CUDA runtime is found, using"
)
# The time and process id in torch's log lines, which would make every repeat look new.
_STAMP = re.compile(r"^\[?[DIWE]\d{3,4} [\d:.]+( \d+)? ")

logger = logging.getLogger("torchgauge.workload")


class Launcher:
    """Owns a fork server. Leaving the context, or dying, ends every process that it started.

    Args:
        threads: torch's thread count in every worker, or None for torch's own choice.
        timeout_s: How long one request to a worker may take.
        variables: Environment variables for the workers, set before torch is imported. None unsets.
        forks: Whether workers inherit an imported torch, or each start a new interpreter.
    """

    def __init__(
        self,
        threads: int | None = None,
        timeout_s: float | None = DEFAULT_TIMEOUT_S,
        variables: Mapping[str, str | None] | None = None,
        forks: bool = sys.platform == "linux",
    ) -> None:
        stop_if_importing()
        if os.name != "posix":
            raise InputError("worker processes need Linux or macOS; on Windows use WSL, or tg.compare")
        check_threads(threads)
        if timeout_s is not None and not 0 < timeout_s <= math.inf:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout_s!r}")
        self.threads, self.timeout_s = threads, timeout_s
        self.scratch = make_scratch()
        self._numbers = itertools.count()
        self._logged: set[str] = set()
        self._variables, self._forks = dict(variables or {}), forks
        self._server = ForkServer(self.scratch, self._variables, forks)
        self._live: set[int] = set()
        # Module lists that the server holds or is to import. Learned ones may be given up again.
        self._required = ["torchgauge.workers.machine", "torchgauge.workloads.cases"]
        self._learned: list[list[str]] = []
        self._refused: set[str] = set()
        self._learning, self._outdated, self._prepared = True, False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close()
        if error and is_disk_full(error) and str(self.scratch) in str(error):
            raise no_scratch(self.scratch.parent, error) from None

    def close(self) -> None:
        self._server.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def preload(self, modules: Iterable[str]) -> None:
        """Have the server import these modules of ours, so that later workers start with them."""
        if new := [name for name in modules if name not in self._required]:
            self._required += new
            self._prepared = False

    def learn_imports(self, worker: Worker, shared: bool = False) -> None:
        """Spare later workers the slow imports that this one made. `shared`: every variant makes them.

        Libraries read environment variables on import, so code that sets one must still come first.
        """
        modules, variables = worker.call("torchgauge.workers.imports:report", shared)
        if changed := {k: v for k, v in variables.items() if self._variables.get(k, os.environ.get(k)) != v}:
            if shared:
                self._variables |= changed
                self._outdated = True
            elif self._learning:
                self._outdated, self._learning, self._learned = bool(self._learned), False, []
        if self._learning and (modules := [name for name in modules if name not in self._refused]):
            self._learned.append(modules)
            self._prepared = False

    def worker(self) -> Worker:
        """A new worker, to be closed by the caller or by `with`."""
        if not self._live:
            self._prepare_server()
        number = next(self._numbers)
        output, stacks = self.scratch / f"{number}.out", self.scratch / f"{number}.stacks"
        output.touch()
        stacks.touch()
        pid, connection = self._server.fork(output, stacks)
        self._live.add(pid)
        worker = Worker(pid, connection, output, stacks, None, self._stop, self._log)
        worker.call("torchgauge.workers.machine:prepare", list(map(os.path.abspath, sys.path)), self.threads)
        worker.timeout_s = self.timeout_s
        return worker

    def environment(self, device: object) -> Environment:
        """Describe this machine, and refuse a device that it lacks."""
        with self.worker() as worker:
            worker.timeout_s = None
            try:
                return worker.call("torchgauge.workers.machine:environment", str(device))
            except WorkerError as error:
                raise InputError(f"cannot use device {str(device)!r}: {error.failure.message}") from None

    def plan(
        self,
        source: Source,
        select: Mapping[str, Any] | None = None,
        preset: str | None = None,
        seed: int = 0,
        planner: str = "torchgauge.workloads.cases:plan",
    ) -> Plan:
        """List the cases. The source is imported in a worker, so nothing in it can harm this process."""
        with self.worker() as worker:
            if self.timeout_s is not None:  # a tight limit is meant for steps, and libraries import slowly
                worker.timeout_s = max(self.timeout_s, min(10 * self.timeout_s, _SHORTEST_IMPORT_TIMEOUT_S))
            try:
                plan = worker.call(planner, source, selection(select or {}), preset, seed)
                self.learn_imports(worker, shared=True)
            except Skip as skip:
                raise InputError(f"{source.label} skips itself when imported: {skip}") from None
            except WorkerError as error:
                refusal = InputError(f"cannot import {source.label}: {error.failure.message}")
                if error.failure.traceback:
                    refusal.add_note(error.failure.traceback)
                raise refusal from None
        return plan

    def try_setup(self, case: Case, device: str) -> None:
        """Raise now any `InputError` that the case's setup has in store. Other faults will be its result."""
        with suppress(WorkerError, Skip), self.worker() as worker:
            worker.host("torchgauge.measure.timing:open_timer", case, device)
            worker.ask("finish")

    def _prepare_server(self) -> None:
        while self._outdated or not self._prepared:
            if self._outdated:
                self._server.ask("keep_scratch")
                self._server.close()
                self._server = ForkServer(self.scratch, self._variables, self._forks)
            self._outdated, self._prepared = False, True
            self._server.ask("preload", self._required)
            for modules in self._learned:
                if not self._server.ask("preload", modules):
                    self._learned.remove(modules)
                    self._refused.update(modules)
                    self._outdated = True
                    break

    def _stop(self, pid: int) -> int:
        self._live.discard(pid)
        return self._server.ask("stop", pid)

    def _log(self, output: str) -> None:
        """Log what workloads print: everything at DEBUG, and otherwise the first few distinct lines."""
        for line in output.splitlines():
            words = _STAMP.sub("", line)
            worth_showing = line.strip() and words not in self._logged and not _CHATTER.match(line)
            if worth_showing and len(self._logged) < _MOST_LOGGED_LINES:
                self._logged.add(words)
                logger.info(line)
            else:
                logger.debug(line)
