"""The answer to "why is this slow?": each cause is found with its line, and a healthy step gets none."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchgauge as tg
from torchgauge.explain import lifetimes, padding
from torchgauge.explain.advising import advise
from torchgauge.explain.lifetimes import EVER, AllocatorEvent, MemoryBlock
from torchgauge.explain.tables import Analysis
from torchgauge.records.profile import Detail, EventCosts, ProfileRecord, ProfileResult
from torchgauge.traces.model import load
from torchgauge.traces.steps import find_steps
from torchgauge.workers.machine import environment

CAUSES = {"input_wait", "python_pauses", "mostly_padding", "many_recompiles", "memory_growth"}


def found(result, code):
    return next((each for each in result.findings if each.code == code), None)


def line_with(path, text):
    (number,) = (at for at, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path.name}:{number}"


def by_label(results):
    assert [each.failure for each in results] == [None] * len(results)
    return {next(iter(each.point.values())): each for each in results}


KEEPING = """
import collections

@tg.workload(sweep={"keeps": ["outputs", "graph", "saved", "window", "numbers", "joined", "vmap"]})
def work(keeps):
    net = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    x, history, state = torch.randn(64, 8), [], {"total": 0, "all": torch.zeros(0, 512)}
    window = collections.deque((torch.zeros(64, 512) for _ in range(40)), maxlen=40)

    def step():
        out = net(x)
        loss = out.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if keeps == "outputs":
            history.append(out.detach())
        elif keeps == "graph":
            state["total"] += loss
        elif keeps == "saved":
            history.append(net(x).sum())
        elif keeps == "window":
            window.append(out.detach())
        elif keeps == "numbers":
            history.append(loss.detach())
        elif keeps == "vmap":
            torch.vmap(torch.sum)(out.detach())
        elif keeps == "joined":
            state["all"] = torch.cat([state["all"], out.detach()])
        return loss.detach()

    return step
"""
OUTPUT_BYTES = 64 * 512 * 4


def test_kept_tensors_are_growth_with_their_line(profile_target, write_workload):
    path = write_workload(KEEPING)
    results = by_label(profile_target(path, detail=Detail(shapes=True, memory=True)))
    assert {keeps: each.growth_bytes for keeps, each in results.items()} == {
        "outputs": OUTPUT_BYTES, "graph": 0, "saved": OUTPUT_BYTES + 4, "window": 0,
        "numbers": 4, "joined": OUTPUT_BYTES, "vmap": 0,
    }  # fmt: skip
    lines = {
        keeps: f.evidence["line"] for keeps, each in results.items() if (f := found(each, "memory_growth"))
    }
    assert lines == {
        "outputs": line_with(path, "history.append(out"),
        "graph": line_with(path, "+= loss"),
        "saved": line_with(path, "append(net"),
        "joined": line_with(path, "torch.cat"),
    }
    leaking = results["outputs"]
    assert leaking.answer.code == leaking.findings[0].code == "memory_growth" and leaking.overflow_steps > 100
    kept = {(*each.shape, each.module, each.line) for each in leaking.peak_tensors if each.role == "kept"}
    assert kept == {(64, 512, "Sequential.1", line_with(path, "out = net"))}


def test_the_peak_is_made_of_named_tensors(profile_target, write_workload):
    path = write_workload("""
        @tg.workload
        def work():
            net = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 3000))
            optimizer, ids = torch.optim.Adam(net.parameters()), torch.arange(200) % 50

            def step():
                logits = net(ids)
                loss = torch.nn.functional.cross_entropy(logits, ids)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

            return step
    """)
    (result,) = profile_target(path, detail=Detail(shapes=True, memory=True))
    logits, loss = line_with(path, "logits = "), line_with(path, "loss = ")
    assert [(each.bytes, each.shape, each.dtype) for each in result.peak_tensors[:4]] == [
        (200 * 3000 * 4, [200, 3000], "float32")
    ] * 4
    assert sorted((each.role, each.line, each.module or "") for each in result.peak_tensors[:4]) == [
        ("activations", logits, "Sequential.1"), ("activations", loss, ""), *[("temporaries", loss, "")] * 2,
    ]  # fmt: skip
    weights = [each.role for each in result.peak_tensors if each.shape == [3000, 16]]
    assert sorted(weights) == ["optimizer_state", "optimizer_state", "parameters"]
    assert sum(each.bytes for each in result.peak_tensors) == result.peak_bytes
    assert result.peak_bytes == pytest.approx(4 * (4 * 200 * 3000 + 3 * (3000 * 17 + 800) + 200 * 18), abs=64)


PADDING = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up = torch.nn.Embedding(100, 64), torch.nn.Linear(64, 2048)

    def forward(self, x, attention_mask=None):
        x = x if x.is_floating_point() else self.embed(x)
        return self.up(x).tanh().sum()

@tg.workload(sweep={"batch": ["tokens", "mask", "features", "full", "trimmed"]})
def work(batch):
    net, real = Net(), torch.arange(96) < torch.tensor([4, 8, 12, 24] * 3)[:, None]
    ids = torch.randint(1, 100, real.shape)
    inputs = {
        "mask": {"attention_mask": real.long(), "x": ids},
        "features": {"x": torch.randn(*real.shape, 64) * real[..., None]},
        "full": {"x": ids},
    }.get(batch, {"x": ids * real})

    def train(inputs):
        return net(inputs["x"][:, :4]) if batch == "trimmed" else net(**inputs)

    return lambda: train(inputs)
"""


def test_padding_is_found_in_each_form(profile_target, write_workload):
    path = write_workload(PADDING)
    results = by_label(profile_target(path))
    padded = {batch: f.evidence for batch, each in results.items() if (f := found(each, "mostly_padding"))}
    assert {batch: (each["padding_share"], each["line"]) for batch, each in padded.items()} == dict.fromkeys(
        ("tokens", "mask", "features"), (0.875, line_with(path, "net(**inputs)"))
    )
    assert "leaves 50% padding" in found(results["tokens"], "mostly_padding").advice


@given(st.lists(st.integers(4, 20), min_size=2, max_size=9), st.sampled_from([0, 1, 50256]), st.booleans())
def test_lengths_are_those_that_were_padded(lengths, pad, left):
    real = np.arange(24) < np.array(lengths)[:, None]
    real = real[:, ::-1] if left else real
    ids = np.where(real, np.random.default_rng(0).integers(2, 50000, real.shape), pad)
    forms = {"input_ids": ids, "attention_mask": real.astype(int), "src_key_padding_mask": ~real}
    for name, values in forms.items():
        assert padding.lengths_of(name, values).real.tolist() == lengths, name


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", np.zeros((8, 32), int)),
        ("x", np.full((8, 32), 7)),
        ("x", np.tile(np.arange(32), (8, 1))),
        ("x", np.eye(32)[[1, 5, 9, 3]]),
        ("mask", np.tri(32, dtype=bool)),
        ("mask", ~np.tri(32, dtype=bool)),
        ("mask", np.tile(np.arange(32) < 30, (8, 1))),
        ("mask", np.random.default_rng(0).random((8, 32)) < 0.15),
        ("token_type_ids", np.tile(np.arange(32) > 4, (8, 1)).astype(int)),
        ("y", np.where(np.arange(32) < 28, -100, np.arange(256).reshape(8, 32))),
        ("x", np.maximum(np.random.default_rng(0).normal(size=(8, 32)), 0)),
    ],
)
def test_what_only_looks_like_padding(name, values):
    lengths = padding.lengths_of(name, values)
    assert lengths is None or lengths.share < 0.2


def test_labels_do_not_speak_for_the_tokens_of_their_shape():
    tags = np.where(np.arange(32)[:, None] < 6, np.arange(256).reshape(32, 8), -100)
    assert padding.lengths_of("tags", tags) is None


def test_changing_shapes_recompile(profile_target, write_workload):
    path = write_workload("""
        import itertools

        def score(x, scale):
            return x.sin().sum() * len(scale)

        @tg.workload(sweep={"way": ["static", "automatic", "values"]})
        def work(way):
            run = torch.compile(score, backend="eager", dynamic=False if way == "static" else None)
            sizes = itertools.cycle(range(2, 14))
            if way == "values":
                return lambda: run(torch.ones(3), "s" * next(sizes))
            return lambda: run(torch.ones(next(sizes)), "s")
    """)
    results = by_label(profile_target(path))
    assert not found(results["automatic"], "many_recompiles")
    for way, word in (("static", "shapes"), ("values", "values")):
        answer = results[way].answer
        assert (answer.code, answer.line) == ("many_recompiles", line_with(path, "def score"))
        assert answer.message.startswith(f"Changing {word} made score() recompile 7 times")
        assert "gave up" in answer.message


WAITING = """
import time

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4)

@tg.workload(sweep={"waits": ["loader", "sleep", "never"]})
def work(waits):
    batches = iter(torch.utils.data.DataLoader(Slow()))

    def step():
        x = next(batches) if waits == "loader" else torch.ones(1, 4)
        if waits == "sleep":
            time.sleep(0.03)
        return x.sin()

    return step
"""


def test_a_pause_outside_operators_has_its_line(profile_target, write_workload):
    path = write_workload(WAITING)
    results = by_label(profile_target(path))
    loader, sleep, never = results.values()
    assert (sleep.answer.code, sleep.answer.line) == ("python_pauses", line_with(path, "sleep(0.03)"))
    assert (loader.answer.code, loader.answer.line) == ("input_wait", line_with(path, "next(batches)"))
    evidence = loader.findings[0].evidence
    assert (evidence["inner"], evidence["made_at"]) == (line_with(path, "(0.02)"), line_with(path, "Slow())"))
    assert loader.answer.at_stake_us == pytest.approx(loader.answer.share * loader.step_us, rel=1e-3)
    assert never.answer is None and CAUSES.isdisjoint(each.code for each in never.findings)

    def opening(result):
        record = ProfileRecord(target="work", environment=environment("cpu"), results=[result])
        record.save(saved := path.with_suffix(".json"))
        assert tg.load(saved).results[0].answer == result.answer
        return " ".join(str(record).split("\n\n")[1].split())

    assert opening(loader).startswith(f"{loader.answer.message} What to change: {loader.answer.change}")
    assert opening(never).endswith("No large avoidable cost was found.")


@pytest.mark.parametrize(
    ("make", "blamed"),
    [
        (lambda p: torch.optim.AdamW(p), "fused=True"),
        (lambda p: torch.optim.Adam(p, foreach=True), "fused=True"),
        (lambda p: torch.optim.RMSprop(p), "torch.compile"),
        (lambda p: torch.optim.AdamW(p, fused=True), None),
        (lambda p: torch.optim.SGD(p), None),
    ],
    ids=["AdamW", "foreach", "RMSprop", "fused", "SGD"],
)
def test_which_optimizers_are_unfused(profile_loop, make, blamed):
    weights = [torch.nn.Parameter(torch.ones(4096)) for _ in range(30)]
    for each in weights:
        each.grad = torch.ones_like(each)
    finding = found(profile_loop(make(weights).step), "unfused_optimizer")
    assert blamed in finding.advice if blamed else finding is None


def advised(path, step_us):
    trace = load(path)
    result = ProfileResult(workload="w", point={}, variant={}, status="ok", step_us=step_us)
    advise(result, Analysis(trace, find_steps(trace), EventCosts(0, 0, 0)))
    return result


def test_an_optimizer_is_blamed_only_for_passes_that_fusing_saves(tmp_path):
    def answer(each_us):
        passes = ["add_", "mul_", "lerp_", "addcmul_", "sqrt", "div", "addcdiv_"]
        events = [
            ("user_annotation", "ProfilerStep#0", 0, 1000),
            ("user_annotation", "Optimizer.step#Adam.step", 0, 7 * each_us),
            *(("cpu_op", f"aten::{name}", at * each_us, each_us) for at, name in enumerate(passes)),
            ("cpu_op", "aten::mm", 7 * each_us, 1000 - 7 * each_us),
        ]
        rows = [
            {"ph": "X", "cat": cat, "name": name, "ts": 1 + ts, "dur": dur} for cat, name, ts, dur in events
        ]
        (tmp_path / "trace.json").write_text(json.dumps(rows))
        return advised(tmp_path / "trace.json", step_us=500).answer

    assert (answer(90).code, answer(90).at_stake_us) == ("unfused_optimizer", pytest.approx(630 / 2 * 2 / 3))
    assert answer(20) is None


@pytest.mark.parametrize(
    ("name", "step_us", "code"),
    [
        ("planted_sync", 800, "synchronisation"),
        ("planted_upload", 2500, "copies"),
        ("planted_clean", 500, None),
        ("resnet50_train_nhwc", None, None),
        ("resnet50_train_nhwc", 1, None),
        ("resnet50_train_nhwc", 10**6, "launch_bound"),
    ],
)
def test_on_a_gpu_only_idle_time_that_the_unprofiled_step_has_counts(public_data, name, step_us, code):
    answer = advised(public_data("gpu_runs") / "traces" / f"{name}.json.gz", step_us).answer
    assert (answer and answer.code) == code


def test_a_gpus_peak_is_its_allocators_with_what_no_tensor_explains():
    weight = MemoryBlock("cuda:0", 1, 1000, shape=[250], dtype="float32", role="parameters")
    old = MemoryBlock("cuda:0", 2, 500)
    changes = [(10, 2, -500, 1064), (20, 2, 2048, 3112), (30, 3, 512, 3624), (40, 2, -2048, 1576)]
    events = [AllocatorEvent(time, "cuda:0", *rest) for time, *rest in changes]
    blocks = lifetimes.follow_blocks([weight, old], events, [], [])
    assert [each.died_ns for each in blocks] == [EVER, 10, 40, EVER]
    peak, tensors = lifetimes.at_peak(blocks, events, 0, has_totals=True)
    assert (peak, [each.bytes for each in tensors]) == (3624, [2048, 1000, 512, 64])


@pytest.mark.gpu
def test_the_peak_and_growth_on_a_gpu(write_workload):
    path = write_workload("""
        @tg.workload
        def work(device):
            x, kept = torch.ones(256, 256, device=device), []
            return lambda: kept.append(x.repeat(16, 1).sin()[:4].clone()) or x[0, 0].item()
    """)
    (result,) = tg.profile(path, device="cuda", memory=True, rounds=2, steps=3, warmup=0).results
    assert result.growth_bytes == 4 * 256 * 4
    assert [(each.shape, each.line) for each in result.peak_tensors if each.bytes == 4 << 20][-1] == (
        [4096, 256], line_with(path, "kept.append"),
    )  # fmt: skip
