"""Counting backward passes without watching them."""

import torch

_own = 0


def passes() -> int:
    """How many backward passes this process has run. The engine numbers them, so we run one and look."""
    global _own
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        x.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))  # type: ignore[attr-defined]
        x.backward()
    _own += 1
    return numbers[0] + 1 - _own
