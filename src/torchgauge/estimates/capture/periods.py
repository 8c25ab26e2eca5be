"""Which calls of a step to log, when its calls differ or it keeps memory.

Most steps show no sign of either, and are called twice. The others are followed for as long as that is cheap,
and for longer when an optimizer has yet to take its turn.
"""

import itertools
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torchgauge.records.findings import Code, Finding
from torchgauge.records.oplog import Call, Phase


class _Allowance(NamedTuple):
    calls: int
    events: int


_CHEAP, _SUSPICIOUS, _PATIENT = _Allowance(34, 12_000), _Allowance(66, 60_000), _Allowance(1026, 400_000)
_FEW_KINDS, _MOST_AVERAGED, _NOTABLE_BYTES = 4, 16, 2**16


@dataclass(frozen=True)
class CallSummary:
    """What one call did.

    Attributes:
        names: A hash of its operators, `shapes` one of their results, and `forward` one of the results in
            its forward passes, but for new tensors: FSDP makes its buffers in the first.
        stepped: The optimizers that stepped.
        held_bytes: What is alive after it, in `held_count` storages.
        counted: Whether it changed a counter of its own.
        accumulated: Whether it made gradients and changed no weight.
    """

    events: int
    names: int
    shapes: int
    forward: int
    stepped: frozenset[int]
    held_bytes: int
    held_count: int
    counted: bool
    accumulated: bool

    @classmethod
    def of(cls, ran: list[tuple[Phase, Call]], stepped: set[int], held: list[int], counted: bool) -> Self:
        work = [(phase, call) for phase, call in ran if call.tag != "view"]
        phases = {phase for phase, _ in work}
        return cls(
            len(ran),
            hash(tuple(call.name for _, call in work)),
            hash(tuple(call.outputs for _, call in work)),
            hash(tuple(call.outputs for phase, call in work if phase == "forward" and call.inputs)),
            frozenset(stepped),
            sum(held),
            len(held),
            counted,
            "backward" in phases and "optimizer" not in phases,
        )


class Pattern(NamedTuple):
    """`calls` is how many more calls to log, or 0 if the second call stands for all."""

    calls: int
    growth_bytes: int


class Turns:
    """The calls so far, the first being the one that warms up.

    Attributes:
        optimizers: Those that exist.
        guessed: Whether the step depends on data that was made up, so that its calls differ by chance.
    """

    def __init__(self) -> None:
        self.all: list[CallSummary] = []
        self.optimizers: set[int] = set()
        self.guessed = False

    def idle(self) -> set[int]:
        """The optimizers that have never stepped."""
        return self.optimizers.difference(*(turn.stepped for turn in self.all))

    def occasional(self) -> set[int]:
        """The optimizers that have stepped in some calls only."""
        return {each for each in self.optimizers - self.idle() if self._calls_without(each)}

    def round_ended(self) -> int | None:
        """The optimizer that steps most seldom, if all have stepped and it just has."""
        if self.idle() or not (occasional := self.occasional()):
            return None
        rarest = max(occasional, key=self._calls_without)
        return rarest if rarest in self.all[-1].stepped else None

    def wants_more(self) -> bool:
        first, second, *later = turns = self.all
        counted = any(turn.counted for turn in turns[1:])
        if self.occasional() or (self.idle() and counted):
            return self._within(_PATIENT)
        if not later and (second.held_bytes > first.held_bytes or first.forward != second.forward):
            return True
        differing = not self.guessed and len(set(self._kinds(shapes=True))) > 1
        growing = turns[-1].held_bytes - turns[-2].held_bytes >= _NOTABLE_BYTES
        if (counted or differing or growing) and self._within(_CHEAP):
            return True
        if (self.idle() or (counted and all(turn.accumulated for turn in turns))) and self._within(
            _SUSPICIOUS
        ):
            return True
        # Work that came late has to come a second time, to show its period.
        kinds = self._kinds(shapes=False)
        latest = max(map(kinds.index, set(kinds)))
        rare = counted and len(set(kinds)) <= _FEW_KINDS and latest > 0 and len(kinds) < 2 * latest + 4
        return rare and self._within(_PATIENT)

    def pattern(self) -> Pattern:
        first, second, *later = self.all
        if not later:
            return Pattern(0, 0)
        exact, rough = (_period(self._kinds(shapes)) for shapes in (True, False))
        start, period = exact or rough or (0, 1)
        growth = self._growth(period)
        if not exact and period == 1 and not (rough and growth):
            return Pattern(0 if self.guessed else min(len(later) + 1, _MOST_AVERAGED), growth)
        settled = growth or first.held_bytes >= second.held_bytes >= later[-1].held_bytes
        return Pattern(0 if (start, period) == (0, 1) and settled else period, growth)

    def _growth(self, period: int) -> int:
        """A last batch of another size can look like growth, but then no more is kept, and not steadily."""
        ends = self.all[::-period][:5][::-1]
        added = [after.held_bytes - before.held_bytes for before, after in itertools.pairwise(ends)]
        if not added or min(added) <= 0:
            return 0
        steady = len(added) > 1 and max(added) <= 1.1 * min(added)
        more = ends[-1].held_count > ends[-2].held_count
        return round(statistics.median(added) / period) if steady or more else 0

    def growth_over(self, calls: int) -> int:
        before, after = self.all[-1 - calls], self.all[-1]
        # A tensor that is joined anew by every call grows though no more are kept.
        warm = itertools.pairwise(self.all[-1 - calls :])
        more = after.held_count > before.held_count or all(b.held_bytes > a.held_bytes for a, b in warm)
        return max(0, round((after.held_bytes - before.held_bytes) / calls)) * more

    def until_it_steps(self, optimizer: int) -> Callable[[int], bool]:
        """Says, given how many calls were logged, whether they make a round."""
        most = max(2 * len(self.all), _CHEAP.calls)
        return lambda calls: optimizer in self.all[-1].stepped or calls >= most

    def findings(self, period: int, failure: Exception | None) -> Iterator[Finding]:
        """`failure` is what kept a step whose calls differ from being logged any further."""
        if failure:
            yield Code.PERIODIC_STEP.warning(
                f"The step's calls differ, but only its second is priced, as call {len(self.all) + 1} "
                f"raised {type(failure).__name__}: {failure}",
                "Let the step be called any number of times, or make one step cover a whole period.",
            )
        elif period > 1:
            yield Code.PERIODIC_STEP.info(
                f"The step's calls differ. Times are the mean of {period} calls, and the peak is "
                "their largest.",
                "",
                {"calls": period},
            )
        if self.idle():
            yield Code.IDLE_OPTIMIZER.warning(
                f"An optimizer did not step in {len(self.all)} calls, so its state and its work are missing.",
                "If it steps only now and then, make one step cover a whole period.",
                {"calls": len(self.all)},
            )

    def _kinds(self, shapes: bool) -> list[Hashable]:
        """For each warm call, what tells it from others. One that clears what they kept is another kind."""
        return [
            (turn.names, turn.shapes * shapes, turn.held_count < before.held_count)
            for before, turn in itertools.pairwise(self.all)
        ]

    def _calls_without(self, optimizer: int) -> int:
        return sum(optimizer not in turn.stepped for turn in self.all)

    def _within(self, budget: _Allowance) -> bool:
        return len(self.all) < budget.calls and sum(turn.events for turn in self.all) < budget.events


def _period(kinds: Sequence[Hashable]) -> tuple[int, int] | None:
    """The start and the length of the earliest stretch that repeats to the end, at least once."""
    for end in range(1, len(kinds)):
        for start in range(min(end, len(kinds) // 2)):
            if len(kinds) - end >= end - start and kinds[start : start - end] == kinds[end:]:
                return start, end - start
    return None
