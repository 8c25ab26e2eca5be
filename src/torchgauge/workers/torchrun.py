"""Whether this process is one of several that torchrun started."""

import os
from typing import NamedTuple


class RankPlace(NamedTuple):
    rank: int
    ranks: int


def place() -> RankPlace | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    return RankPlace(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
