"""`report`: a result in another format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torchgauge.errors import InputError
from torchgauge.records.atomic import check_writable, write_atomically
from torchgauge.records.base import Record
from torchgauge.records.files import load
from torchgauge.reports import encode

PathLike = str | os.PathLike[str]


def report(
    result: Record | PathLike,
    *,
    html: PathLike | None = None,
    markdown: PathLike | None = None,
    csv: PathLike | None = None,
) -> Record:
    """Open a saved result, or take a record, write it in the formats that have a path, and return it.

    Args:
        result: What another function returned, or a file saved with `--json` or `record.save`.
        html: Where to write a report with charts, as one file that opens offline.
        markdown: Where to write a summary for a pull request.
        csv: Where to write the main table.
    """
    if not isinstance(result, Record | str | os.PathLike):
        raise InputError(f"report takes a record or the path of a saved one, not a {type(result).__name__}")
    given = {"html": html, "markdown": markdown, "csv": csv}
    paths = {name: path for name, path in given.items() if path is not None}
    taken = {} if isinstance(result, Record) else {os.path.realpath(result): "the saved result"}
    for name, path in paths.items():
        if (place := os.path.realpath(path)) in taken:
            raise InputError(
                f"{name}={os.fspath(path)!r} would overwrite {taken[place]}; choose another path"
            )
        taken[place] = f"the {name} report"
        check_writable(path)

    if isinstance(result, Record):
        record, files = result, [encode(result, name) for name in paths]
    else:
        record = load(result)
        with blaming_damage(os.fspath(result), record):
            str(record)  # Damage shows here, and not later when a notebook displays the record.
            files = [encode(record, name) for name in paths]
    for path, data in zip(paths.values(), files, strict=True):
        write_atomically(path, data)
    return record


@contextmanager
def blaming_damage(name: str, record: Record) -> Iterator[None]:
    """A file can pass `load` and still contradict itself in more ways than a list of checks could name."""
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise InputError(
            f"{name} is a damaged {record.kind} result: its parts do not fit together ({cause}); "
            "run the command that made it again"
        ) from error
