"""How a run measures. Each option is declared here, and the commands' flags and help are made from this."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Annotated, Any, NamedTuple, Self, TypeVar, get_args, get_type_hints

import msgspec

from torchgauge.errors import InputError
from torchgauge.records.environment import check_threads

F = TypeVar("F", bound=Callable[..., Any])


class About(NamedTuple):
    """`unless` says what happens when the option is not given, where its default does not."""

    help: str
    metavar: str | None = None
    unless: str | None = None


class Options(msgspec.Struct, kw_only=True, frozen=True):
    device: Annotated[str, About("Where to run: cpu, cuda, cuda:1, mps, xpu. Setup gets it as `device`.")] = (
        "cpu"
    )
    threads: Annotated[int | None, About("CPU threads.", "N", "torch's own choice")] = None
    budget_s: Annotated[
        float | None, About("Seconds of timing per case.", "S", "0.75; more if starts are slow")
    ] = None
    rounds: Annotated[
        int | None,
        About("Processes per case.", "N", "8; 6 if costly, 3 for steps over 5 s; twice that if in doubt"),
    ] = None
    warmup_s: Annotated[float | None, About("Warm every process up for at least this many seconds.", "S")] = (
        None
    )
    max_warmup_s: Annotated[float, About("Seconds after which to stop waiting for level times.", "S")] = 5.0
    margin_percent: Annotated[float, About("Percent that counts as the same speed.", "PERCENT")] = 2.0
    rtol: Annotated[
        float | None, About("Error allowed, as a share of an output's scale.", None, "by dtype")
    ] = None
    atol: Annotated[float | None, About("Absolute error allowed on top of that.")] = None
    cold: Annotated[bool, About("Flush the device's cache before every call.")] = False
    alternate: Annotated[bool, About("Keep one process in memory at a time.", None, "if need be")] = False
    fresh_allocator: Annotated[bool, About("Leave malloc as a new process has it.")] = False
    seed: Annotated[int, About("Seed for torch, random and NumPy.")] = 0
    preset: Annotated[str | None, About("One of the workload's other sizes, such as full.", "NAME")] = None

    def __post_init__(self) -> None:
        for name in ("budget_s", "warmup_s", "max_warmup_s", "margin_percent", "rtol", "atol"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{_public(name)} must be 0 or more, not {value!r}")
        if self.budget_s == 0:
            raise InputError("budget must be more than 0 seconds")
        if self.rounds is not None and not (isinstance(self.rounds, int) and self.rounds >= 2):
            raise InputError(f"rounds must be 2 or more, since an interval needs two, not {self.rounds!r}")
        check_threads(self.threads)
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise InputError(f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}")

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a function's arguments, which have the flags' names."""
        given = {each.field: arguments[name] for name, each in DECLARED.items() if name in arguments}
        given["device"] = str(arguments["device"])
        return cls(**given)


class Declared(NamedTuple):
    field: str
    kind: type
    default: Any
    about: About


def _public(field: str) -> str:
    return field.removesuffix("_s").removesuffix("_percent")


def _declared(field: str, hint: Any) -> Declared:
    kind, about = get_args(hint)
    return Declared(field, (get_args(kind) or [kind])[0], getattr(Options(), field), about)


DECLARED = {
    _public(field): _declared(field, hint)
    for field, hint in get_type_hints(Options, include_extras=True).items()
}


def documented(function: F) -> F:
    """Complete a docstring that ends with `Args`, with the options that it takes and does not describe."""
    text = (function.__doc__ or "").rstrip()
    for name, (*_, about) in DECLARED.items():
        if name in (function.__kwdefaults__ or {}) and f" {name}: " not in text:
            text += f"\n        {name}: {about.help}" + (
                f" By default: {about.unless}." if about.unless else ""
            )
    function.__doc__ = text
    return function
