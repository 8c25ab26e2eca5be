"""The error that torchgauge raises for anything the user can put right."""

import difflib
import errno
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input. The message says what happened and what to do; the command exits with 2."""


class MachineError(InputError):
    """This machine cannot do the work, though another might."""


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a write ran into the end of a disk, of a quota, or of the limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def no_scratch(folder: object, error: BaseException) -> MachineError:
    return MachineError(
        f"cannot write scratch files in {folder}: {getattr(error, 'strerror', None) or error}; "
        "free some space, or set TMPDIR to another folder"
    )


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
