"""Starting worker processes, and planning a target's cases in one."""

import itertools
import logging
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from torchgauge.errors import InputError
from torchgauge.launch.workers import Worker, WorkerError
from torchgauge.records.environment import Environment, check_threads
from torchgauge.workloads import Skip
from torchgauge.workloads.grids import selection
from torchgauge.workloads.sources import Plan, Source
from torchgauge.workloads.stop import stop_if_importing

DEFAULT_TIMEOUT_S = 900.0
_MOST_LOGGED_LINES = 40
_SHORTEST_IMPORT_TIMEOUT_S = 60.0
# What Kineto prints whenever a profiler starts or stops, or looks for a GPU.
_PROFILER_CHATTER = re.compile(r"(USDT|STAGE|ERROR|WARNING):[\d-]+ [\d:]+ \d+:\d+ \w+\.cpp:\d+\]")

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
        self.scratch = Path(tempfile.mkdtemp(prefix="torchgauge-"))
        self._numbers = itertools.count()
        self._logged: set[str] = set()
        self._preloaded: set[str] = set()

        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        self._control = Connection(os.dup(self._socket.fileno()))
        command = [sys.executable, "-P", "-m", "torchgauge.runtime.server", str(theirs.fileno())]
        # The server must import this very package, even where only our caller's sys.path leads to it.
        settings = {k: v for k, v in {**os.environ, **(variables or {})}.items() if v is not None}
        if "site-packages" not in (package_root := Path(__file__).parents[2]).parts:
            search = [str(package_root), settings.get("PYTHONPATH")]
            settings["PYTHONPATH"] = os.pathsep.join(filter(None, search))
        with theirs, (self.scratch / "server.log").open("wb") as log:
            self._server = subprocess.Popen(
                [*command, str(self.scratch), "fork" if forks else "spawn"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=settings,
                start_new_session=True,  # Ctrl-C reaches only us, and we decide what is kept
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.terminate()
        self._control.close()
        self._socket.close()
        self._server.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def preload(self, modules: Iterable[str]) -> None:
        """Import modules in the server, so that later workers start with them. They must start no thread."""
        if new := [name for name in modules if name not in self._preloaded]:
            self._preloaded.update(new)
            self._ask_server("preload", new)

    def learn_imports(self, worker: Worker) -> None:
        """Spare later workers the slow imports (the compiler, model libraries) that this one made."""
        self.preload(worker.call("torchgauge.runtime.machine:preloadable"))

    def worker(self) -> Worker:
        """A new worker, to be closed by the caller or by `with`."""
        self.preload(["torchgauge.runtime.machine", "torchgauge.runtime.cases"])
        number = next(self._numbers)
        output, stacks = self.scratch / f"{number}.out", self.scratch / f"{number}.stacks"
        output.touch()
        stacks.touch()
        ours, theirs = socket.socketpair()
        with theirs:
            ours.setblocking(True)
            theirs.setblocking(True)
            self._ask_server("start", str(output), str(stacks))
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            pid = self._control.recv()
        worker = Worker(pid, Connection(ours.detach()), output, stacks, None, self._stop, self._log)
        worker.call("torchgauge.runtime.machine:prepare", list(map(os.path.abspath, sys.path)), self.threads)
        worker.timeout_s = self.timeout_s
        return worker

    def environment(self, device: object) -> Environment:
        """Describe this machine, and refuse a device that it lacks."""
        with self.worker() as worker:
            worker.timeout_s = None
            try:
                return worker.call("torchgauge.runtime.machine:environment", str(device))
            except WorkerError as error:
                raise InputError(f"cannot use device {str(device)!r}: {error.failure.message}") from None

    def plan(
        self,
        source: Source,
        select: Mapping[str, Any] | None = None,
        preset: str | None = None,
        seed: int = 0,
        planner: str = "torchgauge.runtime.cases:plan",
    ) -> Plan:
        """List the cases. The source is imported in a worker, so nothing in it can harm this process."""
        with self.worker() as worker:
            if self.timeout_s is not None:  # a tight limit is meant for steps, and libraries import slowly
                worker.timeout_s = max(self.timeout_s, min(10 * self.timeout_s, _SHORTEST_IMPORT_TIMEOUT_S))
            try:
                plan = worker.call(planner, source, selection(select or {}), preset, seed)
                self.learn_imports(worker)
            except Skip as skip:
                raise InputError(f"{source.label} skips itself when imported: {skip}") from None
            except WorkerError as error:
                refusal = InputError(f"cannot import {source.label}: {error.failure.message}")
                if error.failure.traceback:
                    refusal.add_note(error.failure.traceback)
                raise refusal from None
        return plan

    def _stop(self, pid: int) -> int:
        return self._ask_server("stop", pid)

    def _ask_server(self, action: str, *arguments: Any) -> Any:
        try:
            self._control.send((action, arguments))
            return self._control.recv()
        except (EOFError, OSError):
            raise InputError(
                f"the process that starts workers died with status {self._server.wait()}"
            ) from None

    def _log(self, output: str) -> None:
        """Log what workloads print: everything at DEBUG, and otherwise the first few distinct lines."""
        for line in output.splitlines():
            worth_showing = line.strip() and line not in self._logged and not _PROFILER_CHATTER.match(line)
            if worth_showing and len(self._logged) < _MOST_LOGGED_LINES:
                self._logged.add(line)
                logger.info(line)
            else:
                logger.debug(line)
