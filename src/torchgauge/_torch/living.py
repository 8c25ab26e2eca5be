"""Finding the objects of a class that exist in this process."""

import gc
from itertools import compress
from typing import Any


def alive(kind: type) -> list[Any]:
    """A notebook holds millions of objects, so the scan stays in C.

    It goes by `type`, since `isinstance` asks proxies for their class, and some of those warn or raise.
    """
    kinds, new = {kind}, [kind]
    while new:
        found: set[type] = set(type.__subclasses__(new.pop())) - kinds
        kinds |= found
        new += found
    objects = gc.get_objects()
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))
