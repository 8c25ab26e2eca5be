"""Keeping a script that runs out of steps from its later work, and its checkpoints from being overwritten.

Nothing says that a step is the last, so the script does leave its loop. It is stopped at the first thing that
it then does to the world outside.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchgauge._torch import profiler
from torchgauge.workloads.scripts import reading
from torchgauge.workloads.scripts.reading import Instruction
from torchgauge.workloads.scripts.sparing import Sparing

_ACTIONS = frozenset((
    "open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.truncate",
    "shutil.rmtree", "os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "socket.connect",
    "sqlite3.connect", "builtins.input",
))  # fmt: skip
_NOT_THE_SCRIPTS = ("/dev/", "/proc/", "__pycache__", "torchinductor")
# By module: what writes a checkpoint. The first ones do so in C, where no audit hook sees it.
_SAVERS = {
    "torch": ("save",),
    "torch.jit": ("save", "ScriptModule.save", "RecursiveScriptModule.save"),
    "safetensors.torch": ("serialize_file",),
    "torch.distributed.checkpoint": ("save",),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model"),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state",),
    "lightning.pytorch.callbacks.model_checkpoint": ("ModelCheckpoint._remove_checkpoint",),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.callbacks.model_checkpoint": ("ModelCheckpoint._remove_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
}
_MOST_STACKS = 16


class Guard:
    """From the first `stepped` on, checkpoints are skipped, and `stop` is called before any later work."""

    from_the_start = False
    """Whether checkpoints are skipped as soon as a model has run."""

    def __init__(self, is_running: Callable[[], bool], stop: Callable[[], None]) -> None:
        self.saves_skipped = 0
        self.last: list[Instruction] = []
        """The stack at the end of the last step."""
        self._is_running, self._stop, self._busy = is_running, stop, False
        self._stacks: list[list[Instruction]] = []
        self._loops: list[tuple[Any, range] | None] = []
        self._sparing = Sparing(self._skips)

    def model_ran(self) -> None:
        if self.from_the_start:
            self._skip_saves()

    def stepped(self) -> None:
        if not self._stacks:
            self._install()
        if (now := reading.stack()) != self.last:
            self.last = now
            if now not in self._stacks and len(self._stacks) < _MOST_STACKS:
                self._stacks.append(now)

    def _install(self) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _ACTIONS and self._is_running() and _matters(event, arguments):
                self._stop_if_over()

        with suppress(ImportError):  # a script may import it only when it first saves
            importlib.import_module("safetensors.torch")
        self._sparing.install()
        for each in (audit, open, os.remove):
            profiler.hide_from_compiler(each, with_callees=True)
        sys.addaudithook(audit)
        self._skip_saves()

    def _skip_saves(self) -> None:
        users = [vars(each) for each in reading.users_modules()]
        for module, names in _SAVERS.items():
            for *way, name in (each.split(".") for each in names):
                with suppress(KeyError, AttributeError):
                    owner = functools.reduce(getattr, way, sys.modules[module])
                    setattr(owner, name, skip := self._skipping(save := getattr(owner, name)))
                    for variables in users:  # after `from torch import save`
                        variables.update({alias: skip for alias, each in variables.items() if each is save})

    def _skipping(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def skip(*args: Any, **kwargs: Any) -> Any:
            # Pickling a tensor saves it to a buffer.
            places = (*args[1:2], kwargs.get("f"), kwargs.get("filename"))
            if any(hasattr(each, "write") for each in places) or not self._skips():
                return save(*args, **kwargs)
            self._sparing.not_written(*places)
            return None

        return skip

    def _skips(self) -> bool:
        if not self._is_running():
            return False
        self._stop_if_over()
        self.saves_skipped += 1
        return True

    def _stop_if_over(self) -> None:
        if self._busy:
            return
        self._busy = True
        try:
            over = self._is_over(reading.stack())
        finally:
            self._busy = False
        if over:
            self._stop()

    def _is_over(self, now: list[Instruction]) -> bool:
        """Whether the loops that made steps have been left, with no call to come that made one."""
        self._loops += map(_driving_loop, self._stacks[len(self._loops) :])
        loops = [each for each in self._loops if each]
        if any(at.code is code and at.line in lines for code, lines in loops for at in now):
            return False
        stepping = {
            reading.called_at(at) for each in self._stacks for at in each if reading.is_users(at.file)
        }
        return bool(loops) and stepping.isdisjoint(reading.calls_to_come(now, surely=False))


def _matters(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open" and (isinstance(arguments[0], int) or not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return False
    return not any(part in str(arguments[0]) for part in _NOT_THE_SCRIPTS)


def _driving_loop(stack: list[Instruction]) -> tuple[Any, range] | None:
    """The user's outermost loop, or else that of the library which the user's code called last."""
    users = [at for at in stack if reading.is_users(at.file)]
    called = stack[: stack.index(users[0])] if users else []
    for at in (*reversed(users), *reversed(called), *reversed(stack)):
        if lines := reading.loop_around(at):
            return at.code, lines
    return None
