"""Readable names for what a trace spells in C++: dtypes, and kernels of up to thousands of characters."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest

_LONGEST = 72
_READ_LENGTH = 4000
_GENERIC = re.compile(
    r"elementwise_kernel|^reduce_kernel|^multi_tensor_apply|^Kernel2?$|^device_kernel|^kentry"
)
_WORD = re.compile(r"[A-Za-z_]\w*")
_TELLING = re.compile(r"Functor|Ops$|_functor|_kernel|_cuda|^launch_|^cutlass_|Gemm|Flash")
_WRAPPER = re.compile(r"gpu_\w*kernel|[AB]?(Un|Bin)aryFunctor$|binary_internal|BinaryOp\w*Functor$")
_TENSILE = re.compile(r"(Cijk_[A-Za-z]+_[A-Za-z]+)_.*?(MT\d+x\d+x\d+)")
_DTYPES = {
    "float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16",
    "long int": "int64", "long": "int64", "long long": "int64", "int": "int32", "short int": "int16",
    "short": "int16", "signed char": "int8", "unsigned char": "uint8", "bool": "bool",
    "short unsigned int": "uint16", "unsigned int": "uint32", "long unsigned int": "uint64",
    "c10::complex<float>": "complex64", "c10::complex<double>": "complex128",
}  # fmt: skip


def dtype_name(kind: object) -> str | None:
    """Torch's name for the type of a recorded input, if that is a tensor."""
    if not isinstance(kind, str):
        return None
    return _DTYPES.get(kind) or (kind[5:].lower() if kind.startswith("c10::") else None)


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Shorten each name. Where several become the same, add the first words in which they differ."""
    twins: dict[str, list[str]] = defaultdict(list)
    for name in names:
        twins[short_name(name)].append(name)
    found = {}
    for short, group in twins.items():
        words = [re.findall(r"[^\W_]+", name[:_READ_LENGTH]) for name in group]
        differing = [column for column in zip_longest(*words) if len(set(column)) > 1][:3]
        for index, name in enumerate(group):
            marks = ",".join(column[index][:12] for column in differing if column[index])
            found[name] = f"{short} [{marks}]" if marks else short
    return found


def short_name(name: str) -> str:
    """Drop the return type, namespaces and parameters; keep what tells a generic kernel's job."""
    name = name[:_READ_LENGTH]
    if tensile := _TENSILE.match(name):
        return "_".join(tensile.groups())
    short = _innermost(name) if name.startswith("_Z") else _function(name)
    short = short or name
    return short if len(short) <= _LONGEST else short[: _LONGEST - 1] + "…"


def _function(name: str) -> str:
    if not re.search(r"^void |[\w>][(<]", name):
        return name
    text = name.replace("(anonymous namespace)::", "")
    if text.startswith("std::enable_if"):
        text = text.partition("::type ")[2]
    head = re.split(r"[(<]", text, maxsplit=1)[0]
    function = head.rpartition(" ")[2].rpartition("::")[2]
    if not _GENERIC.search(function):
        return function
    jobs = (word for word in _WORD.findall(text, len(head)) if _TELLING.search(word))
    job = next((word for word in jobs if not _WRAPPER.match(word)), None)
    return f"{function}<{job}>" if job else function


def _innermost(mangled: str) -> str:
    """The last part of a mangled name's path, which is a run of lengths each followed by a word."""
    rest, word = mangled[2:].lstrip("NL"), ""
    while length := re.match(r"\d{1,3}", rest):
        end = length.end() + int(length[0])
        word, rest = rest[length.end() : end], rest[end:]
    return word
