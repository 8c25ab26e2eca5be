"""The pretence of being one rank: torchrun's variables, a fake process group, and what a group brings."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from msgspec.structs import replace
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchgauge._torch import distributed
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.reads import CannotCapture, user_line
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.estimates.parallel.pretence import batch_norm, strategies
from torchgauge.estimates.parallel.pretence.exchanges import Exchanges, refuse
from torchgauge.estimates.parallel.pretence.messages import Messages
from torchgauge.estimates.parallel.pretence.streams import Marker, marked_streams
from torchgauge.records.job import Job
from torchgauge.workloads import Step


class Rank:
    """Most of it waits for the code to set up a process group, so code for one GPU is captured as ever."""

    def __init__(
        self, job: Job | None, ledger: Ledger, operators: Operators, rank: int, messages: Messages
    ) -> None:
        self._job, self._ledger, self._operators, self._rank = job or Job(), ledger, operators, rank
        self._marker, self._messages = Marker(ledger, operators), messages
        self._stack = contextlib.ExitStack()
        self._joined = False

    @property
    def job(self) -> Job | None:
        return self._job if self._job.ranks else None

    @property
    def gpu(self) -> int:
        """The index of this rank's GPU in its node."""
        return self._rank % self._job.per_node

    @contextlib.contextmanager
    def pretending(self) -> Iterator[None]:
        if self.job and not torch.distributed.is_available():
            raise CannotCapture("this build of torch has no torch.distributed, which --ranks needs")
        with self._stack as stack:
            if torch.distributed.is_available():
                no_rpc = partial(refuse, "torch.distributed.rpc")
                stack.enter_context(distributed.fake_groups(self._rank, self._join, _check_mesh, no_rpc))
            spawning = sys.modules["torch.multiprocessing.spawn"]
            launched = self.job and not self._job.parallel
            for module in (spawning, torch.multiprocessing):
                start = self._spawn if launched else _refuse_spawning
                stack.enter_context(mock.patch.object(module, "start_processes", start))
            if launched:
                self._launch()
            yield

    def prepare(self, step: Step) -> None:
        """Apply `--parallel` to a step that was written for one GPU."""
        if not self.job and self._job != Job():
            raise CannotCapture("--network and --per-node describe a job of several GPUs; add --ranks")
        if (strategy := self._job.parallel) and self._job.ranks != 1:
            self._stack.enter_context(strategies.applied(strategy, step, self._start_group))
            gc.collect()
            self._ledger.forget_setup()  # A job would never hold the whole model and its optimizer.

    def settle(self) -> None:
        """Call between the warm-up and the step that is logged."""
        if self._joined:
            distributed.settle_buckets()
            self._marker.begin_step()

    def _start_group(self) -> None:
        job, self._job = self._job, replace(self._job, parallel=None)
        torch.distributed.init_process_group()
        self._job = job

    def _launch(self) -> None:
        ranks, local = self._job.ranks, min(self._job.ranks or 1, self._job.per_node)
        variables = {
            "RANK": self._rank, "ROLE_RANK": self._rank, "LOCAL_RANK": self.gpu,
            "GROUP_RANK": self._rank // local,
            "WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": local,
            "GROUP_WORLD_SIZE": self._job.nodes, "ROLE_NAME": "default", "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }  # fmt: skip
        enter = self._stack.enter_context
        enter(mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}))
        enter(mock.patch.object(torch.multiprocessing, "spawn", self._spawn))
        for module in (torch.cuda, torch.accelerator):
            enter(mock.patch.object(module, "device_count", lambda: local))
        enter(mock.patch.object(torch.cuda, "current_device", lambda: self.gpu))
        enter(mock.patch.object(torch.accelerator, "current_device_index", lambda: self.gpu))

    def _spawn(self, fn: Callable[..., Any], args: Sequence[Any] = (), *_: Any, **__: Any) -> None:
        fn(self.gpu, *args)

    def _join(self, asked: int | None) -> int:
        """The size of the default group, which the code is setting up."""
        place, given = user_line()[0], self._job.ranks
        if not self._ledger.gpu:
            raise CannotCapture(
                f"{place} sets up a process group, and jobs are estimated only for GPUs; "
                "name one, as in --device h100-sxm --ranks 8"
            )
        if self._job.parallel:
            raise CannotCapture(f"{place} sets up a process group of its own; leave out --parallel")
        ranks = asked or given or int(os.environ.get("WORLD_SIZE", "0"))
        if not ranks:
            raise CannotCapture(f"{place} sets up a process group; give its size, as in --ranks 8")
        if given not in (None, ranks):
            raise CannotCapture(
                f"{place} sets up a group of {ranks} ranks, and --ranks is {given}; "
                "leave out --ranks, or take the size from WORLD_SIZE"
            )
        self._job = replace(self._job, ranks=ranks)
        if not self._joined:
            self._joined, enter = True, self._stack.enter_context
            exchanges = Exchanges(self._marker, self._operators, self._job.per_node)
            enter(mock.patch.dict(self._operators.guests, exchanges.guests()))
            enter(marked_streams(self._marker))
            enter(distributed.objects_from_this_rank(self._messages.exchange))
            enter(distributed.around_waits(exchanges.wait))
            enter(distributed.resizing_in_name_only(self._resized))
            enter(distributed.dtensors_off_the_record())
            enter(distributed.cuda_by_default())
            enter(distributed.shards_on_demand())
            enter(distributed.around_bucketing(self._making_buckets))
            pipelines = "a pipeline schedule (torch.distributed.pipelining)"
            enter(distributed.instead_of_pipelines(partial(refuse, pipelines)))
            self._operators.routes = {**self._operators.routes, **batch_norm.ROUTES}
            enter(register_optimizer_step_pre_hook(self._name_gradients))
        return ranks

    @contextlib.contextmanager
    def _making_buckets(self) -> Iterator[None]:
        before = set(self._ledger.live.values())
        yield
        for note in set(self._ledger.live.values()) - before:
            note.fixed_role = "buckets"

    def _resized(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if (note := self._ledger.resize(storage, nbytes)) and nbytes:
            note.fixed_role = "gathered_parameters"

    def _name_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A shard's gradient comes from FSDP and not from autograd, where the capture looks for them."""
        weights = (each for group in optimizer.param_groups for each in group["params"])
        self._ledger.assign((each.grad for each in weights), "gradients")


def _refuse_spawning(*_: Any, **__: Any) -> NoReturn:
    raise CannotCapture(
        f"{user_line()[0]} starts processes with torch.multiprocessing, which would run for real; "
        "give --ranks, without --parallel, to follow the first of them"
    )


def _check_mesh(shape: Sequence[int], ranks: int) -> None:
    if math.prod(shape) != ranks or min(shape) < 1:
        raise CannotCapture(
            f"{user_line()[0]} asks for a mesh of {' x '.join(map(str, shape))} GPUs, and the job has "
            f"{ranks} ranks; the sizes of a mesh must multiply to --ranks"
        )
