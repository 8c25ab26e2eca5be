"""Recurrent layers, as one `PackedSequence`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from ..batch import Ragged, from_dense, wrap
from ..dispatch import TorchOp, handles, name_of
from ..errors import RaggedError
from ..fallback import across
from ..sizes import each, has_empty
from ..storage import Packed
from .rowwise import is_shared


@handles(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def _recurrent(func: TorchOp, x: Any, initial: Any, *settings: Any) -> Any:
    """Never declines: these kernels trust their caller about shapes, and a trial could crash them."""
    *settings_of_packed, batch_first = settings
    if isinstance(x, Ragged) and x._is_dense() and x._batch != 1 - batch_first:
        return across(func, (x, initial, *settings), {})
    if isinstance(x, Ragged) and not batch_first:
        x = x.transpose(0, 1)
    if not (isinstance(x, Ragged) and x._is_plain() and x._is_uniform([2]) and is_shared(settings)):
        raise RaggedError(f"{name_of(func)} needs a Ragged input with the batch where batch_first says it is")
    if has_empty(x._data.dims):
        raise RaggedError(f"{name_of(func)} needs sequences longer than 0, but the shape is {x.shape}")
    n, dims = x._data.n, x._data.dims
    rows = x._data.pack((0, 1))
    plan = pack_sequence(list(torch.arange(len(rows)).split(list(each(dims[1], n)))), enforce_sorted=False)
    order, by_length, by_item = (
        index.to(rows.device)
        for index in (plan.data, plan.sorted_indices, plan.unsorted_indices)
        if index is not None
    )

    def arranged(state: Tensor | Ragged) -> Tensor:
        return (state.to_dense() if isinstance(state, Ragged) else state).index_select(1, by_length)

    states = [arranged(state) for state in initial] if func is torch.lstm else arranged(initial)
    out, *finals = func(rows.index_select(0, order), plan.batch_sizes, states, *settings_of_packed)
    result = wrap(Packed(out.index_select(0, order.argsort()), n, (1, dims[1], out.shape[1]), (0, 1)), 0)
    return (
        result if batch_first else result.transpose(0, 1),
        *(from_dense(final.index_select(1, by_item), 1, n) for final in finals),
    )
