"""Which changes are worth a try on a surveyed step, and why the others are not."""

from dataclasses import dataclass, field
from itertools import pairwise

from torchgauge.records import transforms as kinds
from torchgauge.records.transforms import Place, Transform
from torchgauge.tuning.survey import Survey

# A part of the step that is smaller than this cannot give a gain that we could tell from noise.
_SMALL_SHARE = 0.03
_ONLY_PRODUCTS, _OUTSIDE_MODELS, _INPUT_SHARE = 0.93, 0.2, 0.08
_STEP = (Place("", variable="step"),)


@dataclass
class Moves:
    """Changes of one type exclude each other.

    Attributes:
        switches: Those that cost a new process to try.
        compilers: Those that cost a compilation, the likeliest first.
        fallbacks: What to try in place of a change whose answer is refused.
        left_out: Reasons, by the phrase of what was not tried.
    """

    switches: list[Transform] = field(default_factory=list)
    compilers: list[kinds.Compiling] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)
    fallbacks: dict[Transform, Transform] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def moves_for(survey: Survey, exact: bool, cores: int, attention: bool = True) -> Moves:
    """`attention` says whether the judge can tell attention's back ends apart."""
    moves = Moves()
    places = tuple(each.place for each in survey.models) or (() if survey.is_script else _STEP)
    _precision(survey, places, exact, moves)
    _convolutions(survey, moves)
    if attention and survey.share("attention") >= _SMALL_SHARE:
        names = ("cudnn", "flash", "mem_efficient") if survey.device == "cuda" else ("math",)
        moves.switches += map(kinds.AttentionBackend, names)  # type: ignore[arg-type]
    _optimizers(survey, moves)
    if places and not (survey.trains or survey.in_inference_mode):
        moves.switches.append(kinds.InferenceMode(places=places))
    moves.switches += map(kinds.Threading, survey.threads)
    _loaders(survey, cores, moves)
    _compilers(survey, places, moves)
    return moves


def _precision(survey: Survey, places: tuple[Place, ...], exact: bool, moves: Moves) -> None:
    if not survey.float32_products or exact or not survey.half_dtypes:
        moves.left_out["lower precision"] = (
            "no matrix product runs in float32"
            if not survey.float32_products
            else "--exact leaves it out"
            if exact
            else "this device has no 16-bit arithmetic"
        )
    if not survey.float32_products or exact:
        return
    moves.switches += [kinds.Tf32()] * survey.can_tf32
    halves = []
    for dtype in survey.half_dtypes if places else ():
        scales = dtype == "float16" and survey.trains and not survey.scales_loss
        if scales and len(survey.optimizers) != 1:
            moves.left_out["autocast to float16"] = "we scale the loss only for a step with one optimizer"
        else:
            halves.append(kinds.Autocasting(dtype, scales, places=places))
    # The two are equally fast, and bfloat16 cannot overflow.
    moves.switches += halves[:1]
    moves.fallbacks.update(pairwise(halves))


def _convolutions(survey: Survey, moves: Moves) -> None:
    if survey.share("convolution") < _SMALL_SHARE:
        if "convolution" in survey.shares:
            moves.left_out["channels last"] = _little("convolutions take", survey.share("convolution"))
        return
    for dims in (4, 5):
        if places := tuple(each.place for each in survey.models if each.image_dims == {dims}):
            moves.switches.append(kinds.ChannelsLast(dims == 5, places=places))
    moves.switches += [kinds.CudnnBenchmark()] * survey.can_benchmark


def _optimizers(survey: Survey, moves: Moves) -> None:
    for kind in ("fused", "foreach"):
        if variables := tuple(name for name, offered in survey.optimizers.items() if kind in offered):
            # Its share grows as other changes shorten the rest.
            share, inside = survey.shares.get("optimizer", 1.0), 1 - survey.share("outside")
            if share < _SMALL_SHARE / 2 * inside:
                moves.left_out[f"{kind} optimizer"] = _little("the optimizer takes", share)
            else:
                moves.switches.append(kinds.OptimizerKernels(kind, variables))


def _loaders(survey: Survey, cores: int, moves: Moves) -> None:
    if (now := survey.loader_workers) is None:
        return
    if (share := survey.share("outside")) < _INPUT_SHARE:
        moves.left_out["loader workers"] = _little("all the work outside the model takes", share)
        return
    counts = {min(count, max(cores, 2)) for count in (2 * now or 2, 4 * now or 8)}
    moves.switches += [kinds.LoaderWorkers(count) for count in sorted(counts) if count > now]
    moves.switches += [kinds.PinnedMemory()] * (survey.device == "cuda" and not survey.pinned)


def _compilers(survey: Survey, places: tuple[Place, ...], moves: Moves) -> None:
    if survey.compiled:
        moves.left_out["compile"] = "the step is compiled already"
    elif survey.device == "cpu" and (share := survey.share("matmul")) > _ONLY_PRODUCTS:
        moves.left_out["compile"] = (
            f"matrix products take {share:.0%} of the step, which leaves little to fuse"
        )
    elif places:
        blocks = tuple(model.at(paths) for model in survey.models if (paths := model.blocks()))
        moves.compilers += [kinds.Compiling(places=each) for each in (blocks, places) if each]
        around = survey.share("outside") > _OUTSIDE_MODELS and survey.loader_workers is None
        if around and not survey.is_script and places != _STEP:
            moves.compilers.append(kinds.Compiling(places=_STEP))
        moves.modes = ["reduce-overhead", "max-autotune-no-cudagraphs"] if survey.device == "cuda" else []


def _little(what: str, share: float) -> str:
    return f"{what} only {share:.1%} of the step"
