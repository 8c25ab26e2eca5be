"""Our logs of the H100 steps against the operators that the profiler recorded there.

`python benchmarks/h100_operators.py [-v] [PATTERN ...]` prints two shares for each eager step: of the
kernels' time, what our log lacks; and of our log's bytes, what the GPU never moved.
"""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Iterator

from h100_runs import Row, log_of, operators_of, rows

from torchgauge.operators.formulas import work_of
from torchgauge.operators.formulas.calls import short_name
from torchgauge.operators.formulas.layouts import staged
from torchgauge.operators.work import Work
from torchgauge.records.oplog import Call, TensorSpec, item_bytes

# A family of kernels, and the elements and the bytes per element of the largest operand.
Key = tuple[str, int, int]

_FAMILIES = {
    name: family
    for family, names in {
        "copy": "clone _to_copy",
        "fill": "zero zeros zeros_like new_zeros ones ones_like new_ones full full_like scalar_tensor",
        "clamp_min": "relu",
        "sub": "rsub",
        "convolution": "cudnn_convolution _conv_depthwise2d",
        "gather": "embedding index_select",
        "cat": "stack",
        "index_put": "_index_put_impl",
        "_embedding_bag": "_embedding_bag_forward_only",
        "_embedding_bag_backward": "_embedding_bag_dense_backward",
        "_softmax": "_safe_softmax",
        **{
            f"_scaled_dot_product_{kernel}_attention{suffix}": f"_{kernel}_attention{suffix or '_forward'}"
            for kernel in ("cudnn", "efficient", "flash")
            for suffix in ("", "_backward")
        },
    }.items()
    for name in names.split()
}
_TYPE_BYTES = {
    "float": 4,
    "int": 4,
    "c10::Half": 2,
    "c10::BFloat16": 2,
    "long int": 8,
    "double": 8,
    "bool": 1,
}
# The two sides list different operands for these, so only their names are compared.
_BY_NAME = ("_foreach", "_fused_", "cat", "arange", "gather", "index", "_cudnn_rnn", "_embedding_bag")


def _key(name: str, operands: list[tuple[int, int]]) -> Key:
    name = _FAMILIES.get(name, name)
    return (name, 0, 0) if name.startswith(_BY_NAME) else (name, *max(operands, default=(0, 0)))


def _sizes(*specs: TensorSpec) -> list[tuple[int, int]]:
    return [(spec.numel, item_bytes(spec.dtype)) for spec in specs]


def _kernels(call: Call, work: Work) -> Iterator[Key]:
    """The call, and the operators inside it that its price includes."""
    name, result = short_name(call), _sizes(*(call.outputs or ())[:1])
    if name in ("slice_backward", "select_backward", "constant_pad_nd"):
        yield from [_key("copy", _sizes(call.args[0])), _key("fill", result)][: work.kernels]
        return
    name = "copy" if name == "pow" and call.arg(1) == 1 else name
    family = _FAMILIES.get(name, name)
    operands = result if family == "fill" else _sizes(*call.inputs) + result * (family == "copy")
    yield from [_key(name, operands)] * (work.kernels if name == "roll" else 1)
    yield from (_key("copy", _sizes(spec)) for spec in staged(call, work))
    if name == "_safe_softmax":
        yield from (_key("isneginf", result), _key("where", result), ("all", result[0][0], 1))
    elif name == "convolution" and call.args[2]:
        yield _key("add", result)
    elif name == "convolution_backward" and call.args[10][2]:
        yield _key("sum", _sizes(call.args[0]))
    elif name.endswith(("nll_loss_backward", "dense_backward", "bag_backward", "indices_backward")):
        yield _key("fill", result)


def compare(row: Row) -> tuple[Counter[Key], Counter[Key]]:
    """The share of the recorded time that the log lacks, and of the log's bytes that were not recorded."""
    log, ours, weights = log_of(row), Counter[Key](), dict[Key, float]()
    for at, count in Counter(event.call for event in log.events).items():
        call = log.calls[at]
        if call.place != "host" and (work := work_of(call)) and work.bytes:
            for key in _kernels(call, work):
                ours[key] += count
                weights[key] = key[1] * key[2] or work.bytes
    theirs, micros = Counter[Key](), Counter[Key]()
    for each in operators_of(row):
        if each["dims"] is not None:
            typed = zip(each["dims"], each["types"], strict=True)
            operands = [(math.prod(dims), _TYPE_BYTES[kind]) for dims, kind in typed if kind in _TYPE_BYTES]
            key = _key(short_name(Call(each["op"], ())), operands)
            theirs[key] += each["calls"]
            micros[key] += each["device_us"]
    moved = sum(weights[key] * count for key, count in ours.items())
    return (
        Counter(
            {
                key: micros[key] * count / theirs[key] / micros.total()
                for key, count in (theirs - ours).items()
            }
        ),
        Counter({key: weights[key] * count / moved for key, count in (ours - theirs).items()}),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the operators above 0.1%%")
    options, totals = parser.parse_args(), []
    for row in (each for each in rows(*options.patterns) if each.mode == "eager"):
        lacking, extra = compare(row)
        totals.append((lacking.total(), extra.total()))
        print(f"{row.name}: lacks {lacking.total():.1%}, adds {extra.total():.1%}")
        for sign, shares in zip("-+", (lacking, extra), strict=True) if options.verbose else ():
            for key, share in shares.most_common(6):
                if share > 0.001:
                    print(f"    {sign} {share:.1%} {key}")
    for name, shares in zip(("lacks", "adds"), zip(*totals, strict=True), strict=True):
        print(f"{name}: {statistics.mean(shares):.2%} on average, and at most {max(shares):.1%}")
