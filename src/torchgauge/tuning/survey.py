"""What a step is made of, as far as that decides what could help it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from torchgauge.estimates.steps import PricedStep
from torchgauge.records.oplog import OpLog
from torchgauge.records.transforms import Place

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Model(msgspec.Struct, kw_only=True):
    """A module that the step calls itself. `classes` has those that it calls, by path and in order."""

    name: str
    place: Place
    classes: dict[str, str] = {}
    image_dims: set[int] = set()

    def is_twin_of(self, other: "Model") -> bool:
        ours, theirs = ((m.place.root, m.place.path, m.place.size, m.classes) for m in (self, other))
        return ours == theirs

    def children(self, path: str) -> list[str]:
        """The modules that this one calls, through any containers."""
        inside = [each for each in self.classes if each.startswith(f"{path}." if path else "")]
        known = set(inside)
        return [each for each in inside if known.isdisjoint(ancestors(each))]

    def blocks(self) -> list[str]:
        """The outermost of the modules that have parts, and a sibling of their class."""
        parents = {each for path in self.classes for each in ancestors(path)}
        alike = Counter((_parent(path), kind) for path, kind in self.classes.items() if path in parents)
        repeated = [
            path
            for path, kind in self.classes.items()
            if path in parents
            and alike[_parent(path), kind] > 1
            and not (kind == "Sequential" and parents.issuperset(self.children(path)))  # only a stage
        ]
        return [path for path in repeated if set(repeated).isdisjoint(ancestors(path))]

    def at(self, paths: Sequence[str]) -> Place:
        """The place of these parts. All the children of one parent are written as `parent.*`."""
        families: defaultdict[str, set[str]] = defaultdict(set)
        for path in self.classes:
            for each in (path, *ancestors(path)):
                families[_parent(each)].add(each)
        whole = {parent for parent, family in families.items() if len(family) > 1 and family <= set(paths)}
        parts = (f"{_parent(each)}.*".lstrip(".") if _parent(each) in whole else each for each in paths)
        return msgspec.structs.replace(self.place, parts=tuple(dict.fromkeys(parts)))


class Survey(msgspec.Struct, kw_only=True):
    """One step, as it was watched or captured.

    Attributes:
        shares: Of the step's time: by class of operator, and `optimizer`, and `outside` the models and
            their training. What was not seen is left out.
        float32_products: Whether products or convolutions run in float32.
        optimizers: For each one's variable, the faster kinds of kernel that it offers and does not use.
        loader_workers: How many the loaders have, if there are any whose number could change.
        half_dtypes: The 16-bit types that the device has arithmetic for.
    """

    device: str
    models: list[Model] = []
    shares: dict[str, float] = {}
    is_script: bool = False
    trains: bool = False
    compiled: bool = False
    in_inference_mode: bool = False
    float32_products: bool = False
    scales_loss: bool = False
    optimizers: dict[str, list[str]] = {}
    loader_workers: int | None = None
    pinned: bool = False
    half_dtypes: list[str] = []
    can_tf32: bool = False
    can_benchmark: bool = False
    threads: list[int] = []

    def share(self, *names: str) -> float:
        return sum(self.shares.get(name, 0.0) for name in names)


def ancestors(path: str) -> list[str]:
    return [path[:at] for at, letter in enumerate(path) if letter == "."]


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def models_of(classes: Mapping[str, str]) -> list[Model]:
    """From the class of every module that was called, by its name and in order."""
    outermost = [name for name in classes if classes.keys().isdisjoint(ancestors(name))]
    return [
        Model(
            name=name,
            place=Place(name.partition(".")[0].partition("#")[0], name.partition(".")[2]),
            classes={
                each[len(name) + 1 :]: kind for each, kind in classes.items() if each.startswith(f"{name}.")
            },
        )
        for name in outermost
    ]


def with_variables(models: list[Model], known: Mapping[str, str]) -> list[Model]:
    """Name each model as the user's code does, or else `model`, `model_2` and so on."""
    spare = (name for n in range(len(models) + len(known)) if (name := f"model{f'_{n + 1}' * bool(n)}"))
    free = (name for name in spare if name not in known.values())
    for model in models:
        model.place = msgspec.structs.replace(model.place, variable=known.get(model.name) or next(free))
    return models


def models_in(log: OpLog) -> list[Model]:
    called = {name: log.module_classes.get(name, "") for name in log.module_order.forward_pre}
    weighted = {each.module for each in log.storages if each.role == "parameters"}
    sizes = Counter[str]()
    for each in log.storages:
        if each.role == "parameters" and each.spec:
            sizes[each.module.partition(".")[0]] += math.prod(each.spec.shape)
    owners = weighted.union(*map(ancestors, weighted))
    models = [each for each in models_of(called) if each.name in owners]
    for model in models:
        classes = {"": called[model.name], **model.classes}
        caches = tuple(path for path, kind in classes.items() if kind.endswith(_GENERATORS))
        model.place = msgspec.structs.replace(
            model.place, caches=caches, size=sizes[model.name.partition(".")[0]]
        )
    return with_variables(models, {})


def of_estimate(step: PricedStep, is_script: bool) -> Survey:
    """The survey of a step that did not run."""
    log, device, timeline = step.log, step.device, step.timeline()
    models = models_in(log)
    shares: defaultdict[str, float] = defaultdict(float)
    for event, seconds in zip(log.events, timeline.seconds, strict=True):
        work, call = step.works[event.call], log.calls[event.call]
        shares["optimizer" if event.phase == "optimizer" else work.kind] += seconds / timeline.total_s
        for model in models if work.kind == "convolution" and event.phase == "forward" else ():
            if model.name in (event.module, *ancestors(event.module)):
                model.image_dims |= {len(x.shape) for x in call.inputs[1:2] if not x.channels_last}
    plain = [call for call, work in zip(log.calls, step.works, strict=True) if work.matrix_flops]
    in_float32 = [call for call in plain if any(x.dtype == "float32" for x in call.inputs[:2])]
    updates = {log.calls[event.call].name for event in log.events if event.phase == "optimizer"}
    unfused = bool(updates) and not any("_fused_" in name for name in updates)
    return Survey(
        device="cuda" if device.backend == "gpu" else "cpu",
        models=models,
        shares=dict(shares),
        is_script=is_script,
        trains=any(event.phase == "backward" for event in log.events),
        compiled=any(event.issued != "eager" for event in log.events),
        in_inference_mode=True,  # An estimate cannot tell what that would save.
        float32_products=bool(in_float32),
        scales_loss=any("_amp_" in call.name for call in log.calls),
        optimizers={"optimizer": ["fused"] * unfused} if updates else {},
        half_dtypes=[each for each in ("bfloat16", "float16") if device.peak_flops_per_s(each)],
        can_tf32="tf32" in device.flops_per_s and not all(call.tf32 for call in in_float32),
    )
