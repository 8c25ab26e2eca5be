"""The folder for workers' outputs and traces. A full disk there is not the workload's fault."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from torchgauge.errors import is_disk_full, no_scratch

_PROBE_BYTES = 2**16


def make_scratch() -> Path:
    folder = "the temporary folder"
    try:
        folder = tempfile.gettempdir()
        check_room(Path(folder))
        return Path(tempfile.mkdtemp(prefix="torchgauge-"))
    except OSError as error:
        raise no_scratch(folder, error) from None


def check_room(folder: Path) -> None:
    """Raise if the folder's disk is full. Not every writer says so: the profiler leaves half a trace."""
    try:
        # Free space proves room cheaply. Its lack proves nothing, since some users may go beyond it.
        with suppress(OSError):
            if shutil.disk_usage(folder).free >= _PROBE_BYTES:
                return
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        if is_disk_full(error):
            raise no_scratch(tempfile.gettempdir(), error) from None
