"""The parent's handle on the fork server (`workers.server`)."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from torchgauge.errors import InputError


class Inheritance(NamedTuple):
    """Modules for the server to import, and chores of the compiler for it to do."""

    modules: tuple[str, ...] = ()
    chores: tuple[str, ...] = ()


class ForkServer:
    """Starts the server. It removes `scratch` when it ends, since we may have been killed."""

    def __init__(self, scratch: Path, variables: Mapping[str, str | None], forks: bool) -> None:
        self._socket, theirs = _socket_pair()
        self._lock = threading.RLock()
        self._control = Connection(os.dup(self._socket.fileno()))
        settings = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
        # The server must import this very package, even where only our caller's sys.path leads to it.
        if "site-packages" not in (package_root := Path(__file__).parents[2]).parts:
            search = [str(package_root), settings.get("PYTHONPATH")]
            settings["PYTHONPATH"] = os.pathsep.join(filter(None, search))
        arguments = [str(theirs.fileno()), str(scratch), "fork" if forks else "spawn"]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "torchgauge.workers.server", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=settings,
                start_new_session=True,  # Ctrl-C reaches only us, and we decide what is kept
            )

    def ask(self, action: str, *arguments: Any) -> Any:
        try:
            with self._lock:
                self._control.send((action, arguments))
                return self._control.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise InputError(
                f"the process that imports torch for the workers ended with status {status}"
            ) from None

    def fork(self, output: Path, stacks: Path) -> tuple[int, Connection]:
        """A new worker's process id, and our end of its socket."""
        ours, theirs = _socket_pair()
        with theirs, self._lock:
            self.ask("start", str(output), str(stacks))
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            return self._control.recv(), Connection(ours.detach())

    def close(self) -> None:
        self._process.terminate()
        self._control.close()
        self._socket.close()
        self._process.wait()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever default timeout the calling program has set
    return pair
