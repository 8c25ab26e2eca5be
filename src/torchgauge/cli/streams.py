"""Standard output and error that never interrupt a command, whether their reader leaves or a disk fills."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


class Outlet(io.RawIOBase):
    """Passes bytes on until that fails. It then keeps the `error`, and drops the rest."""

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink
        self.error: OSError | None = None

    def write(self, data: Any) -> int | None:
        if self.error is None:
            try:
                return self._sink.write(data)
            except OSError as error:
                self.error = error
        return len(data)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._sink.isatty()

    def fileno(self) -> int:
        return self._sink.fileno()


@contextmanager
def guarded(name: str) -> Iterator[Outlet]:
    """Send `sys.stdout` or `sys.stderr` through an outlet."""
    stream = getattr(sys, name)
    if stream is None:  # the shell has closed it
        outlet, encoding = Outlet(io.BytesIO()), "utf-8"
    elif hasattr(stream, "buffer"):
        stream.flush()
        # Python's own buffer is passed by, since it would try the failed bytes again at exit.
        outlet, encoding = Outlet(getattr(stream.buffer, "raw", stream.buffer)), stream.encoding
    else:  # a notebook, or a caller that collects the text
        yield Outlet(io.BytesIO())
        return
    errors = getattr(stream, "errors", "replace")
    with io.TextIOWrapper(io.BufferedWriter(outlet), encoding, errors, line_buffering=True) as text:
        setattr(sys, name, text)
        try:
            yield outlet
        finally:
            setattr(sys, name, stream)
