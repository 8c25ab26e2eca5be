"""What a running script tells the process that started it."""

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.findings import Code, Finding


class ScriptEnded(InputError):
    """The script has no more steps. It made `steps` of them."""

    def __init__(self, message: str, steps: int) -> None:
        super().__init__(message)
        self.steps = steps


class ScriptFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What a script's steps have been so far.

    Attributes:
        rule: What marks a step, as the end of a sentence that begins "A step runs".
        line: The user's line at which a step ends.
        backward_passes: In the last step.
        workers: The processes of its data loader.
        saves_skipped: Checkpoints that were not written.
    """

    rule: str
    line: str = ""
    backward_passes: int = 0
    workers: int = 0
    saves_skipped: int = 0

    @property
    def period(self) -> int:
        """A loader's workers deliver in turn, so times repeat after this many steps."""
        return max(self.workers, 1)

    def finding(self, *more: str) -> Finding:
        """`more` are sentences about what the measurement made of these steps."""
        where = f" ({self.line})" if self.line else ""
        passes = f", and has {self.backward_passes} backward passes" if self.backward_passes > 1 else ""
        skipped = ["The checkpoints that it saves between steps were not written."] * bool(self.saves_skipped)
        return Code.SCRIPT_STEPS.info(
            " ".join([f"A step runs {self.rule}{where}{passes}.", *more, *skipped]),
            "If that is not the step that you mean, name a function or a module with --step.",
            msgspec.structs.asdict(self),
        )


class Reach(msgspec.Struct, frozen=True):
    """The script is known to have `steps` steps, and no more if it `ended`. `mean_s` is that of late ones."""

    steps: int
    ended: bool
    mean_s: float | None


def short_script(steps: int, consequence: str) -> Finding:
    return Code.SHORT_SCRIPT.warning(
        f"The script ended after {steps:,} steps, so {consequence}.",
        "Give it more steps or epochs. It is stopped as soon as it has been measured.",
        {"steps": steps},
    )
