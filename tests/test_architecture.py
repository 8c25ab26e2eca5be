"""Rules for the whole source: who may import torch, who may use its private parts, and types' names."""

import ast
import re
from collections import defaultdict, namedtuple
from pathlib import Path

import grimp
import pytest
import torch

import torchgauge

PACKAGE = Path(torchgauge.__file__).parent
# These run in a worker, or in the user's own process beside their tensors. A package includes its modules.
MAY_IMPORT_TORCH = {
    "_torch", "modes", "ragged", "studies",
    "api.compare", "api.profiling",
    "estimates.calibration", "estimates.calibration_probes", "estimates.capture", "estimates.compiled",
    "estimates.parallel.pretence", "estimates.replay",
    "explain.recording",
    "measure.device_peak", "measure.peak_memory", "measure.reference", "measure.resources",
    "measure.steadying", "measure.timing",
    "measure.checks.parameters", "measure.checks.precision", "measure.checks.rewinding",
    "measure.checks.scores", "measure.checks.snapshots", "measure.checks.summaries",
    "measure.checks.watching", "measure.checks.witness",
    "operators.naming", "tuning.watching",
    "workers.elastic", "workers.imports", "workers.machine", "workers.ranks",
    "workloads.cases", "workloads.transforming",
    "workloads.scripts.finding", "workloads.scripts.guarding", "workloads.scripts.running",
}  # fmt: skip
BRING_TORCH = {"torch", "torchvision", "timm", "transformers"}


@pytest.fixture(scope="module")
def trees():
    files = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in files}


def lineage(module):
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def test_only_the_listed_modules_reach_torch():
    graph = grimp.build_graph(
        "torchgauge", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    for module in graph.find_descendants("torchgauge"):  # Importing a module runs its package first.
        graph.add_import(importer=module, imported=module.rpartition(".")[0])
    chains = {
        module.removeprefix("torchgauge."): graph.find_shortest_chain(module, library)
        for library in BRING_TORCH & graph.modules
        for module in graph.find_downstream_modules(library)
    }
    unlisted = [chain for module, chain in chains.items() if MAY_IMPORT_TORCH.isdisjoint(lineage(module))]
    assert [" -> ".join(chain) for chain in unlisted] == []
    assert MAY_IMPORT_TORCH - {name for module in chains for name in lineage(module)} == set(), (
        "no longer needed"
    )


def is_private(name):
    return name.startswith("_") and name.strip("_") and not name.endswith("__")


def private_to_torchs_objects():
    layer = torch.nn.Linear(1, 1)
    objects = [layer, layer.weight, layer.weight.untyped_storage(), torch.ops.aten.add.Tensor]
    # An optimizer's instance and a compiled module would import the compiler, which takes seconds.
    objects += [torch.optim.Optimizer, torch.profiler.profile]
    return {name for each in objects for name in dir(each) if is_private(name)} | {"_orig_mod"}


def members(trees):
    """The names that our own classes and modules define."""
    found = set(dir(namedtuple("Any", "")))
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                found.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                found.add(name)
            case ast.Assign([ast.Name("__slots__")], ast.Tuple(slots)):
                found.update(each.value for each in slots)
    return found


def private_uses(tree, ours, theirs):
    """The types of values are not known here. So a private attribute is taken for torch's if it is reached
    from an import of torch, if torch's common objects have it, or if none of our classes does."""
    from_torch = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.split(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    if any(map(is_private, path.split("."))):
                        yield node

    def foreign(owner, name):
        root = ast.unparse(owner).split(".")[0]
        if not is_private(name) or (isinstance(owner, ast.Name) and root in ("os", "sys")):
            return False
        return root in from_torch or name not in ours or (name in theirs and root not in ("self", "cls"))

    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) if foreign(owner, name):
                yield node
            case ast.Constant(str(name)) if name in theirs and name not in ours:
                yield node
            case ast.Call(function, [owner, ast.Constant(str(name)), *_]) if foreign(owner, name):
                if re.search(r"(get|set|has|del)attr$|patch\.object$", ast.unparse(function)):
                    yield node
            case ast.Call(function, [ast.Constant(str(path)), *_]) if re.match(r"torch\b[\w.]*\._", path):
                if re.search(r"(import_module|__import__|patch)$", ast.unparse(function)):
                    yield node


def test_private_torch_apis_are_only_in_their_package(trees):
    outside = {file: tree for file, tree in trees.items() if not file.startswith("_torch/")}
    ours, theirs = members(outside.values()), private_to_torchs_objects()
    assert [
        f"{file}:{node.lineno}: {ast.unparse(node)}"
        for file, tree in outside.items()
        for node in private_uses(tree, ours, theirs)
    ] == []


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch.utils import _pytree as nests", True),
        ("import torch as t; t._mine", True),
        ("from torch.nn import functional; functional._mine()", True),
        ("aten._softmax(x)", True),
        ("x._version", True),
        ("x._base", True),
        ("self._modules", True),
        ("x._unheard_of = 1", True),
        ("getattr(x, '_unheard_of', None)", True),
        ("mock.patch.object(x, '_unheard_of', 1)", True),
        ("vars(x)['_parameters']", True),
        ("importlib.import_module('torch._inductor.config')", True),
        ("import torch; torch.__version__, torch.Tensor.add_", False),
        ("self._base, other._mine, pair._replace(a=1), os._exit(0)", False),
        ("name == 'aten::_softmax'", False),
    ],
)
def test_what_counts_as_private(source, private):
    ours = members([ast.parse("def __init__(self): self._mine = self._base = 0")])
    assert any(private_uses(ast.parse(source), ours, private_to_torchs_objects())) == private


def types(file, tree):
    """Names with their definitions: classes, and aliases, which are a module's other names in CamelCase."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield node.name, f"the class at {file}:{node.lineno}"
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name) and "TypeVar(" not in ast.unparse(value):
                    yield name, ast.unparse(value)


def test_no_two_types_share_a_name(trees):
    meanings = defaultdict(set)
    for file, tree in trees.items():
        for name, definition in types(file, tree):
            meanings[name].add(definition)
    assert {name: found for name, found in meanings.items() if len(found) > 1} == {}
