"""The error that torchgauge raises for anything the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input. The message says what happened and what to do; the command exits with 2."""


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """An error for a name that is not among `known`, which offers the nearest or else all of them."""
    names = [str(each) for each in known]
    if near := difflib.get_close_matches(str(name), names, n=3):
        hint = f"did you mean {' or '.join(near)}?"
    elif names:
        hint = f"choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}"
    else:
        hint = "there are none"
    return InputError(f"unknown {what} {name!r}: {hint}")
