"""The compiler's own account of what it compiled, when, and why."""

import re
import sys
from types import CodeType
from typing import NamedTuple

import torch

_LONGEST_REASON = 160


class Compilation(NamedTuple):
    """One attempt at one function. `reason` is empty for its first. If it `gave_up`, no more were made."""

    function: str
    file: str
    line: int
    started_s: float
    seconds: float
    reason: str
    gave_up: bool


def compilations() -> list[Compilation]:
    """The latest ones, in order; torch keeps 64."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    found: dict[str, Compilation] = {}
    for each in read():
        seconds = (each.duration_us or 0) / 1e6
        if earlier := found.get(key := str(each.compile_id)):  # its backward graph, compiled on first use
            found[key] = earlier._replace(seconds=earlier.seconds + seconds)
        elif each.co_name:
            place = each.co_name, each.co_filename or "", each.co_firstlineno or 0
            gave_up = _limit_was_hit() and (each.cache_size or 0) + 1 >= torch._dynamo.config.recompile_limit
            started_s = (each.start_time_us or 0) / 1e6
            found[key] = Compilation(*place, started_s, seconds, _gist(each.recompile_reason or ""), gave_up)
    return list(found.values())


def is_entry(code: CodeType) -> bool:
    """Whether this is the wrapper that `torch.compile` puts around a function or a module."""
    return code.co_name == "compile_wrapper"


def _limit_was_hit() -> bool:
    refusals = torch._dynamo.utils.counters["unimplemented"]
    return any(re.search(r"(?i)recompile.limit", each) for each in refusals)


def _gist(reason: str) -> str:
    """A guard's text, without its number and without the comment that quotes the user's paths."""
    text = re.sub(r"^\d+/\d+: ", "", reason.strip().partition("\n")[0]).partition("#")[0]
    return text.strip(" .")[:_LONGEST_REASON]
