"""Sort operators and kernels into classes by name."""

import re
from enum import IntEnum
from functools import lru_cache


class Class(IntEnum):
    """The kind of work that an event does."""

    OTHER = 0
    MATMUL = 1
    CONVOLUTION = 2
    ATTENTION = 3
    POINTWISE = 4
    REDUCTION = 5
    """Also normalisation, softmax, pooling, sorting and losses."""
    COPY = 6
    COMMUNICATION = 7
    OPTIMIZER = 8
    INDEXING = 9
    VIEW = 10
    """Views and allocations: operators that touch no data."""
    AUTOGRAD = 11
    """The engine and its nodes, apart from the operators that they call."""
    INPUT = 12
    COMPILATION = 13
    RUNTIME = 14
    PYTHON = 15
    """Time inside an annotation and outside every operator."""

    @property
    def label(self) -> str:
        """The name used in records."""
        return self.name.lower()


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
FUSED_KERNEL = r"(graph_\d+_)?(triton_|cpp_fused|fused_)|TensorExpr|CudaCodeGen"
COMPILED_GRAPH = r"## Call CompiledFxGraph"
"""An operator in some versions of torch and an annotation in others. On the CPU it hides its kernels."""


def _table(words: dict[Class, str]) -> dict[str, Class]:
    return {word: found for found, text in words.items() for word in text.split()}


def _rules(*rules: tuple[Class, str]) -> list[tuple[Class, re.Pattern[str]]]:
    return [(found, re.compile(pattern)) for found, pattern in rules]


_WORDS = _table({
    Class.MATMUL: """mm bmm addmm addbmm baddbmm matmul linear bilinear trilinear mv addmv dot vdot
        einsum tensordot addr outer ger inner addmm_activation scaled_mm int_mm grouped_mm
        scaled_grouped_mm mkldnn_linear linear_pointwise mkl_linear""",
    Class.POINTWISE: """abs acos acosh add addcdiv addcmul and angle arange asin asinh atan atan2
        atanh bernoulli ceil celu clamp clamp_max clamp_min clip copysign cos cosh digamma div
        divide dropout elu eq erf erfc erfinv exp exp2 expm1 exponential fill floor floor_divide
        fmax fmin fmod frac full full_like fused_dropout ge gelu glu gt hardshrink hardsigmoid
        hardswish hardtanh heaviside hypot isfinite isinf isnan le leaky_relu lerp lgamma linspace
        log log10 log1p log2 log_sigmoid logaddexp logit lt masked_fill masked_scale maximum minimum
        mish mul multiply nan_to_num native_dropout ne neg new_full new_ones new_zeros normal ones
        ones_like or pow prelu prelu_kernel rand rand_like randint randn randn_like random
        reciprocal relu relu6 remainder round rrelu rsqrt rsub selu sgn sigmoid sign silu sin sinh
        softplus softshrink sqrt square sub subtract tan tanh threshold tril triu true_divide trunc
        uniform where xlogy xor zero zeros zeros_like""",
    Class.REDUCTION: """all amax amin aminmax any argmax argmin argsort bincount count_nonzero
        cummax cummin cumprod cumsum equal histc kthvalue logsumexp max mean median min mode nanmean
        nansum prod sort std std_mean sum topk unique unique2 var var_mean""",
    Class.COPY: """cat clone concat constant_pad_nd contiguous copy copy_from flip item
        local_scalar_dense is_nonzero pad pin_memory repeat repeat_interleave roll select_backward
        slice_backward stack tile to to_copy to_cpu type_as flatten_dense_tensors foreach_copy
        to_padded_tensor pad_sequence nested_from_padded nested_tensor_from_tensor_list
        jagged_to_padded_dense padded_dense_to_jagged""",
    Class.INDEXING: "masked_select masked_scatter nonzero one_hot take put bucketize searchsorted",
    Class.VIEW: """alias as_strided broadcast_tensors broadcast_to chunk conj detach diagonal empty
        empty_like empty_permuted empty_strided expand expand_as flatten is_pinned lift_fresh
        movedim mT narrow new_empty new_empty_strided numpy_T permute record_stream reshape
        reshape_alias reshape_as resize resize_as resolve_conj resolve_neg result_type scalar_tensor
        select set size slice split split_with_sizes squeeze stride t transpose unbind unflatten
        unfold unsafe_split unsafe_view unsqueeze view view_as view_as_complex view_as_real
        reinterpret_tensor""",
})  # fmt: skip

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
_OPERATORS = _rules(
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
    return _WORDS.get(word) or _WORDS.get(stem) or _first(_OPERATORS, word.lower()) or Class.OTHER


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
