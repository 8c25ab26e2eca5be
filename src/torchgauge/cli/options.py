"""The options of the commands that run a workload."""

import json
import math
from collections.abc import Callable

import click

from torchgauge.errors import InputError
from torchgauge.records.base import Label
from torchgauge.records.options import DECLARED, About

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
    """TARGET, `--set`, `--preset`, `--threads`, `--timeout` and `--strict`, named as in the Python API."""
    options: list[Callable[[Command], Command]] = [
        click.argument("target"),
        click.option(
            "--set",
            "set",
            multiple=True,
            metavar="AXIS=V1,V2",
            callback=lambda _context, _option, given: parse_settings(given),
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
    for option in reversed(options):
        command = option(command)
    return command


def parse_settings(given: tuple[str, ...]) -> dict[str, list[Label]]:
    """`("batch=1,8", "mode=eager")` as labels by axis. Repeating an axis adds to its values."""
    chosen: dict[str, list[Label]] = {}
    for setting in given:
        axis, _, text = setting.partition("=")
        values = _split(text)
        if not axis.strip() or not all(values):
            raise InputError(f"--set takes AXIS=VALUE or AXIS=V1,V2, not {setting!r}")
        chosen.setdefault(axis.strip(), []).extend(map(_scalar, values))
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
