"""What the user's code calls its models and optimizers, where it makes them."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

from torchgauge.workloads.scripts.reading import is_users

_MOST_ITEMS = 16


class Variables:
    def __init__(self) -> None:
        self._names: dict[int, list[str]] = {}
        self._meanings: defaultdict[str, set[int]] = defaultdict(set)

    def note(self, value: object) -> None:
        """Look in the calls under way. The outermost come first, since a helper has names of its own."""
        if id(value) in self._names:
            return
        frames = [
            each for each, _ in traceback.walk_stack(sys._getframe()) if is_users(each.f_code.co_filename)
        ]
        names = [name for frame in reversed(frames) for name, each in _reachable(frame) if each is value]
        self._names[id(value)] = names
        for name in names:
            self._meanings[name].add(id(value))

    def of(self, value: object) -> str:
        """Empty if it has no name to itself, as when only a loop's variable holds it."""
        return next((name for name in self._names.get(id(value), ()) if len(self._meanings[name]) == 1), "")


def _reachable(frame: FrameType) -> Iterator[tuple[str, object]]:
    """What a function took from outside comes before its own variables, which are unknown there."""
    own = dict(frame.f_locals)
    taken = {name: own.pop(name) for name in frame.f_code.co_freevars if name in own}
    for scope in (taken, dict(frame.f_globals), own):
        names = {name: each for name, each in scope.items() if name.isidentifier()}
        owner = names.pop("self", None)
        members = {**getattr(owner, "__dict__", {})}
        members |= getattr(type(owner), "named_children", lambda _: {})(owner)
        names |= {f"self.{name}": each for name, each in members.items() if name.isidentifier()}
        yield from names.items()
        for name, each in names.items():
            if (
                type(each) in (list, tuple, dict)
                and len(each) <= _MOST_ITEMS
                and not name.startswith("self._")
            ):
                items = each.items() if isinstance(each, dict) else enumerate(each)
                yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (int, str))
