"""The private parts of `torch.distributed` that let one process pass for a rank of many."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import distributed
from torch.utils._python_dispatch import _disable_current_modes

from torchgauge._torch.fakes import Operator, unwatched
from torchgauge._torch.living import alive

# The namespaces of operators whose kernels only call others: copies, and c10d's collectives.
BUILT_OF_OTHERS = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "fsdp")
_CALL_METHOD = torch.ScriptMethod.__call__  # A capture takes later calls of it for TorchScript.
_PLUMBING = (
    "torchgauge.", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.overrides",
    "torch._", "torch.utils.", "typing_extensions",
)  # fmt: skip


@contextlib.contextmanager
def fake_groups(
    rank: int,
    join: Callable[[int | None], int],
    check_mesh: Callable[[Sequence[int], int], None],
    init_rpc: Callable[..., None],
) -> Iterator[None]:
    """Make every process group a fake one, whatever its back end.

    This process is `rank`, unless the code names one.
    `join` is given the size that the code asks for, if it does, and returns the size of the default group.
    """
    from torch.distributed import device_mesh
    from torch.distributed import distributed_c10d as c10d
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init, new, mesh, hook = (
        c10d.init_process_group, c10d._new_process_group_helper, device_mesh.init_device_mesh, sys.excepthook,
    )  # fmt: skip
    was_initialized, backend_of = distributed.is_initialized(), distributed.get_backend
    asked: dict[Any, str] = {}  # by group, with None for the default one

    class Unshared(distributed.HashStore):
        """In place of a store that would wait for the other ranks to connect."""

        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        size = given.get("world_size", -1)
        ranks = join(size if size > 0 else None)
        named = given.get("rank", -1)
        init("fake", rank=named if named >= 0 else rank, world_size=ranks, store=FakeStore())
        asked[None] = given.get("backend") or "nccl"

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new).bind(*args, **kwargs).arguments
        backend = given["backend"]
        given.update(backend=distributed.Backend("fake"), backend_options=None, device_id=None)
        made = new(**given)
        if backend != "fake":
            asked[made[0]] = backend
        return made

    def get_backend(group: Any = None) -> str:
        """Code chooses its tensors' device by this. Only torch is told that the group is fake."""
        true = backend_of(group)
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            return true
        return asked.get(group) or asked.get(None, true)

    @functools.wraps(mesh)
    def init_device_mesh(device_type: str, mesh_shape: tuple[int, ...], **options: Any) -> Any:
        if not distributed.is_initialized():
            distributed.init_process_group()
        check_mesh(mesh_shape, distributed.get_world_size())
        return mesh(device_type, mesh_shape, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_everywhere(init, init_process_group))
        stack.enter_context(_everywhere(mesh, init_device_mesh))
        stack.enter_context(mock.patch.object(c10d, "_new_process_group_helper", new_group))
        stack.enter_context(_everywhere(distributed.TCPStore, Unshared))
        stack.enter_context(mock.patch.object(distributed, "get_backend", get_backend))
        stack.enter_context(mock.patch.object(distributed, "is_nccl_available", lambda: True))
        stack.enter_context(mock.patch("torch.distributed.rpc.init_rpc", init_rpc, create=True))
        try:
            yield
        finally:
            if distributed.is_initialized() and not was_initialized:
                distributed.destroy_process_group()
            sys.excepthook = hook


@contextlib.contextmanager
def _everywhere(function: Callable[..., Any], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Replace a function in every module that has imported it, or that does so meanwhile."""

    def swap(old: object, new: object) -> None:
        for module in list(sys.modules.values()):
            # A look at a lazy module would load it.
            names = vars(module) if type(module) is ModuleType else {}
            if names.get(function.__name__) is old:
                names[function.__name__] = new

    swap(function, stand_in)
    try:
        yield
    finally:
        swap(stand_in, function)


def objects_from_this_rank(
    fill: Callable[[list[Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Make this rank the source of each `broadcast_object_list`, after `fill` has seen the list.

    A receiver would take the size of its buffer from memory that nothing has written.
    """
    broadcast = distributed.broadcast_object_list

    def from_here(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        if distributed.get_rank(given.get("group")) >= 0:
            fill(given["object_list"])
            given.update(src=distributed.get_rank(), group_src=None)
            broadcast(**given)

    return _everywhere(broadcast, from_here)


def own_kernel(operator: Operator) -> Callable[..., Any]:
    """The operator's kernel for CPU tensors, past any dispatch mode."""
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    key = next(each for each in keys if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), each))
    return functools.partial(operator._op_dk, getattr(torch._C.DispatchKey, key))


def unboxed(group: Any) -> Any:
    """A process group that came through the dispatcher."""
    return distributed.ProcessGroup.unbox(group)


def is_sum(reduction: Any) -> bool:
    return bool(_CALL_METHOD(reduction._get_method("op")) == distributed.ReduceOp.SUM.value)


def finished(operator: Operator, outputs: Any, results: Sequence[torch.Tensor]) -> Any:
    """What one of c10d's operators returns. The fake group's own work has no result, which DDP needs."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(list(results))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (outputs, work))[len(operator._schema.returns)]


@contextlib.contextmanager
def around_waits(waiting: Callable[[Sequence[torch.Tensor]], None]) -> Iterator[None]:
    """Tell `waiting` the results of each collective that Python waits for."""

    def wait(work: Any, *_: Any, **__: Any) -> bool:
        with unwatched():
            waiting(work.get_future().value() or ())
        return True

    with mock.patch.object(distributed.Work, "wait", wait):
        yield


@contextlib.contextmanager
def around_callbacks(wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> Iterator[None]:
    """Wrap the callbacks of futures, with which DDP's communication hooks finish their work."""
    then = torch._C.Future.then
    with mock.patch.object(torch._C.Future, "then", lambda future, callback: then(future, wrap(callback))):
        yield


@contextlib.contextmanager
def resizing_in_name_only(resized: Callable[[torch.UntypedStorage, int], None]) -> Iterator[None]:
    """Let a storage report another size and keep its address space. FSDP frees what it gathered this way."""
    base: Any = torch._C.StorageBase

    def nbytes(storage: Any) -> int:
        return int(vars(storage).get("pretended_bytes", base.nbytes(storage)))

    def resize_(storage: Any, size: int) -> Any:
        if size > base.nbytes(storage):
            base.resize_(storage, size)
        if size != vars(storage).get("pretended_bytes"):
            storage.pretended_bytes = size
            resized(storage, size)
        return storage

    with mock.patch.multiple(torch.UntypedStorage, nbytes=nbytes, size=nbytes, resize_=resize_):
        yield


@contextlib.contextmanager
def dtensors_off_the_record() -> Iterator[None]:
    """Keep DTensor's dry runs off CUDA and out of dispatch modes, and spare it CUDA's generator."""
    from torch.distributed.tensor import _op_schema, _random
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def unseen(*args: Any) -> Any:
        with _disable_current_modes(), unwatched():
            return propagate(*args)

    no_tracker = SimpleNamespace(
        distribute_region_enabled=False, _distribute_region=lambda *_, **__: contextlib.nullcontext()
    )

    def on_cpu(spec: Any) -> torch.Tensor:
        return torch.empty_strided(
            spec.tensor_meta.shape, spec.tensor_meta.stride, dtype=spec.tensor_meta.dtype
        )

    with (
        mock.patch.object(_op_schema, "_rebuild_tensor_from_dtensor_meta", on_cpu),
        mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unseen),
        mock.patch.object(_random, "_rng_tracker", no_tracker),
        _lists_in_linear_time(),
    ):
        yield


def _lists_in_linear_time() -> contextlib.AbstractContextManager[Any]:
    """For each tensor in an optimizer's list, DTensor searches all of them for strided shards.

    That is much of the capture of a large model. Here each list is searched once, if it has none.
    """
    from torch.distributed.tensor import _sharding_prop, placement_types

    name, without = "_propagate_use_strided_shard_flag", [None]
    if (propagate := getattr(_sharding_prop, name, None)) is None:
        return contextlib.nullcontext()

    def once(strategy: Any, schema: Any) -> None:
        if schema is without[0]:
            return
        placements = (each for spec in schema.args_spec for each in spec.placements)
        if any(isinstance(each, placement_types._StridedShard) for each in placements):
            propagate(strategy, schema)
        else:
            without[0] = schema

    return mock.patch.object(_sharding_prop, name, once)


@contextlib.contextmanager
def cuda_by_default() -> Iterator[None]:
    """FSDP asks this way which device to use when it is given none, and ties tensors to its streams."""
    with (
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cuda")),
        mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
    ):
        yield


class _Shards:
    """FSDP2 cuts a parameter into a view for every rank, and then looks at two of them."""

    def __init__(self, tensor: torch.Tensor, count: int, dim: int) -> None:
        self._tensor, self._dim, self._length = tensor, dim, tensor.size(dim)
        self._size = -(-self._length // count)

    def __getitem__(self, rank: int) -> torch.Tensor:
        if rank and rank * self._size >= self._length:
            return self._tensor.new_empty(0)
        start = rank * self._size
        return self._tensor.narrow(self._dim, start, min(self._size, self._length - start))


def shards_on_demand() -> contextlib.AbstractContextManager[Any]:
    """Keep the cost of sharding from growing with the ranks."""
    return mock.patch("torch.distributed.fsdp._fully_shard._fsdp_param._chunk_with_empty", _Shards)


def instead_of_pipelines(refuse: Callable[..., None]) -> contextlib.AbstractContextManager[Any]:
    return mock.patch("torch.distributed.pipelining.stage._PipelineStageBase.__init__", refuse)


def called_by_fsdp() -> bool:
    """Whether FSDP itself started the running collective, and not a model inside it."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller: str = next((name for name in names if not name.startswith(_PLUMBING)), "")
    return caller.startswith("torch.distributed.fsdp")


@contextlib.contextmanager
def around_bucketing(context: Callable[[], Any]) -> Iterator[None]:
    """Run each function in which DDP makes its buckets inside a fresh `context()`."""

    def inside(owner: type, name: str) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(owner, name, context()(getattr(owner, name)))

    with (
        inside(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper"),
        inside(distributed.Reducer, "_rebuild_buckets"),
    ):
        yield


def settle_buckets() -> None:
    """DDP regroups its buckets at the start of its second step, and never again."""
    for model in alive(torch.nn.parallel.DistributedDataParallel):
        if hasattr(model, "reducer") and model.reducer._rebuild_buckets():
            model._has_rebuilt_buckets = True


def replicate(model: torch.nn.Module, **options: Any) -> None:
    """Apply DDP in place, for code that goes on calling the model itself."""
    wrapper: Any = torch.nn.parallel.DistributedDataParallel(model, **options)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: wrapper._pre_forward(*args, **kwargs), with_kwargs=True
    )
    model.register_forward_hook(lambda _, __, output: wrapper._post_forward(output))
