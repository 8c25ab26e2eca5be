"""Short cuts that transformers takes for short texts, in a batch that has longer ones too.

There is one for a single token, and one for a text within a sliding window. The branch that the longest text
takes gives the same for the others, so all items can take that.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any

_MASKS = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa")


def general_branch(answers: Sequence[Any], frame: FrameType) -> bool | None:
    """The answer that serves all items, if `frame` is asking whether it may take one of those short cuts."""
    for condition, general in _conditions(frame):
        if getattr(condition, "values", None) == answers:
            return general
    return None


def _conditions(frame: FrameType) -> list[tuple[Any, bool]]:
    # After a graph break the function's name is part of a longer one.
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "transformers.masking_utils" and any(name in function for name in _MASKS):
        # Both answers lead towards a mask that is spelled out.
        names = frame.f_locals
        queries, window = names.get("q_length", names.get("query_length")), names.get("local_attention_size")
        keys = names.get("kv_length", 0)
        windowed = [] if window is None else [(keys >= window, True), (keys < window, False)]
        return [(queries == 1, False), *windowed]
    if module == "transformers.integrations.sdpa_attention" and "sdpa_attention_forward" in function:
        names = frame.f_locals
        queries, keys = (names[name].shape[2] for name in ("query", "key"))
        # A causal call would hide cached keys from a single query.
        sees_all = names.get("is_causal") is False or names.get("attention_mask") is not None
        if sees_all or (queries == keys) is True:
            return [(queries == 1, False), (queries > 1, True)]
    return []
