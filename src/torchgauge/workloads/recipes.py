"""Each transform as a phrase, and as the lines of plain PyTorch that make it."""

import ast
import itertools
import json
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import assert_never, get_args

from torchgauge.records import transforms as kinds
from torchgauge.records.transforms import Place, Transform

_FUSED_ATTENTION = ("cudnn", "flash", "mem_efficient")
_LOSS_SCALING = """\
{scaler} = {torch}.amp.GradScaler("{device}")
# In the step, replace loss.backward() and optimizer.step() with:
#     {scaler}.scale(loss).backward()
#     {scaler}.unscale_(optimizer)  # before any clipping
#     {scaler}.step(optimizer)
#     {scaler}.update()"""


@dataclass(frozen=True)
class _Setting:
    """The kind of device, the names in the file that the lines go into, and what they call two modules."""

    device: str
    taken: frozenset[str]
    torch: str
    functools: str

    @classmethod
    def of(cls, device: str, text: str, variables: set[str]) -> "_Setting":
        tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(text)
        functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
        assigned = [x for each in tree.body if isinstance(each, ast.Assign) for x in each.targets]
        # An import in a function unbinds that name in the function's earlier lines.
        unsafe = set() if variables and variables <= _names(assigned) else _names(functions)
        modules = ("_" * (name in unsafe) + name for name in ("torch", "functools"))
        return cls(device, frozenset(_names([tree])), *modules)

    def free(self, *names: str) -> str:
        """A variable that overwrites none of the user's."""
        numbered = (f"{names[0]}_{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain(names, numbered) if each not in self.taken)

    @property
    def checkpoint(self) -> str:
        return self.free("checkpoint", "recompute")


def _names(trees: Iterable[ast.AST]) -> set[str]:
    nodes = [each for tree in trees for each in ast.walk(tree)]
    return {getattr(each, field, "") for each in nodes for field in ("id", "arg", "name", "asname")}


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


def code(transforms: Sequence[Transform], device: str, into: str = "") -> str:
    """What users paste into the file with this text, for a kind of device. Workers run these same lines."""
    variables = [x.variable for each in transforms if isinstance(each, kinds.OnModels) for x in each.places]
    setting = _Setting.of(device, into, {re.split(r"\W", each)[0] for each in variables})
    body = "\n".join(line for each in ordered(transforms) for line in _lines(each, setting))
    needs = [
        ("functools.partial(", "import functools", setting.functools),
        ("torch.", "import torch", setting.torch),
        ("use_reentrant", "from torch.utils.checkpoint import checkpoint", setting.checkpoint),
    ]
    imports = [line + f" as {name}" * (name != line.split()[-1]) for use, line, name in needs if use in body]
    return "\n".join([*imports, *[""] * bool(imports), body, ""]) if body else ""


def _lines(change: Transform, setting: _Setting) -> Iterator[str]:
    torch = setting.torch
    match change:
        case kinds.LoaderWorkers():
            yield f"# Where the DataLoader is made, pass num_workers={change.count}"
        case kinds.PinnedMemory():
            yield "# Where the DataLoader is made, pass pin_memory=True"
        case kinds.Threading():
            yield f"{torch}.set_num_threads({change.count})"
        case kinds.Tf32():
            yield f'{torch}.set_float32_matmul_precision("high")'
        case kinds.CudnnBenchmark():
            yield f"{torch}.backends.cudnn.benchmark = True"
        case kinds.AttentionBackend():
            for name in _FUSED_ATTENTION if setting.device != "cpu" else ["flash"]:
                yield f"{torch}.backends.cuda.enable_{name}_sdp({name == change.name})"
        case kinds.OptimizerKernels():
            other = "foreach" if change.kind == "fused" else "fused"
            group = setting.free("group", "param_group")
            advice = f"or pass {change.kind}=True where it is made"
            for variable in change.variables:
                yield f"for {group} in {variable}.param_groups:  # {advice}"
                yield f"    {group}.update({change.kind}=True, {other}=False)"
        case _:
            for place in change.places:
                yield from _on_model(change, place, setting)
            if isinstance(change, kinds.Autocasting) and change.scales_loss:
                yield _LOSS_SCALING.format(
                    torch=torch, device=setting.device, scaler=setting.free("scaler", "loss_scaler")
                )


def _on_model(change: kinds.OnModels, place: Place, setting: _Setting) -> Iterator[str]:
    model, torch = place.variable, setting.torch
    match change:
        case kinds.ChannelsLast():
            yield f"{model}.to(memory_format={torch}.channels_last{'_3d' * change.volumes})"
        case kinds.Compiling():
            options = f', mode="{change.mode}"' * bool(change.mode)
            options += f', backend="{change.backend}"' * (change.backend != "inductor")
            yield from _wrapping(place, setting, f"{torch}.compile({{}}{options})")
        case kinds.Checkpointing():
            for path in place.caches:  # recomputing would write to one twice
                yield f"{_reach(model, path)}.config.use_cache = False"
            yield from _wrapping(
                place,
                setting,
                f"{setting.functools}.partial({setting.checkpoint}, {{}}, use_reentrant=False)",
            )
        case kinds.Autocasting():
            yield from _wrapping(
                place, setting, f'{torch}.autocast("{setting.device}", dtype={torch}.{change.dtype})({{}})'
            )
            if place.returns_floats:
                yield f"{model}.register_forward_hook(lambda module, inputs, output: output.float())"
        case kinds.InferenceMode():
            yield from _wrapping(place, setting, f"{torch}.inference_mode()({{}})")


def _wrapping(place: Place, setting: _Setting, wrapper: str) -> Iterator[str]:
    """Replacing `forward` reaches every holder of the module, and leaves its `state_dict` as it was."""

    def wrapped(function: str) -> str:
        return f"{function} = {wrapper.format(function)}"

    i, block = setting.free("i", "j", "k"), setting.free("block", "layer", "part")
    if not place.parts:
        whole = f"{wrapped(place.variable)}  # the function that your workload returns"
        yield wrapped(f"{place.variable}.forward") if place.root else whole
    for before, numbers, after in _runs(place.parts):
        if numbers:
            yield f"for {i} in range({f'{numbers.start}, ' * bool(numbers.start)}{numbers.stop}):"
            path = json.dumps(
                f"{{{i}}}".join(re.sub("[{}]", r"\g<0>\g<0>", each) for each in (before, after))
            )
            yield f"    {block} = {place.variable}.get_submodule(f{path})"
        elif before.endswith("*"):
            yield f"for {block} in {_reach(place.variable, before[:-2])}.children():"
        else:
            yield wrapped(f"{_reach(place.variable, before)}.forward")
            continue
        yield f"    {wrapped(f'{block}.forward')}"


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
