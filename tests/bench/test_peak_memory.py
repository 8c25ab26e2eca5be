"""Peak memory: real tensors on the CPU, and CUDA's pools on snapshots of the shape that torch documents."""

import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchgauge._torch.allocations import peak_bytes
from torchgauge.measure.device_peak import accelerator_peak
from torchgauge.workers import machine

MIB = 2**20
# Every way of loading leaves 8 MiB in tensors.
SHARING = """
    import numpy, pathlib
    FILE = pathlib.Path(__file__).with_name("weights")

    class Tagged(torch.Tensor): pass

    def weights(count=8):
        return {{str(n): torch.ones(2**18) for n in range(count)}}

    def mapped(count=8):
        torch.save(weights(count), FILE)
        return torch.load(FILE, mmap=True)

    def safetensors(one_by_one):
        from safetensors import safe_open, torch as files
        files.save_file(weights(), FILE)
        if one_by_one:
            return [safe_open(FILE, "pt").get_tensor(str(n)) for n in range(8)]
        return files.load_file(FILE)

    def views(array):
        return [torch.from_numpy(part) for part in (array[:9], array, array[9:], array[2**19:], array[:5])]

    def cycle():
        dropped = [weights()]
        dropped.append(dropped)
        return weights()

    @tg.workload
    def work():
        kept = {}
        return lambda: len(kept)
"""


def test_peak_memory_counts_setup_and_temporaries_but_not_what_setup_freed(run):
    (result,) = run("""
        import numpy
        AT_IMPORT = torch.ones(2**18)

        @tg.workload
        def work():
            torch.ones(2**24)
            kept, borrowed = torch.ones(2**20), torch.from_numpy(numpy.ones(2**18))
            return lambda: (kept * 2).sum() + borrowed[0]
    """)
    assert result.peak_bytes == pytest.approx((1 + 4 + 2 + 4) * MIB, rel=0.01)


@pytest.mark.parametrize(
    "load",
    [
        "mapped()",
        "list(mapped(24).values())[:8]",
        "safetensors(one_by_one=False)",
        "safetensors(one_by_one=True)",
        "views(numpy.ones(2**20))",
        "views(torch.ones(2**21).numpy())",
        "views(numpy.memmap(FILE, 'float64', 'w+', shape=2**20))",
        "[each.share_memory_() for each in weights().values()]",
        "Tagged(torch.from_numpy(numpy.ones(2**21, 'float32')))",
        "cycle()",
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mapped files")
def test_shared_and_mapped_memory_counts_once(run, load):
    if "safetensors" in load:
        pytest.importorskip("safetensors")
    (result,) = run(SHARING.format(load))
    assert result.peak_bytes == pytest.approx(8 * MIB, rel=0.01)


spans = st.builds(lambda start, size: range(start, start + size), st.integers(0, 99), st.integers(0, 30))


@given(st.lists(spans), st.dictionaries(st.sampled_from(range(0, 100, 10)), st.integers(1, 10)))
def test_every_address_counts_once(storages, allocations):
    addresses = set().union(*storages, *(range(at, at + size) for at, size in allocations.items()))
    setup = [(500, 99), (500, 0), *allocations.items()]
    assert peak_bytes([*setup, (500, 7), (500, 0)], len(setup), storages, []) == len(addresses) + 7


def segment(total, allocated, pool=(0, 0), device=0):
    sizes = {"total_size": total * MIB, "allocated_size": allocated * MIB, "active_size": allocated * MIB}
    return {"device": device, "segment_pool_id": pool, "segment_type": "large", "stream": 0, **sizes}


PLAIN = [segment(20, 10), segment(80, 0)]
GRAPHS = [*PLAIN, segment(64, 2, (0, 1)), segment(4, 0, (1, 0)), segment(500, 0, (0, 2), device=1)]


@pytest.mark.parametrize(
    ("calls", "backend", "expected"),
    [
        ([(PLAIN, 0), (PLAIN, 70)], "native", 70),
        ([(GRAPHS, 0), (GRAPHS, 12)], "native", 10 + 64 + 4),
        ([(PLAIN, 0), (GRAPHS, 75), (GRAPHS, 12)], "native", 10 + 64 + 4),
        ([(GRAPHS, 0), (GRAPHS, 160)], "native", 168),
        ([(None, 0), (None, 70)], "cudaMallocAsync", 70),
    ],
    ids=["eager", "replayed", "recorded in the call", "never above reserved", "no snapshots"],
)
def test_the_pools_of_cuda_graphs_count(monkeypatch, calls, backend, expected):
    """`calls` has the segments and the counter's peak before the first call, and after each."""
    calls, gpu = list(calls), torch.device("cuda", 0)
    answers = {
        "memory_snapshot": lambda: calls[0][0],
        "max_memory_allocated": lambda _: calls[0][1] * MIB,
        "max_memory_reserved": lambda _: sum(s["total_size"] for s in calls[0][0] if s["device"] == 0),
        "reset_peak_memory_stats": lambda _: None,
        "get_allocator_backend": lambda: backend,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(machine, "devices_in_use", lambda _: [gpu])
    assert accelerator_peak(SimpleNamespace(device=gpu, advance=lambda _: calls.pop(0))) == expected * MIB


@pytest.mark.gpu
def test_a_replayed_graph_takes_the_memory_of_its_eager_step(run):
    source = """
        @tg.workload(compare={"graph": [False, True]})
        def work(graph, device):
            x = torch.ones(2**13, device=device)
            step = lambda: (x[:, None] + x).sum(0)
            if not graph:
                return step
            step()
            with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
                output = step()
            return lambda: (recorded.replay(), output)[1]
    """
    eager, replayed = run(source, device="cuda")
    assert 256 * MIB <= eager.peak_bytes <= replayed.peak_bytes < 1.2 * eager.peak_bytes
