"""What a name in a trace says: by the table of operators, or else by patterns."""

import re
from functools import lru_cache

from torchgauge.operators.formulas import OPERATORS
from torchgauge.operators.table import Class as Class

ENCLOSING = (
    Class.INPUT,
    Class.COMPILATION,
    Class.OPTIMIZER,
    Class.COMMUNICATION,
    Class.ATTENTION,
    Class.CONVOLUTION,
)
"""Classes that claim all that runs inside them: an addition in `Optimizer.step` is optimizer work."""

_TELLING_LENGTH = 400  # the rest of a name changes no class, and would slow the patterns down
STEP_MARK = r"ProfilerStep#\d+"
FUSED_KERNEL = r"(graph_\d+_)?(triton_|cpp_|fused_)|TensorExpr|CudaCodeGen"
COMPILED_GRAPH = r"## Call CompiledFxGraph"
"""An operator in some versions of torch and an annotation in others. On the CPU it hides its kernels."""


def _rules(*rules: tuple[Class, str]) -> list[tuple[Class, re.Pattern[str]]]:
    return [(found, re.compile(pattern)) for found, pattern in rules]


_WORDS = {name.strip("_"): known.op_class for name, known in OPERATORS.items()}
_MARKERS = _rules(
    (Class.INPUT, r"enumerate\(DataLoader\)|enumerate\(DataPipe\)|.*\.(train|val)_dataloader_next$"),
    (Class.INPUT, r"(?i)\W*(data[ _]?load(er|ing)?|(next|get|load|fetch)[ _](batch|data))\W*$"),
    (Class.INPUT, r"(?i)\W*(data[ _]wait|wait(ing)?[ _](for[ _])?(data|input))\W*$"),
    (Class.OTHER, COMPILED_GRAPH),
    (Class.OPTIMIZER, r"Optimizer\.(step|zero_grad)#"),
    (
        Class.COMPILATION,
        r".*\(dynamo_timed\)$|entire_(frame|backward)_compile$|_compile\.compile_inner"
        r"|backend_compile$|inductor_compile$|CachingAutotuner\.",
    ),
    (
        Class.COMMUNICATION,
        r"(nccl|rccl|gloo|hccl|xccl|mpi|ucc):|_?c10d\w*::|symm_mem::|record_param_comms$",
    ),
    (Class.PYTHON, STEP_MARK),
)
_FUSED = _rules(
    (Class.MATMUL, r"^(triton_tem|cpp_\w*gemm)"),
    (Class.REDUCTION, r"^triton_(red|per)_|^cpp_fused.*_(sum|mean|a?max|var|\w*norm|softmax)"),
    (Class.POINTWISE, r"^triton_|^cpp_fused|^fused_|^TensorExpr|^CudaCodeGen"),
)
_COLLECTIVE = r"(?<!sm)all_?(reduce|gather)|reduce_?scatter|all_?(to|2)_?all"
_UNLISTED = _rules(
    (Class.COMMUNICATION, _COLLECTIVE),
    (Class.OPTIMIZER, r"^fused_(adam|sgd|adagrad)"),
    (Class.ATTENTION, r"attention|flash_attn|fmha|sdpa"),
    (Class.CONVOLUTION, r"conv(?!ert)"),
    (Class.MATMUL, r"gemm|matmul|_mm$"),
    (Class.INDEXING, r"index|gather|scatter|embedding|upsample|grid_sampler"),
    (Class.REDUCTION, r"norm(?!al)|softmax|pool(?!ed)|loss|cross_entropy"),
    (Class.POINTWISE, r"^(bitwise|logical|special)_|rotary|_and_mul$"),
    (Class.COPY, r"_pad\dd|_copy$"),
)
_COMMUNICATION_KERNEL = re.compile(
    # Libraries of collectives, and of one-sided communication. In a mangled name a digit precedes each word.
    r"(?i)(?<![a-z])((n|r|ms|h|one|x|u|m|cn)ccl|(nv|roc|i)shmem|k?userbuffers|symmetric_memory|multimem_)"
    rf"|{_COLLECTIVE}|cross_device_reduce|quick_?reduce|send_?recv"
    # Expert parallelism: DeepEP under its several namespaces, MoRI, and the exchanges of serving engines.
    r"|(deep|hybrid)_?ep(?![a-z])|\bep::|\ddpsk2ep\d|(?<![a-z])(inter|intra)_?node|\bmori::|\bpplx"
    r"|(?<![a-z])ep_?(dispatch|combine)|(?<![a-z0-9])(moe_?)?a2a_?(dispatch|combine|kernel)"
)
_KERNELS = _rules(
    (Class.ATTENTION, r"flash(?!infer)(?!_kernel)|fmha|attention|attn"),
    (Class.CONVOLUTION, r"conv(?!ert)|[wd]grad|fprop|winograd|scudnn|igemm_|im2col|nchwtonhwc|nhwctonchw"),
    (Class.MATMUL, r"(?<!fb)gem[mv]|matmul|cijk_|nvjet|cublas|splitkreduce|^bmm_|^fc-"),
    (Class.OPTIMIZER, r"adam|sgd|lamb(?!da)"),
    (Class.COPY, r"copy|memcpy|transpose|dma_request|aten::cat"),
    (Class.INDEXING, r"(?<!with_)index|gather|scatter|embedding"),
    (Class.REDUCTION, r"reduce|norm(?!al)|softmax|pool(?!ed)|bn_[fb]w|sort|scan|topk|loss"),
    (Class.POINTWISE, r"elementwise|pointwise|dropout|multi_tensor_apply|rotary|act_and_mul"),
)
_NODE = re.compile(r"autograd::|torch::autograd::|.*Backward\d*$")


def _first(rules: list[tuple[Class, re.Pattern[str]]], name: str) -> Class | None:
    return next((found for found, pattern in rules if pattern.search(name, 0, _TELLING_LENGTH)), None)


def marker_class(name: str) -> Class | None:
    """The class of a range that torch itself marks, such as a data loader's or an optimizer's."""
    return next((found for found, pattern in _MARKERS if pattern.match(name, 0, _TELLING_LENGTH)), None)


def annotation_class(name: str) -> Class:
    """The class of the time that an annotation spends outside its operators."""
    marked = marker_class(name)
    return Class.PYTHON if marked is None else marked


@lru_cache(maxsize=4096)
def operator_class(name: str) -> Class:
    """The class of an operator, by its name alone."""
    if (marked := marker_class(name)) is not None:
        return marked
    name = name[:_TELLING_LENGTH]
    if _NODE.match(name):
        return Class.AUTOGRAD
    if fused := _first(_FUSED, re.sub(r"^graph_\d+_", "", name)):
        return fused
    word = name.rpartition("::")[2].partition(".")[0].strip("_")
    stem = re.sub(r"^foreach_|_(backward|forward)(_data)?$", "", word)
    return _WORDS.get(word) or _WORDS.get(stem) or _first(_UNLISTED, word.lower()) or Class.OTHER


def kernel_class(name: str) -> Class:
    """The class of a kernel, by its name alone."""
    if fused := _first(_FUSED[:2], name):
        return fused
    if name.startswith("triton_"):
        return Class.POINTWISE
    # Parameter types say little and mislead: many a kernel takes an index or a copy of something.
    head = name.replace("(anonymous namespace)::", "").partition("(")[0]
    if _COMMUNICATION_KERNEL.search(head.partition("<")[0]):
        return Class.COMMUNICATION
    found = _first(_KERNELS, head.lower()) or operator_class(head.partition("-dtype")[0])
    return Class.OTHER if found in (Class.VIEW, Class.AUTOGRAD, Class.INPUT) else found


def replaced_operators(kernel: str) -> list[str]:
    """The operators that a compiler joined with underscores to name a fused kernel."""
    if not re.match(FUSED_KERNEL, kernel) or "fused_" not in kernel:
        return []
    rest = re.sub(r"(^|_)\d+$", "", kernel.partition("fused_")[2])
    found = []
    while rest:
        # The longest name in the table, or else one word.
        ends = [match.start() for match in re.finditer(r"(?<=[^_])_|$", rest)]
        known = [end for end in ends if OPERATORS.keys() & {rest[:end], rest[:end].removesuffix("_backward")}]
        end = max(known, default=ends[0])
        found.append(f"aten::{rest[:end]}")
        rest = rest[end + 1 :]
    return list(dict.fromkeys(found))
