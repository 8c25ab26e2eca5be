"""The fork server: imports torch once, forks workers from it, and outlives none of them.

It never runs a tensor operation or touches an accelerator, since thread pools and device contexts do
not survive a fork. Only Linux forks safely after importing torch; elsewhere each worker starts afresh.
"""

import ctypes
import gc
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from torchgauge.workers import serving

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_DRIVER_FILES, _PATIENCE_S = ("/dev/nvidia", "/dev/kfd", "/dev/dri"), 60


class _Server:
    def __init__(self, channel: int, scratch: str, forks: bool) -> None:
        self.control = Connection(channel)
        self.socket = socket.socket(fileno=os.dup(channel))
        self.scratch: str | None = scratch
        self.forks = forks
        self.workers: set[int] = set()

    def run(self) -> NoReturn:
        # A worker that is suspended or stuck cannot notice that the parent has gone, so this process does.
        signal.signal(signal.SIGTERM, self.end)
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        _prctl(_SET_CHILD_SUBREAPER, 1)
        try:
            while True:
                action, arguments = self.control.recv()
                self.control.send(getattr(self, action)(*arguments))
        finally:
            self.end()

    def preload(self, modules: list[str], chores: list[str]) -> float | None:
        """The seconds that the chores took, or None if forks cannot share what this left behind."""
        if not self.forks:
            return 0.0
        before, threads = _unshareable(), threading.active_count()
        gc.disable()  # collecting while importing takes time, and frees little
        # Importing the compiler asks whether there is a GPU. Asking NVML leaves the CUDA driver unstarted.
        with _variable("PYTORCH_NVML_BASED_CUDA_CHECK", "1"):
            for name in modules:
                with suppress(Exception, SystemExit):  # the worker that needs it will report the error
                    import_module(name)
            began = time.perf_counter()
            for name in chores:
                with suppress(Exception):
                    import_module("torchgauge._torch.chores").do(name)
            chores_s = time.perf_counter() - began
        gc.freeze()  # a collection in a worker would otherwise copy every page of these modules
        gc.enable()
        left = _unshareable()
        if left <= before:
            return chores_s
        # A driver's own files and threads do no harm, provided that a fork can still use the device.
        driver = any(name.startswith(_DRIVER_FILES) for name in left - before)
        return chores_s if driver and threading.active_count() == threads and _in_fork(_use_gpu) else None

    def keep_scratch(self) -> None:
        self.scratch = None

    def start(self, output: str, stacks: str) -> int:
        self.control.send("ready for the socket")
        _, (channel,), _, _ = socket.recv_fds(self.socket, 1, 1)
        if pid := os.fork():
            os.close(channel)
            with suppress(OSError):
                os.setpgid(pid, pid)
            self.workers.add(pid)
            return pid
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setpgid(0, 0)
            _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            self.control.close()
            self.socket.close()
            if self.forks:
                serving.serve(channel, output, stacks)
            os.set_inheritable(channel, True)
            python = sys.executable
            os.execv(python, [python, "-P", "-m", serving.__name__, str(channel), output, stacks])
        finally:
            os._exit(1)

    def kill(self, pid: int) -> list[int]:
        """Kill a worker with everything that it started. Gives the ids of the latter."""
        started = _kill_descendants(pid)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        return started

    def reap(self, pid: int) -> int:
        """A killed worker's exit code."""
        self.workers.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def end(self, *_: Any) -> NoReturn:
        for pid in list(self.workers):
            self.kill(pid)
        _kill_descendants(os.getpid())
        with suppress(ChildProcessError):
            while True:
                os.wait()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
        os._exit(0)


def _unshareable() -> set[str]:
    # OpenBLAS starts threads on import, but ends them before a fork and starts them again when needed.
    _in_fork(int)
    files = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.add(os.readlink(f"/proc/self/fd/{number}"))
    return {*os.listdir("/proc/self/task"), *files} - {os.devnull, "/dev/urandom"}


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    earlier, os.environ[name] = os.environ.get(name), value
    yield
    os.environ.pop(name, None)
    os.environ.update({} if earlier is None else {name: earlier})


def _in_fork(function: Callable[[], object]) -> bool:
    """Whether it returns, in a child process."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.alarm(_PATIENCE_S)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]


def _use_gpu() -> None:
    import_module("torchgauge.workers.machine").use_gpu()


def _kill_descendants(pid: int) -> list[int]:
    killed = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
                killed.append(child.pid)
    return killed


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


if __name__ == "__main__":
    _Server(int(sys.argv[1]), sys.argv[2], forks=sys.argv[3] == "fork").run()
