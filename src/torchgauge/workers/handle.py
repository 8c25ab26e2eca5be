"""The parent's handle on one worker process."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar, cast

import psutil

from torchgauge.errors import InputError, MachineError
from torchgauge.records.base import Failure
from torchgauge.records.failures import dumped_traceback, shareable
from torchgauge.workers.remote import Attributes, Name, name_of
from torchgauge.workers.scratch import check_room
from torchgauge.workloads import Skip

POLL_S = 0.25
_KEPT_OUTPUT_BYTES = 16_000
_QUOTED_LINES, _QUOTED_WIDTH = 12, 300

# What Kineto prints whenever a profiler starts or stops, and what it and Inductor say on finding no GPU.
CHATTER = re.compile(
    r"(USDT|STAGE|ERROR|WARNING):[\d-]+ [\d:]+ \d+:\d+ \w+\.cpp:\d+\]|.* No CUDA runtime is found, using"
)

_NEEDS_TORCHRUN = re.compile(r"environment variable RANK expected|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'")

P = ParamSpec("P")
R = TypeVar("R")
Hosted = TypeVar("Hosted", covariant=True)


class WorkerError(Exception):
    """The code in a worker raised, crashed, exited or hung."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class OutOfSteps(WorkerError):
    """A script ended, after `steps` steps."""

    def __init__(self, message: str, steps: int) -> None:
        super().__init__(Failure("exit", message))
        self.steps = steps


def refusal(failure: Failure, lead: str = "") -> InputError:
    """For a fault that leaves nothing to report."""
    error = InputError(lead + failure.message)
    if failure.traceback:
        error.add_note(failure.traceback)
    return error


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Worker(Generic[Hosted]):
    """A process that runs functions for us. Values travel by pickle.

    A request raises `Skip` or `InputError` if the code did, and `WorkerError` for any other fault.
    """

    def __init__(
        self,
        pid: int,
        connection: Connection,
        output: Path,
        stacks: Path,
        timeout_s: float | None,
        stop: Callable[[int], int],
        log: Callable[[str, bool], None],
    ) -> None:
        self.pid, self.timeout_s = pid, timeout_s
        self._connection, self._output, self._stacks = connection, output, stacks
        self._stop, self._log = stop, log
        self._exit_code: int | None = None
        self._last_output = ""
        self.limit: Callable[[], float | None] | None = None
        """Gives each request's timeout anew, or raises. A setup's cleaning up is spared."""
        self.spared_s = 0.0
        """What the compiler's chores took in the server, which a process of its own would have spent."""
        self.script: str | None = None
        """The name of the script that it runs, if it does. A fault then comes with the last output."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An interrupt may have cut a message to the server in half; closing the launcher ends everything.
        if kind is None or issubclass(kind, Exception):
            self.close()

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self._request("call", name_of(function), args, kwargs)

    def host(self, factory: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> "Worker[R]":
        """Build an object that stays in the worker, and is `remote` from then on."""
        self._request("host", name_of(factory), args, kwargs)
        return cast("Worker[R]", self)

    @property
    def remote(self) -> Hosted:
        """The hosted object, as far as calling its methods goes."""
        return cast(
            Hosted, Attributes(lambda name: lambda *args, **kwargs: self._request("ask", name, args, kwargs))
        )

    def suspend(self) -> None:
        """Stop the process until its next request: idle OpenMP threads spin, and would slow others."""
        self._signal_group(signal.SIGSTOP)

    def close(self) -> int:
        """End the process, and give its exit code: negative for a signal."""
        if self._exit_code is None:
            self._exit_code = self._stop(self.pid)
            self._connection.close()
            self._output.unlink(missing_ok=True)
            self._stacks.unlink(missing_ok=True)
        return self._exit_code

    def _request(self, action: str, name: Name | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        usual_s = self.timeout_s
        if self.limit and name != "finish":
            self.timeout_s = self.limit()
        try:
            return self._exchange(action, name, args, kwargs)
        except WorkerError as error:
            if self.script:
                _word_for_script(error, self.script, self._quoted_output(_QUOTED_LINES))
            raise
        finally:
            self.timeout_s = usual_s

    def _exchange(self, action: str, name: Name | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._exit_code is not None:
            raise WorkerError(Failure("exit", "the process has already ended"))
        self._signal_group(signal.SIGCONT)
        try:
            self._connection.send((action, name, args, kwargs))
            self._wait()
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            check_room(self._output.parent)
            raise WorkerError(self._cause_of_death()) from None
        check_room(self._output.parent)
        self._drain_output()
        return self._value(kind, value)

    @staticmethod
    def _value(kind: str, value: Any) -> Any:
        if kind == "value":
            return value
        if kind == "ended":
            raise OutOfSteps(*value)
        raise {"skip": Skip, "input": InputError, "machine": MachineError, "failure": WorkerError}[kind](
            value
        )

    def _wait(self) -> None:
        patience = self._patience()
        while not self._connection.poll(POLL_S):
            in_time = next(patience)
            if not is_alive(self.pid):  # its children may still hold the socket open
                raise EOFError
            if not in_time:
                with suppress(OSError):
                    os.kill(self.pid, signal.SIGUSR1)
                time.sleep(0.1)
                stack = dumped_traceback(self._stacks.read_text(errors="replace"))
                self.close()
                raise WorkerError(Failure("timeout", f"timed out after {self.timeout_s:g} s", stack))

    def _patience(self) -> Iterator[bool]:
        """After each poll, whether to go on. Counting polls leaves out any time for which the user suspended
        the whole command. A beat of the worker starts the count again."""
        waited, beat = 0.0, None
        while True:
            earlier, beat = beat, self._stacks.stat().st_mtime_ns
            waited = waited + POLL_S if earlier in (None, beat) else 0.0
            self._drain_output()
            yield self.timeout_s is None or waited < self.timeout_s

    def _cause_of_death(self, code: int | None = None) -> Failure:
        self._drain_output()
        stack = dumped_traceback(self._stacks.read_text(errors="replace"))
        own = self.close()
        code = own if code is None else code
        if code >= 0:
            return Failure("exit", f"the process exited with status {code}", stack)
        if code == -signal.SIGKILL:
            return Failure("out_of_memory", "killed by SIGKILL, which usually means out of memory", stack)
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        details = "\n".join(filter(None, [stack, "" if self.script else self._quoted_output(5)]))
        return Failure("signal", f"crashed with {name} ({signal.strsignal(-code)})", details)

    def _quoted_output(self, count: int) -> str:
        """A progress bar writes one line many times over, and counts once."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._last_output.split("\n"))
        kept = [line[:_QUOTED_WIDTH] for line in lines if line and not CHATTER.match(line)][-count:]
        return shareable("\n".join(["Last output:", *kept])) if kept else ""

    def _drain_output(self) -> None:
        """Pass on the end of what was printed, and empty the file so that a chatty step fills no disk."""
        if size := self._output.stat().st_size:
            with self._output.open("r+b") as file:
                file.seek(max(0, size - _KEPT_OUTPUT_BYTES))
                new = file.read(_KEPT_OUTPUT_BYTES).decode(errors="replace")
                file.truncate(0)
            self._last_output = (self._last_output + new)[-_KEPT_OUTPUT_BYTES:]
            self._log(new, not self.script)

    def _signal_group(self, number: int) -> None:
        if self._exit_code is None:
            with suppress(OSError):
                os.killpg(self.pid, number)


def _word_for_script(error: WorkerError, script: str, output: str) -> None:
    failure = error.failure
    if failure.message.startswith("EOFError: EOF when reading a line") or "in getpass" in failure.traceback:
        failure.message = f"{script} asked for input, and gets none here; give it the answer as an argument"
    elif failure.cause == "timeout":
        failure.message = (
            f"{script} {failure.message} without ending a step; raise --timeout if it is slow, "
            "or name the function that makes a step with --step"
        )
    elif not isinstance(error, OutOfSteps):
        failure.message = (
            f"{script} {'raised' if failure.cause == 'exception' else 'failed:'} {failure.message}"
        )
    failure.traceback = "\n".join(filter(None, [failure.traceback, output]))
    if failure.cause in ("exception", "exit"):
        failure.advice = "Check that the script runs by itself with these arguments."
    if _NEEDS_TORCHRUN.search(failure.message):
        failure.message += "; it is written for torchrun, so add --ranks N"
