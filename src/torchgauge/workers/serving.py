"""A worker's main loop: run what the parent asks, and turn whatever goes wrong into a reply."""

import faulthandler
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from torchgauge.errors import InputError, is_disk_full, no_scratch
from torchgauge.records.failures import describe
from torchgauge.workloads import Skip
from torchgauge.workloads.scripts.facts import ScriptEnded

_dump: int | None = None


def beat() -> None:
    """Tell the parent that a long request is getting on, so that its timeout starts again."""
    if _dump is not None:
        os.utime(_dump)


def serve(channel: int, output: str, stacks: str) -> NoReturn:
    """Answer requests on the socket `channel` until it closes.

    Replies have their own socket, so nothing that a workload prints can reach them. `output` takes
    what is printed, and `stacks` the Python stack after a crash or on SIGUSR1.
    """
    global _dump
    os.set_inheritable(channel, False)
    log = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    with suppress(OSError):  # when memory runs out, the kernel should pick a worker and not the parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    _dump = os.open(stacks, os.O_WRONLY)
    dump_stacks()
    answer(Connection(channel), str(Path(output).parent))


def dump_stacks() -> None:
    """Have a crash, or SIGUSR1, write the Python stack where the parent looks for it."""
    if _dump is not None:
        faulthandler.enable(_dump, all_threads=False)
        faulthandler.register(signal.SIGUSR1, _dump, all_threads=False)


def answer(connection: Connection, scratch: str) -> NoReturn:
    hosted, pid = None, os.getpid()
    while True:
        try:
            action, name, args, kwargs = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        reply: tuple[str, Any]
        try:
            value = (getattr(hosted, name) if action == "ask" else name.find())(*args, **kwargs)
            if action == "host":
                hosted, value = value, None
            reply = "value", value
        except Skip as skip:
            reply = "skip", str(skip)
        except ScriptEnded as ending:
            reply = "ended", (str(ending), ending.steps)
        except InputError as error:
            reply = "input", str(error)
        except BaseException as error:
            if is_disk_full(error) and _raised_by_us(error):
                reply = "machine", str(no_scratch(Path(scratch).parent, error))
            else:
                reply = "failure", describe(error)
            traceback.clear_frames(error.__traceback__)
        if os.getpid() != pid:  # a child that the workload forked has run off the end of its code
            os._exit(0)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        connection.send(reply)


def _raised_by_us(error: BaseException) -> bool:
    """Whether the last frame outside the standard library is ours, and not the workload's."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    return [name for name in packages if name not in sys.stdlib_module_names][-1:] == ["torchgauge"]


if __name__ == "__main__":
    # `beat` is called in the module of this name, which `__main__` is not.
    import_module("torchgauge.workers.serving").serve(int(sys.argv[1]), *sys.argv[2:])
