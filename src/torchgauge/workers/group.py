"""The parent's handle on the ranks of one job, which it asks all at once as if they were one worker."""

import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, cast

from torchgauge.errors import InputError
from torchgauge.records.base import Failure
from torchgauge.records.failures import dumped_traceback
from torchgauge.workers.handle import POLL_S, Hosted, Worker, WorkerError, is_alive
from torchgauge.workers.remote import Attributes, Name

MOST_RANKS = 64
_LAUNCH = Name("torchgauge.workers.elastic", "launch")
_LAUNCH_S, _AGENT_S = 120.0, 40.0


class RankRules(Protocol):
    """How many ranks there are, and how one request becomes theirs and their answers one."""

    @property
    def ranks(self) -> int: ...
    def arguments(self, rank: int, request: str, given: tuple[Any, ...]) -> tuple[Any, ...]: ...
    def combine(self, values: Sequence[Any]) -> Any: ...


def check_ranks(ranks: object) -> None:
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        raise InputError(f"ranks must be a whole number from 1 to {MOST_RANKS}, not {ranks!r}")


class RankGroup(Worker[Hosted]):
    """The process itself is the launcher's agent. A fault of one rank ends all, since others may wait."""

    def start(self, job: RankRules) -> None:
        self._job, self._members = job, dict[int, tuple[int, Connection]]()
        address, end = str(self._output.with_suffix(".ranks")), time.monotonic() + _LAUNCH_S
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(job.ranks)
            self._connection.send(("call", _LAUNCH, (job.ranks, address), {}))
            while len(self._members) < job.ranks:
                if wait([listener, self._connection], max(end - time.monotonic(), 0)) != [listener]:
                    with suppress(EOFError, OSError):
                        if self._connection.poll():
                            self._value(*self._connection.recv())  # raises the agent's own fault
                    raise WorkerError(Failure("exit", "torch's launcher could not start the ranks"))
                connection = Connection(listener.accept()[0].detach())
                rank, pid = connection.recv()
                self._members[rank] = pid, connection

    @property
    def every(self) -> Any:
        """As `remote`, but each call gives every rank's value."""
        return Attributes(lambda name: lambda *args: self._request("every", name, args, {}))

    def close(self) -> int:
        for _, connection in getattr(self, "_members", {}).values():
            connection.close()
        return super().close()

    def _exchange(self, action: str, name: Name | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not hasattr(self, "_job") or self._exit_code is not None:
            return super()._exchange(action, name, args, kwargs)
        self._signal_group(signal.SIGCONT)
        for rank, (_, connection) in self._members.items():
            theirs = self._job.arguments(rank, name if isinstance(name, str) else "", args)
            with suppress(OSError):  # waiting finds that it has died
                connection.send(("ask" if action == "every" else action, name, theirs, kwargs))
        values = [self._value(*reply) for _, reply in sorted(self._replies().items())]
        return values if action == "every" else self._job.combine(values)

    def _replies(self) -> dict[int, tuple[str, Any]]:
        replies: dict[int, tuple[str, Any]] = {}
        patience = self._patience()
        while waiting := {each: rank for rank, (_, each) in self._members.items() if rank not in replies}:
            ready = cast(list[Connection], wait(list(waiting), POLL_S))
            for connection in ready:
                try:
                    kind, value = replies[waiting[connection]] = connection.recv()
                except (EOFError, OSError):
                    raise WorkerError(self._death(waiting[connection])) from None
                if kind not in ("value", "ended") or (kind == "ended" and not value[1]):
                    self._give_up(waiting[connection], kind, value)
            if not ready:
                self._check_alive()
                if not next(patience):
                    raise WorkerError(self._hang(sorted(waiting.values()), replies))
        self._drain_output()
        return replies

    def _give_up(self, rank: int, kind: str, value: Any) -> None:
        if kind == "failure":
            time.sleep(0.05)
            self._check_alive()  # the others fail too when one dies, and often say so first
            value.message = f"{value.message} (rank {rank})"
        elif kind == "ended":
            value = f"{value[0]} (rank {rank})", value[1]
        self._drain_output()
        self.close()
        self._value(kind, value)

    def _check_alive(self) -> None:
        for rank, (pid, _) in self._members.items():
            if not is_alive(pid):
                raise WorkerError(self._death(rank))

    def _death(self, rank: int) -> Failure:
        self._drain_output()
        output, codes = self._last_output, dict[int, int]()
        with suppress(EOFError, OSError):
            kind, value = self._connection.recv() if self._connection.poll(_AGENT_S) else ("", {})
            codes = value if kind == "value" else {}
        self._output.write_text("")  # the agent's own account
        self._last_output = output
        rank, code = next(iter(codes.items()), (rank, None))
        failure = self._cause_of_death(code)
        failure.message = f"{failure.message} (rank {rank})"
        return failure

    def _hang(self, ranks: list[int], replies: dict[int, tuple[str, Any]]) -> Failure:
        stacks = []
        for rank in ranks:
            start = self._stacks.stat().st_size
            with suppress(OSError):
                os.kill(self._members[rank][0], signal.SIGUSR1)
            time.sleep(0.1)
            dump = self._stacks.read_bytes()[start:].decode(errors="replace")
            stacks += [f"Rank {rank}: {stack}" for stack in [dumped_traceback(dump)] if stack]
        self.close()
        who = _named(ranks)
        for rank, (kind, value) in replies.items():
            if kind == "ended":
                message = f"rank {rank} ended after {value[1]} steps, and left {who} waiting"
                return Failure("exit", message, "\n".join(stacks))
        if replies:
            stacks.insert(
                0, f"A collective may be waiting for {_named(sorted(replies))}, which had finished."
            )
        return Failure("timeout", f"timed out after {self.timeout_s:g} s ({who})", "\n".join(stacks))


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
