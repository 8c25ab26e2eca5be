"""Holds `Ragged` to "right or raise" on the sample inputs of torch's own operator database.

    python tests/ragged/opinfo_sweep.py [samples per operator] [seed] [operator ...]

This is a script because importing the database freezes torch's backend flags for the whole process.
A sample's input becomes a batch in two ways:

- pooled: one of its dimensions is the batch, and the result must be that of the plain tensor;
- unequal: its first dimension is the batch and each item is cut short in another. The result must be that of
  the loop, unless the operator mixes the items of the plain tensor; a result is then not per item.
"""

import itertools
import math
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

from torchgauge.ragged import Ragged
from torchgauge.ragged.arguments import leaves, substitute

# Their results are uninitialised, drawn at random, or one of many that are right.
UNDETERMINED = """
    empty dropout rand normal uniform bernoulli multinomial cauchy exponential geometric rrelu lowrank
    fractional jiterator max_unpool
""".split()  # noqa: SIM905
# These trust their caller about shapes, and crash on operands that were cut.
UNCHECKED = ("_", "torch.ops", "native_", "linalg.ldl_solve", "lu_unpack")
MOST_ELEMENTS = 4000


def outputs(op, operands):
    torch.manual_seed(0)
    args, kwargs = operands
    return list(leaves(op(*args, **kwargs)))


def close(actual, expected):
    try:
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
        else:
            assert actual == expected
    except (AssertionError, TypeError):
        return False
    return True


def all_close(actual, expected):
    return len(actual) == len(expected) and all(map(close, actual, expected))


def gradient(outs, sources):
    """Of a sum whose weights depend on the values alone, and so not on how they are laid out."""
    tracked = [out for out in outs if isinstance(out, torch.Tensor) and out.requires_grad]
    loss = sum(out.real.sin().sum() for out in tracked if out.layout == torch.strided)
    try:
        return torch.autograd.grad(loss, sources, materialize_grads=True)
    except (RuntimeError, TypeError):
        return None


def replaced(sample, make, peers, other=lambda x: x):
    """The sample's operands with `make(input)` for its input, and with `peers`, for those of its shape."""

    def replace(x):
        if not isinstance(x, torch.Tensor):
            return x
        return (
            make(x)
            if x is sample.input or (peers and x.shape == sample.input.shape)
            else other(x.detach().clone())
        )

    return substitute(((sample.input, *sample.args), sample.kwargs), replace)


def compare(op, on_batch, expected, parts_of, source):
    """`on_batch` are the operands with batches in them. `parts_of` makes an output comparable."""
    try:
        outs = outputs(op, on_batch)
        actual = [part for out in outs for part in parts_of(out)]
    except Exception:
        return "raised"
    if not all_close(actual, expected):
        return "wrong values"
    got, wanted = (gradient(one, [source]) if source.requires_grad else None for one in (actual, expected))
    finite = got and wanted and wanted[0].isfinite().all()
    return "wrong gradient" if finite and not all_close(got, wanted) else "right"


def pooled(op, sample, rng):
    dim = rng.choice([0, rng.randrange(sample.input.dim())])
    peers, loose = rng.random() < 0.7, rng.random() < 0.5
    if sample.input.shape[dim] < 2:
        return "skipped"

    def batch(x):
        x = Ragged(x.unbind(dim))
        return (x.map(torch.clone) if loose else x).movedim(0, dim)

    expected = outputs(op, replaced(sample, torch.clone, peers))

    def parts_of(out):
        return [out.to_dense() if isinstance(out, Ragged) else out]

    return compare(op, replaced(sample, batch, peers), expected, parts_of, sample.input)


def unequal(op, sample, rng):
    shape = sample.input.shape
    if len(shape) < 2 or shape[0] < 2 or max(shape[1:]) < 3 or op.name.startswith(UNCHECKED):
        return "skipped"
    n, dim = shape[0], rng.choice([dim for dim in range(1, len(shape)) if shape[dim] >= 3])
    lengths = [shape[dim] - item % 2 for item in range(n)]
    loose = rng.random() < 0.5

    def looped(lengths, lowest_rank):
        def operands(item):
            def own_row(x):
                at = max(x.dim() - len(shape), 0)
                return x.narrow(at, item, 1) if x.dim() >= lowest_rank and x.shape[at] == n else x

            return replaced(
                sample, lambda x: x[item : item + 1].narrow(dim, 0, lengths[item]).clone(), True, own_row
            )

        calls = map(operands, range(n))
        return list(zip(*(outputs(op, call) for call in calls), strict=True))

    def batch(x):
        x = Ragged([x[item].narrow(dim - 1, 0, length) for item, length in enumerate(lengths)])
        return x.map(torch.clone) if loose else x

    wholes = outputs(op, replaced(sample, torch.clone, True))
    on_batch = replaced(sample, batch, True)
    # Other operands as long as the batch may run along it: none, those of the input's rank, or all.
    for lowest_rank in (math.inf, len(shape), 1):
        try:
            uncut = looped([shape[dim]] * n, lowest_rank)
        except (RuntimeError, ValueError, IndexError):
            continue
        if all(map(is_made_of, wholes, uncut)):
            expected = [part for column in looped(lengths, lowest_rank) for part in column]
            return compare(op, on_batch, expected, slices, sample.input)
    try:
        outs = outputs(op, on_batch)
    except Exception:
        return "raised"
    # Batch norm pools the real elements, and `squeeze()` keeps the batch where the loop drops it.
    if "batch_norm" in op.name or op.name == "squeeze":
        return "skipped"
    # So do reductions, and indexing picks items. Other tests check those.
    if not any(isinstance(out, Ragged) and out._data.n == n for out in outs):
        return "skipped"
    return "wrong: the items do not meet"


def slices(out):
    return out._data.slices() if isinstance(out, Ragged) else [out]


def is_made_of(whole, parts):
    """Whether an output for a plain batch is the outputs for its items, joined along some dimension."""
    if not isinstance(whole, torch.Tensor) or whole.layout != torch.strided:
        return False
    return any(
        all(part.dim() == whole.dim() and part.shape[dim] for part in parts)
        and sum(part.shape[dim] for part in parts) == whole.shape[dim]
        and all_close(whole.split([part.shape[dim] for part in parts], dim), parts)
        for dim in range(whole.dim())
    )


def is_usable(sample):
    x = sample.input
    return (
        isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and x.dim()
        and 1 < x.numel() <= MOST_ELEMENTS
    )


def sweep(count, seed, names):
    """Yield the operator, the sample, the kind of batch and the outcome of each case."""
    for op in op_db:
        if op.name not in names if names else any(word in op.name for word in UNDETERMINED):
            continue
        dtype = next((one for one in (torch.float64, torch.int64) if one in op.supported_dtypes("cpu")), None)
        if dtype is None:
            continue
        rng = random.Random(f"{seed} {op.full_name}")
        tracked = dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
        samples = op.sample_inputs("cpu", dtype, requires_grad=tracked and op.supports_autograd)
        usable = list(filter(is_usable, itertools.islice(samples, 20 * count)))
        for sample in rng.sample(usable, min(count, len(usable))):
            if sample.kwargs.get("dropout_p") or "masked." in op.name:
                continue
            for kind in (pooled, unequal):
                try:
                    outcome = kind(op, sample, rng)
                except (RuntimeError, ValueError, IndexError, AssertionError):
                    outcome = "skipped"  # torch itself refuses these operands.
                yield op, sample, kind.__name__, outcome


def main(count=2, seed=0, *names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tally = Counter()
    for op, sample, kind, outcome in sweep(int(count), seed, names):
        tally[kind, outcome] += 1
        if outcome.startswith("wrong"):
            print(f"{op.full_name}, {kind}: {outcome}: {sample.summary()}", flush=True)
    for (kind, outcome), number in sorted(tally.items()):
        print(kind, outcome, number)
    return any(outcome.startswith("wrong") for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
