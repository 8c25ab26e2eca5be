"""The options of the commands that run a workload."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import click

from torchgauge.errors import InputError
from torchgauge.records.base import Label
from torchgauge.records.options import DECLARED, About
from torchgauge.workloads.scripts.planning import as_typed

Command = Callable[..., None]


def declared(*names: str, **own: About) -> Callable[[Command], Command]:
    """The flags of these `Options`. `own` describes those that mean something else to this command."""

    def add(command: Command) -> Command:
        for name in reversed([*names, *own]):
            _, kind, default, about = DECLARED[name]
            text, metavar, unless = own.get(name, about)
            command = click.option(
                f"--{name.replace('_', '-')}",
                type=kind,
                is_flag=kind is bool,
                default=default,
                show_default=kind is not bool and default is not None,
                metavar=metavar,
                help=f"{text}  [default: {unless}]" if unless else text,
            )(command)
        return command

    return add


verbose_option = click.option("--verbose", is_flag=True, help="Show all that the workload prints.")


def target_options(command: Command) -> Command:
    """TARGET, `--set`, `--preset`, `--threads`, `--timeout` and `--strict`, named as in the Python API.

    For `--script`, `target` is the script, and the command also gets `script`, `args` and `step`.
    """

    @functools.wraps(command)
    def with_target(
        target: str | None,
        words: tuple[str, ...],
        script: str | None,
        module: str | None,
        set: tuple[str, ...],
        **options: Any,
    ) -> None:
        words = words if target is None else (target, *words)
        if module is not None and script:
            raise InputError("give a script's file or -m MODULE, not both")
        if module is not None or script:
            words = (script or f"-m {module}", *words)
        if is_script := script is not None or module is not None:
            options |= {"script": True, "args": words[1:]}
        elif words[1:] and "resume" in options:
            options["saved"] = words[1:]
        elif words[1:]:
            raise InputError(
                f"got {words[1]!r} after the target; list values as --set axis=1,2, "
                "or add --script to run a script with arguments"
            )
        options = {name: value for name, value in options.items() if name != "step" or value is not None}
        command(target=words[0], set=parse_settings(set, "--set", is_script), **options)

    options: list[Callable[[Command], Command]] = [
        click.argument("target", required=False, metavar="TARGET | --script FILE", callback=_or_script),
        click.argument("words", nargs=-1, metavar="[-- ARGUMENTS]"),
        click.option(
            "--script",
            is_flag=False,
            flag_value="",
            is_eager=True,
            metavar="FILE",
            help="Run this script as it is, and find its steps. What follows -- is the script's.",
        ),
        click.option(
            "-m",
            "module",
            is_eager=True,
            metavar="MODULE",
            help="The script is this module, as for python -m.",
        ),
        click.option(
            "--step",
            metavar="NAME",
            help="The script's function or module that makes a step.  [default: the optimizer's step]",
        ),
        click.option(
            "--set",
            "set",
            multiple=True,
            metavar="AXIS=V1,V2",
            help="Choose an axis's values, or select them by label. May be repeated.",
        ),
        declared("preset", "threads"),
        click.option(
            "--timeout",
            type=float,
            default=900.0,
            show_default=True,
            metavar="S",
            help="Fail a case whose setup, or one call of whose step, takes longer.",
        ),
        click.option("--strict", is_flag=True, help="Exit with 1 if any case fails."),
    ]
    made: Command = with_target
    for option in reversed(options):
        made = option(made)
    return made


def _or_script(context: click.Context, _: click.Parameter, target: str | None) -> str | None:
    scripts = (context.params.get(name) for name in ("script", "module"))
    if not (
        target is not None
        or any(isinstance(each, str) and each for each in scripts)
        or context.resilient_parsing
    ):
        raise click.MissingParameter(
            "Give it, or --script FILE.", param_hint="'TARGET'", param_type="argument"
        )
    return target


def running_options(command: Command) -> Command:
    """`--vary`, `--refs`, `--fail-above` and `--ranks`."""
    refs = click.option(
        "--refs",
        metavar="A,B",
        help="Compare git revisions; . is the working tree. The first is the baseline.",
    )
    gate = click.option(
        "--fail-above",
        type=float,
        metavar="PERCENT",
        help="Exit with 1 if a later revision is slower by more.",
    )
    ranks = click.option(
        "--ranks",
        type=int,
        metavar="N",
        help="Run the step in N processes, as torchrun would. The slowest counts.",
    )
    return _vary_option(refs(gate(ranks(command))))


_vary_option = click.option(
    "--vary",
    multiple=True,
    metavar="NAME=V1,V2",
    callback=lambda _context, _option, given: parse_settings(given, "--vary", as_text=True),
    help="Compare values for {NAME} in a script's arguments. The first is the baseline.",
)


def parse_settings(
    given: tuple[str, ...], flag: str = "--set", as_text: bool = False
) -> dict[str, list[Label]]:
    """`("batch=1,8", "mode=eager")` as labels by axis. Repeating an axis adds to its values.

    `as_text` is for a script, which must get each value as it was typed.
    """
    chosen: dict[str, list[Label]] = {}
    for setting in given:
        axis, _, text = setting.partition("=")
        values = _split(text)
        if not axis.strip() or not (any if as_text else all)(values):
            raise InputError(f"{flag} takes AXIS=VALUE or AXIS=V1,V2, not {setting!r}")
        chosen.setdefault(axis.strip(), []).extend(map(as_typed if as_text else _scalar, values))
    return chosen


def _split(text: str) -> list[str]:
    """Split at commas outside quotes and brackets, which labels such as `compile(a=1, b=2)` contain."""
    values, depth, quoted = [""], 0, False
    for character in text:
        if character == '"':
            quoted = not quoted
        elif not quoted:
            depth += (character in "([{") - (character in ")]}")
        if character == "," and depth <= 0 and not quoted:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def _scalar(text: str) -> Label:
    # Python's spellings count too: as text, "False" would be true.
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        value = json.loads(spelled)
    except (ValueError, RecursionError):
        return text
    unusable = isinstance(value, list | dict) or (isinstance(value, float) and not math.isfinite(value))
    return text if unusable else value
