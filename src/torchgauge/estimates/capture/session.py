"""A capture from start to end: the pretence around a workload, and the log of its warm step."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import torch
from msgspec.structs import replace

from torchgauge._torch import compiler, overrides
from torchgauge._torch.fakes import unwatched
from torchgauge.estimates.capture import scripts
from torchgauge.estimates.capture.compilers import Compilers
from torchgauge.estimates.capture.counters import counters
from torchgauge.estimates.capture.generation import Generations
from torchgauge.estimates.capture.machine import pretend_machine
from torchgauge.estimates.capture.operators import Operators
from torchgauge.estimates.capture.periods import CallSummary, Pattern, Turns
from torchgauge.estimates.capture.placement import Placement
from torchgauge.estimates.capture.position import Position
from torchgauge.estimates.capture.reads import CannotCapture, Reads
from torchgauge.estimates.capture.storages import Ledger
from torchgauge.estimates.devices import built_in
from torchgauge.estimates.parallel.pretence.branches import first_branch
from torchgauge.estimates.parallel.pretence.messages import Messages
from torchgauge.estimates.parallel.pretence.rank import Rank
from torchgauge.estimates.replay import time_calls
from torchgauge.operators.declared import declared_cost
from torchgauge.records.base import Label
from torchgauge.records.device import Device
from torchgauge.records.findings import Code, Finding
from torchgauge.records.job import Job
from torchgauge.records.oplog import Call, ModuleOrder, OpLog
from torchgauge.workloads import Skip, Step, cases
from torchgauge.workloads.loading import load
from torchgauge.workloads.sources import Case, Plan, Source


class FakeRun:
    """While this is open, tensors are fake and the machine appears to have `device`.

    It changes torch for the whole process, so it belongs in a worker.
    """

    def __init__(
        self, device: Device, job: Job | None = None, rank: int = 0, messages: Messages | None = None
    ) -> None:
        self._device, self._ledger, self._reads = device, Ledger(device.backend == "gpu"), Reads()
        self._operators = Operators(self._ledger, self._reads)
        self._generations = Generations(self._ledger, self._operators)
        self._rank = Rank(job, self._ledger, self._operators, rank, messages or Messages())
        self._placement = Placement(self._ledger, self._reads, self._rank.gpu)
        self._stack = contextlib.ExitStack()
        self._compilers = Compilers(device, self._ledger)
        self._operators.observers.append(self._compilers.see)
        self._questions: list[str] = []

    def __enter__(self) -> Self:
        # Optimizers import the compiler on first use, and it keeps whatever it then finds in `torch`.
        compiler.load()
        gc.freeze()  # The collection before each step then skips the libraries' objects.
        self._stack.callback(gc.unfreeze)
        ledger, enter = self._ledger, self._stack.enter_context
        enter(self._compilers.standing_in())
        self._questions = enter(pretend_machine(self._device, ledger, self._operators, self._placement))
        enter(self._rank.pretending())
        enter(self._generations.following())
        enter(overrides.around_backward(self._backward))
        enter(self._placement)
        enter(self._operators)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def case(self, case: Case) -> OpLog:
        device = torch.device("cuda" if self._ledger.gpu else "cpu")
        load(case.source)
        self._questions.clear()  # Libraries ask about the GPU as they are imported, whatever the model.
        with self._explaining_guesses(), scripts.lightly(case), cases.open_step(case, device) as step:
            log = self.step(step)
            return replace(log, findings=[*log.findings, *scripts.about_script(step)])

    def step(self, step: Step, warm_up: bool = True) -> OpLog:
        """Run a step whose setup ran in this capture: once to warm up, and once for the log.

        A step whose calls differ is followed further, and its log holds one period.
        """
        ledger, turns = self._ledger, Turns()
        if ledger.gpu and not self._placement.named_gpus:
            ledger.move_everything()
        self._rank.prepare(step)
        self._reads.forget_setup()
        if warm_up:
            self._record(step, Position(ledger), turns, _once)
        position = Position(ledger)
        log = self._record(step, position, turns, _once)()
        # A generation counts its tokens, so only memory that it keeps is a sign.
        if warm_up and (not log.generated or turns.all[1].held_bytes > turns.all[0].held_bytes):
            turns.optimizers = position.optimizers()
            turns.guessed = any(use != "number" for _, _, use in self._reads.lines)
            log = self._follow_further(step, position, turns, log)
        return log

    def _follow_further(self, step: Step, position: Position, turns: Turns, log: OpLog) -> OpLog:
        failure = None
        try:
            while (optimizer := turns.round_ended()) is None and turns.wants_more():
                self._record(step, position, turns, _once)
            if optimizer is not None:
                log = self._record(step, position, turns, turns.until_it_steps(optimizer))()
                pattern = Pattern(log.period, turns.growth_over(log.period))
            elif count := (pattern := turns.pattern()).calls:
                log = self._record(step, position, turns, lambda calls: calls == count)()
        except Exception as error:  # Its data may have run out, or its cache be full.
            pattern, failure = turns.pattern(), error
        findings = [*log.findings, *turns.findings(log.period, failure if pattern.calls else None)]
        return replace(log, growth_bytes=pattern.growth_bytes, findings=findings)

    def _record(
        self, step: Step, position: Position, turns: Turns, enough: Callable[[int], bool]
    ) -> Callable[[], OpLog]:
        """Call the step until `enough(calls)`. The result makes the log, if no other call comes first."""
        ledger, operators, earlier = self._ledger, self._operators, len(turns.all)
        self._rank.settle()
        operators.begin_step()
        self._compilers.begin_step()
        position.begin_log()
        self._generations.lengths, orders = [], list[ModuleOrder]()
        while not orders or not enough(len(orders)):
            turns.all.append(self._call(step, position, turns))
            orders.append(position.order())

        def finish() -> OpLog:
            events, calls = operators.events, list(operators.calls)
            for event in events if orders[1:] else ():
                event.weight /= len(orders)
            optimizing = {at for at, event in enumerate(events) if event.phase == "optimizer"}
            setup = ledger.setup()
            log = OpLog(
                self._device.backend,
                calls,
                events,
                ledger.end_step(position.backward_starts, optimizing),
                max(orders, key=lambda order: len(order.forward_pre)),
                {at: cost for at, call in enumerate(calls) if (cost := declared_cost(call))},
                self._reads.findings() + list(self._findings()),
                step.items,
                position.names.classes,
                setup=setup,
                job=self._rank.job,
                allocator=os.getenv("PYTORCH_CUDA_ALLOC_CONF") or os.getenv("PYTORCH_ALLOC_CONF", ""),
                period=len(orders),
                earlier_steps=earlier,
                generated=self._generations.lengths,
            )
            return self._compilers.rewrite(log)

        return finish

    def _call(self, step: Step, position: Position, turns: Turns) -> CallSummary:
        operators = self._operators
        start, before = len(operators.events), counters(step.run)
        operators.position = position
        try:
            with position.following():
                step.run()
        finally:
            operators.position = None
            self._generations.end_call()
        counted = counters(step.run) != before
        if step.reset:
            step.reset()
        if not turns.all or sum(self._ledger.held()) > turns.all[-1].held_bytes:
            gc.collect()  # Garbage is not growth.
        calls = list(operators.calls)
        ran = [(event.phase, calls[event.call]) for event in operators.events[start:]]
        return CallSummary.of(ran, position.stepped, self._ledger.held(), counted)

    @contextlib.contextmanager
    def _backward(self) -> Iterator[None]:
        """`backward()` is itself a torch function, so the mode is off in it; recomputation needs it on."""
        position = self._operators.position
        with contextlib.ExitStack() as stack:
            if position is not None:
                with unwatched():
                    stack.enter_context(position.in_backward())
            stack.enter_context(self._placement.resumed())
            yield

    @contextlib.contextmanager
    def _explaining_guesses(self) -> Iterator[None]:
        try:
            yield
        except (CannotCapture, Skip):
            raise
        except Exception as error:
            if guessed := [place for place, _, use in self._reads.lines if use != "number"]:
                error.add_note(
                    f"An estimate has no activations, and guessed a value at {guessed[-1]} before this."
                )
            raise

    def _findings(self) -> Iterator[Finding]:
        if self._questions and self._ledger.gpu:
            yield Code.ASKED_ABOUT_GPU.info(
                f"The code calls torch.cuda.{self._questions[0]}, and was answered for {self._device.name}.",
                "If the answer changes what it runs, estimate each GPU by itself.",
            )
        if (place := self._operators.mixed_at) and not self._ledger.everywhere:
            yield Code.MIXED_DEVICES.warning(
                f"{place} multiplies a tensor on the GPU with one on the CPU, which a real run would refuse.",
                "Move the model and its inputs to the device; what stays behind is missing from the peak.",
                {"line": place},
            )
        gpus = self._placement.named_gpus
        if self._ledger.everywhere:
            yield Code.ASSUMED_ON_DEVICE.info(
                "The setup puts nothing on a GPU, so all its tensors were taken to be there.",
                "Give the workload a `device` parameter to choose what goes where.",
            )
        if gpus and not self._ledger.gpu:
            yield Code.CUDA_ON_CPU.warning(
                "The workload asks for CUDA, and was priced as if it all ran on the CPU.",
                "Name a GPU with --device; `torchgauge devices` lists them.",
            )
        elif len(gpus) > 1:
            yield Code.SEVERAL_GPUS.warning(
                f"The workload uses {len(gpus)} GPUs, and was priced as if on one.",
                "Estimate each GPU's share as a workload of its own.",
            )


def _once(calls: int) -> bool:
    return True


def plan(
    source: Source,
    select: Mapping[str, Sequence[Label]],
    preset: str | None,
    seed: int,
    job: Job | None = None,
) -> Plan:
    """`cases.plan` for a file that may use CUDA, or build a large model, as it is imported."""
    with FakeRun(built_in()["a100-sxm-80"], job):
        return cases.plan(source, select, preset, seed)


class Captures:
    """The object that a worker hosts. Its capture opens before the workload's file is imported."""

    def __init__(
        self, device: Device, job: Job | None = None, rank: int = 0, received: Sequence[bytes] = ()
    ) -> None:
        self._messages = Messages(received)
        self._capture = FakeRun(device, job, rank, self._messages).__enter__()

    def log(self, case: Case) -> OpLog:
        return self._capture.case(case)

    def branch_on_rank(self) -> str | None:
        """After `log`, which has loaded the user's modules."""
        return first_branch()

    def sent(self) -> list[bytes]:
        """What this rank broadcast, for another to receive."""
        return self._messages.sent

    def time(self, source: Source, calls: list[Call], device_name: str) -> list[float | str]:
        """End the capture and time calls for real, after an import that defines the user's own operators."""
        load(source)
        self._capture.__exit__()
        return time_calls(calls, device_name)
