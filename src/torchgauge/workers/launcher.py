"""Starting worker processes, and planning a target's cases in one."""

import itertools
import logging
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from torchgauge.errors import InputError, is_disk_full, no_scratch
from torchgauge.records.base import name_labels
from torchgauge.records.environment import Environment, check_threads
from torchgauge.workers import remote
from torchgauge.workers.forkserver import ForkServer, Inheritance
from torchgauge.workers.group import RankGroup, RankRules
from torchgauge.workers.handle import CHATTER, Worker, WorkerError, is_alive, refusal
from torchgauge.workers.scratch import make_scratch
from torchgauge.workloads import Skip
from torchgauge.workloads.bundles import refuse_script
from torchgauge.workloads.grids import selection
from torchgauge.workloads.scripts import planning
from torchgauge.workloads.sources import Case, Plan, Source
from torchgauge.workloads.stop import stop_if_importing

if TYPE_CHECKING:
    from torchgauge.workers import imports, machine
    from torchgauge.workloads import cases
else:
    cases = remote.module("torchgauge.workloads.cases")
    imports = remote.module("torchgauge.workers.imports")
    machine = remote.module("torchgauge.workers.machine")

P = ParamSpec("P")
R = TypeVar("R")
CaseLister = Callable[..., Plan]  # takes a source, a selection, a preset and a seed, and then `more`

DEFAULT_TIMEOUT_S = 900.0
_MOST_LOGGED_LINES = 40
_SHORTEST_IMPORT_TIMEOUT_S = 60.0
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
        self.job: RankRules | None = None
        """With one, the user's code runs in that many ranks wherever it would run in one worker."""
        self.scratch = make_scratch()
        self._numbers = itertools.count()
        self._logged: set[str] = set()
        self._variables, self._forks = dict(variables or {}), forks
        self._server = ForkServer(self.scratch, self._variables, forks)
        self._environments: dict[str, Environment] = {}
        self._preparing_s = 0.0
        self._script: str | None = None
        self._live: set[int] = set()
        # What the server holds or is to import. What it learned, with the seconds of its chores once they
        # are done, may be given up again.
        self._required = ["torchgauge.workers.machine", "torchgauge.workloads.cases"]
        self._learned: dict[Inheritance, float | None] = {}
        self._refused: set[str] = set()
        self._learning, self._outdated, self._prepared, self._crowded = True, False, False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close()
        if error and is_disk_full(error) and str(self.scratch) in str(error):
            raise no_scratch(self.scratch.parent, error) from None

    def close(self) -> None:
        self._server.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def preload(self, *functions: Callable[..., object]) -> None:
        """Have the server import the modules of these, so that later workers start with them."""
        if new := [name for each in functions if (name := remote.name_of(each).module) not in self._required]:
            self._required += new
            self._prepared = False

    def expect(self, *modules: str) -> None:
        """The same for libraries, if forks turn out able to share them."""
        self._learn(Inheritance(modules))

    def learn_imports(self, worker: Worker[Any], shared: bool = False) -> None:
        """Spare later workers the slow imports that this one made. `shared`: every variant makes them.

        Libraries read environment variables on import, so code that sets one must still come first.
        """
        groups, variables = worker.call(imports.report, shared)
        if shared:
            self._set_variables(variables)
        elif self._learning and self._unlike(variables):
            self._outdated, self._learning, self._learned = bool(self._learned), False, {}
        for group in groups:
            self._learn(group)

    def worker(self, ranked: bool = False) -> Worker[None]:
        """A new worker, to be closed by the caller or by `with`. One that is `ranked` follows `job`."""
        job = self.job if ranked else None
        if job:
            self.expect("torchgauge.workers.elastic")
        if not self._live and not self._crowded:
            self._prepare_server()
        number = next(self._numbers)
        output, stacks = self.scratch / f"{number}.out", self.scratch / f"{number}.stacks"
        output.touch()
        stacks.touch()
        pid, connection = self._server.fork(output, stacks)
        self._live.add(pid)
        worker: Worker[None] = (RankGroup if job else Worker)(
            pid, connection, output, stacks, None, self._stop, self._log
        )
        worker.call(machine.prepare, list(map(os.path.abspath, sys.path)), self.threads)
        if job and isinstance(worker, RankGroup):
            try:
                worker.start(job)
            except Exception:
                worker.close()
                raise
        worker.timeout_s, worker.script = self.timeout_s, self._script
        worker.spared_s = sum(seconds or 0.0 for seconds in self._learned.values())
        return worker

    def host(self, factory: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> Worker[R]:
        """A new worker that holds what `factory` makes."""
        worker = self.worker(ranked=any(isinstance(each, Case) for each in args))
        try:
            return worker.host(factory, *args, **kwargs)
        except Exception:
            worker.close()
            raise

    def side_by_side(self, tasks: Sequence[Callable[[], object]], width: int) -> None:
        """Run tasks that wait for workers, `width` at a time."""
        if min(width, len(tasks)) <= 1:
            for task in tasks:
                task()
            return
        # The server is bound to the thread that starts it, so only this one may.
        if not self._live:
            self._prepare_server()
        pool, self._crowded = ThreadPoolExecutor(width, "torchgauge"), True
        try:
            futures = [pool.submit(task) for task in tasks]
            wait(futures)
        except BaseException:  # an interrupt: closing the launcher ends the workers, and so the threads
            pool.shutdown(wait=False, cancel_futures=True)
            raise
        pool.shutdown()
        self._crowded = False
        for future in futures:
            future.result()

    def environment(self, device: object) -> Environment:
        """Describe this machine, and refuse a device that it lacks."""
        if (name := str(device)) not in self._environments:
            with self.worker() as worker:
                worker.timeout_s = worker.script = None
                try:
                    self._environments[name] = worker.call(machine.environment, name)
                except WorkerError as error:
                    raise InputError(f"cannot use device {name!r}: {error.failure.message}") from None
        return self._environments[name]

    def plan(
        self,
        source: Source,
        select: Mapping[str, Any] | None = None,
        preset: str | None = None,
        seed: int = 0,
        planner: CaseLister = cases.plan,
        more: Sequence[object] = (),
    ) -> Plan:
        """List the cases. The source is imported in a worker, so nothing in it can harm this process."""
        if source.script:
            self._script = source.label
            self.expect("torch._dynamo")
            if not source.checkout:
                self._set_variables(planning.variables(source.text, os.environ))
            return planning.plan(source, selection(select or {}), preset, seed)
        refuse_script(source)
        with self.worker(ranked=True) as worker:
            if self.timeout_s is not None:  # a tight limit is meant for steps, and libraries import slowly
                worker.timeout_s = max(self.timeout_s, min(10 * self.timeout_s, _SHORTEST_IMPORT_TIMEOUT_S))
            try:
                plan = worker.call(planner, source, selection(select or {}), preset, seed, *more)
                self.learn_imports(worker, shared=not source.checkout)
            except Skip as skip:
                raise InputError(f"{source.label} skips itself when imported: {skip}") from None
            except WorkerError as error:
                raise refusal(error.failure, f"cannot import {source.label}: ") from None
        if any("compile" in name_labels(case.variant) for case in plan.cases):
            self.expect("torch._dynamo", "torch._inductor.compile_fx")  # once, and not in the pilot too
        return plan

    def _unlike(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {k: v for k, v in variables.items() if self._variables.get(k, os.environ.get(k)) != v}

    def _set_variables(self, variables: Mapping[str, str]) -> None:
        if changed := self._unlike(variables):
            self._variables |= changed
            self._outdated = True

    def _learn(self, group: Inheritance) -> None:
        known = self._refused.union(*(each.modules + each.chores for each in self._learned))
        new = Inheritance(*(tuple(name for name in names if name not in known) for names in group))
        if self._learning and any(new):
            self._learned = self._learned | {new: None}
            self._prepared = False

    def clock(self) -> float:
        """Seconds, not counting the server's imports, which are no worker's cost."""
        return time.monotonic() - self._preparing_s

    def _prepare_server(self) -> None:
        began = time.monotonic()
        while self._outdated or not self._prepared:
            if self._outdated:
                self._server.ask("keep_scratch")
                self._server.close()
                self._server = ForkServer(self.scratch, self._variables, self._forks)
                self._learned = dict.fromkeys(self._learned)
            self._outdated, self._prepared = False, True
            self._server.ask("preload", self._required, ())
            for group in [each for each, seconds in self._learned.items() if seconds is None]:
                self._learned[group] = self._server.ask("preload", *group)
                if self._learned[group] is None:
                    del self._learned[group]
                    self._refused.update(*group)
                    self._outdated = True
                    break
        self._preparing_s += time.monotonic() - began

    def _stop(self, pid: int) -> int:
        self._live.discard(pid)
        started = self._server.ask("kill", pid)
        # Freeing a process takes tens of milliseconds, for which the server should not be held up.
        # Ranks and loaders hold memory too, which the next case may need.
        while any(map(is_alive, started)) or (self._crowded and is_alive(pid)):
            time.sleep(0.002)
        return self._server.ask("reap", pid)

    def _log(self, output: str, shown: bool) -> None:
        """Log what workloads print: everything at DEBUG, and if `shown` the first few distinct lines."""
        for line in output.splitlines():
            words = _STAMP.sub("", line)
            worth_showing = line.strip() and words not in self._logged and not CHATTER.match(line)
            if shown and worth_showing and len(self._logged) < _MOST_LOGGED_LINES:
                self._logged.add(words)
                logger.info(line)
            else:
                logger.debug(line)
