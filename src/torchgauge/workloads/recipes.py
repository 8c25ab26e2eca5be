"""Each transform as a phrase, and as the lines of plain PyTorch that make it."""

import json
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import assert_never, get_args

from torchgauge.records import transforms as kinds
from torchgauge.records.transforms import Place, Transform

_FUSED_ATTENTION = ("cudnn", "flash", "mem_efficient")
_IMPORTS = {
    "functools.partial(": "import functools",
    "torch.": "import torch",
    "partial(checkpoint,": "from torch.utils.checkpoint import checkpoint",
}
_LOSS_SCALING = """\
scaler = torch.amp.GradScaler("{device}")
# In the step, replace loss.backward() and optimizer.step() with:
#     scaler.scale(loss).backward()
#     scaler.unscale_(optimizer)  # before any clipping
#     scaler.step(optimizer)
#     scaler.update()"""


def ordered(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """Compiled blocks go inside their checkpoints, and a compiled model outside its blocks'."""
    return tuple(sorted(transforms, key=lambda each: get_args(Transform).index(type(each))))


def phrase(change: Transform) -> str:
    match change:
        case kinds.Autocasting():
            return f"autocast to {change.dtype}" + " with loss scaling" * change.scales_loss
        case kinds.ChannelsLast():
            return "channels last"
        case kinds.Compiling():
            mode = {None: "", "reduce-overhead": " with CUDA graphs"}.get(change.mode, f" with {change.mode}")
            what = "each block" if any(each.parts for each in change.places) else "the model"
            return f"compile {'the step' if change.places and not change.places[0].root else what}{mode}"
        case kinds.Checkpointing():
            parts = [part for each in change.places for part in each.parts]
            return f"checkpoint {', '.join(_spans(parts)) or 'the model'}"
        case kinds.InferenceMode():
            return "inference mode"
        case kinds.OptimizerKernels():
            return f"{change.kind} optimizer"
        case kinds.Tf32():
            return "TF32"
        case kinds.CudnnBenchmark():
            return "cuDNN benchmark mode"
        case kinds.AttentionBackend():
            name = {"cudnn": "cuDNN", "mem_efficient": "efficient"}.get(change.name, change.name)
            return f"{name} attention"
        case kinds.Threading():
            return f"{change.count} thread{'s' * (change.count != 1)}"
        case kinds.LoaderWorkers():
            return f"{change.count} loader worker{'s' * (change.count != 1)}"
        case kinds.PinnedMemory():
            return "pinned memory"
    assert_never(change)


def code(transforms: Sequence[Transform], device: str) -> str:
    """What users paste, for a kind of device. Workers run these same lines."""
    body = "\n".join(line for each in ordered(transforms) for line in _lines(each, device))
    imports = [line for use, line in _IMPORTS.items() if use in body]
    return "\n".join([*imports, *[""] * bool(imports), body, ""]) if body else ""


def _lines(change: Transform, device: str) -> Iterator[str]:
    match change:
        case kinds.LoaderWorkers():
            yield f"# Where the DataLoader is made, pass num_workers={change.count}"
        case kinds.PinnedMemory():
            yield "# Where the DataLoader is made, pass pin_memory=True"
        case kinds.Threading():
            yield f"torch.set_num_threads({change.count})"
        case kinds.Tf32():
            yield 'torch.set_float32_matmul_precision("high")'
        case kinds.CudnnBenchmark():
            yield "torch.backends.cudnn.benchmark = True"
        case kinds.AttentionBackend():
            for name in _FUSED_ATTENTION if device != "cpu" else ["flash"]:
                yield f"torch.backends.cuda.enable_{name}_sdp({name == change.name})"
        case kinds.OptimizerKernels():
            other = "foreach" if change.kind == "fused" else "fused"
            for variable in change.variables:
                yield f"for group in {variable}.param_groups:  # or pass {change.kind}=True where it is made"
                yield f"    group.update({change.kind}=True, {other}=False)"
        case _:
            for place in change.places:
                yield from _on_model(change, place, device)
            if isinstance(change, kinds.Autocasting) and change.scales_loss:
                yield _LOSS_SCALING.format(device=device)


def _on_model(change: kinds.OnModels, place: Place, device: str) -> Iterator[str]:
    model = place.variable
    match change:
        case kinds.ChannelsLast():
            yield f"{model}.to(memory_format=torch.channels_last{'_3d' * change.volumes})"
        case kinds.Compiling():
            options = f', mode="{change.mode}"' * bool(change.mode)
            options += f', backend="{change.backend}"' * (change.backend != "inductor")
            yield from _wrapping(place, f"torch.compile({{}}{options})")
        case kinds.Checkpointing():
            if place.keeps_cache:  # recomputing would write to it twice
                yield f"{model}.config.use_cache = False"
            yield from _wrapping(place, "functools.partial(checkpoint, {}, use_reentrant=False)")
        case kinds.Autocasting():
            yield from _wrapping(place, f'torch.autocast("{device}", dtype=torch.{change.dtype})({{}})')
            if place.returns_floats:
                yield f"{model}.register_forward_hook(lambda module, inputs, output: output.float())"
        case kinds.InferenceMode():
            yield from _wrapping(place, "torch.inference_mode()({})")


def _wrapping(place: Place, wrapper: str) -> Iterator[str]:
    """Replacing `forward` reaches every holder of the module, and leaves its `state_dict` as it was."""

    def wrapped(function: str) -> str:
        return f"{function} = {wrapper.format(function)}"

    if not place.parts:
        whole = f"{wrapped(place.variable)}  # the function that your workload returns"
        yield wrapped(f"{place.variable}.forward") if place.root else whole
    for before, numbers, after in _runs(place.parts):
        if numbers:
            yield f"for i in range({f'{numbers.start}, ' * bool(numbers.start)}{numbers.stop}):"
            path = json.dumps("{i}".join(re.sub("[{}]", r"\g<0>\g<0>", each) for each in (before, after)))
            yield f"    block = {place.variable}.get_submodule(f{path})"
        elif before.endswith("*"):
            yield f"for block in {_reach(place.variable, before[:-2])}.children():"
        else:
            yield wrapped(f"{_reach(place.variable, before)}.forward")
            continue
        yield f"    {wrapped('block.forward')}"


def _reach(variable: str, path: str) -> str:
    names = path.split(".") if path else []
    if all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return ".".join([variable, *names])
    return f"{variable}.get_submodule({json.dumps(path)})"


def _runs(paths: Sequence[str]) -> list[tuple[str, range, str]]:
    """Paths that differ by a rising number, as what is before it, its range, and what is after.

    Any other path has an empty range.
    """
    runs: list[tuple[str, range, str]] = []
    for path in paths:
        if not (found := re.fullmatch(r"((?:.*\.)?)(0|[1-9][0-9]*)((?:\..*)?)", path)):
            runs.append((path, range(0), ""))
            continue
        before, number, after = found[1], int(found[2]), found[3]
        for at, (start, numbers, end) in enumerate(runs):
            if numbers and (start, numbers.stop, end) == (before, number, after):
                runs[at] = before, range(numbers.start, number + 1), after
                break
        else:
            runs.append((before, range(number, number + 1), after))
    return [(f"{a}{n[0]}{b}", range(0), "") if len(n) == 1 else (a, n, b) for a, n, b in runs]


def _spans(paths: Sequence[str]) -> list[str]:
    return [f"{a}{n[0]}–{n[-1]}{b}" if n else a for a, n, b in _runs(paths)]
