"""What a capture does for a script, which loads real data and real weights."""

import contextlib
import functools
import mmap
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchgauge._torch import stepping
from torchgauge._torch.fakes import unwatched
from torchgauge.estimates.capture.operators import Operators
from torchgauge.records.findings import Finding
from torchgauge.workloads import Step
from torchgauge.workloads.scripts.guarding import Guard
from torchgauge.workloads.scripts.running import ScriptRun
from torchgauge.workloads.sources import Case

# Without this, Linux refuses a private mapping that is larger than its memory. Python names it from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


@contextlib.contextmanager
def lightly(case: Case) -> Iterator[None]:
    """Checkpoints are mapped, so that only the pages which are read take memory.

    None is written, since a capture's values are made up. Loaders have no workers, whose batches would arrive
    out of the capture's sight.
    """
    if not case.source.script:
        yield
        return
    stepping.load_in_this_process(_unlogged)
    load, save, unsaved = torch.load, torch.save, dict[str, Any]()

    @functools.wraps(save)
    def keep(obj: Any, f: Any, *args: Any, **options: Any) -> None:
        """A cache that the script reads back at once must be there."""
        if not isinstance(f, str | os.PathLike):
            return save(obj, f, *args, **options)
        unsaved[os.path.abspath(f)] = obj
        return None

    @functools.wraps(load)
    def load_mapped(f: Any, *args: Any, **options: Any) -> Any:
        path = getattr(f, "name", f) if hasattr(f, "fileno") and not f.tell() else f
        if isinstance(path, str | os.PathLike) and os.path.abspath(path) in unsaved:
            return unsaved[os.path.abspath(path)]
        if isinstance(path, str | os.PathLike) and zipfile.is_zipfile(path):
            f, options["mmap"] = os.fspath(path), True
        return load(f, *args, **options)

    with (
        mock.patch.multiple(torch, load=load_mapped, save=keep),
        mock.patch.object(Guard, "from_the_start", True),
        mock.patch.object(torch.UntypedStorage, "from_file", staticmethod(_mapped), create=True),
    ):
        yield


def about_script(step: Step) -> list[Finding]:
    if not isinstance(step.run, ScriptRun):
        return []
    more = "Its first batches stand for all. Reading files, and what a loader's workers do, is left out."
    return [step.run.facts().finding(more)]


def _unlogged(fetch: Callable[[], Any]) -> Any:
    with contextlib.ExitStack() as stack:
        for mode in stepping.dispatch_modes():
            if isinstance(mode, Operators):
                stack.enter_context(mock.patch.object(mode, "position", None))
        return fetch()


def _mapped(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
    """Never shared, since what a capture writes is made up."""
    with open(filename, "rb") as file, unwatched():
        pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
