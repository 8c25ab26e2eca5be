"""A lock that keeps calibrations, and the points of a cluster, from timing on one machine at once."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchgauge.errors import MachineError


@contextmanager
def machine_to_ourselves(waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`waiting` is called if another process or thread has the lock. The kernel frees a dead holder's."""
    import fcntl

    # Batch schedulers give each job its own TMPDIR, which would give each its own lock.
    path = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir(), "torchgauge-timing.lock")
    try:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o644)  # whatever the umask, since other users' workers queue on it too
        file = path.open("rb")
    except OSError as error:
        raise MachineError(f"cannot open the lock file {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
