"""The objects that rank 0 broadcasts, such as a run's name, kept for the capture of another rank."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch


class _NoTensors(pickle.Pickler):
    """A capture's tensors are made up, and may be larger than the machine's memory."""

    def persistent_id(self, obj: Any) -> None:
        if isinstance(obj, torch.Tensor):
            raise pickle.PicklingError


class Messages:
    """`sent` has an entry for each broadcast, which is empty if its objects could not be kept."""

    def __init__(self, received: Sequence[bytes] = ()) -> None:
        self.sent: list[bytes] = []
        self._received = received

    def exchange(self, objects: list[Any]) -> None:
        """A rank that goes on for longer than rank 0 did gets the last message again."""
        kept = b""
        with contextlib.suppress(Exception):  # The rank then goes on with the objects that it has.
            if self._received:
                theirs = pickle.loads(self._received[min(len(self.sent), len(self._received) - 1)])
                if len(theirs) == len(objects):
                    objects[:] = theirs
            else:
                _NoTensors(file := io.BytesIO()).dump(objects)
                kept = file.getvalue()
        self.sent.append(kept)
