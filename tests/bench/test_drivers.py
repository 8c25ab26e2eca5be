"""Steps that own their loop, and transforms that are applied to a step from outside."""

import msgspec
import pytest

import torchgauge as tg
from torchgauge.measure.points import measure_point
from torchgauge.records.options import Options
from torchgauge.records.transforms import Autocasting, Checkpointing, Compiling, Place, Transform
from torchgauge.workloads.sources import resolve

BRIEF = Options(rounds=2, budget_s=0.01, warmup_s=0.0, max_warmup_s=0.05)
LOOP = """
from torchgauge.workloads.loops import Loop

@tg.workload(compare={{"rate": [0.1, 0.1 + 1e-9, 0.2]}})
def work(rate):
    net, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    def main(end_step):
        optimizer = torch.optim.SGD(net.parameters(), rate)
        for _ in range({steps}):
            loss = net(x).square().mean()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            end_step(loss)
    return Loop(main)
"""


def test_a_loop_is_timed_and_checked_step_by_step(run):
    results = run(LOOP.format(steps=10**9))
    assert [(each.status, each.agreement) for each in results] == [
        ("ok", None),
        ("ok", "confirmed"),
        ("mismatch", None),
    ]
    assert results[1].speedup and results[1].peak_bytes


def test_a_loop_that_ends_too_soon_says_so(run):
    with pytest.raises(tg.InputError, match="ended after 2 steps"):
        run(LOOP.format(steps=2))


def test_transforms_make_variants_of_a_step_that_has_none(launcher, write_workload):
    path = write_workload("""
        from torch import nn

        class Block(nn.Sequential): ...

        @tg.workload
        def work():
            net = nn.Sequential(*(Block(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(6)))
            x = torch.randn(512, 32)
            return lambda: (net.zero_grad(), net(x).float().square().mean().backward())
    """)
    (plain,) = launcher.plan(resolve(path)).cases
    changes = [
        (),
        (Checkpointing(places=(Place("Sequential", parts=("*",)),)),),
        (Autocasting(),),
        (Compiling(backend="eager"),),
    ]
    assert msgspec.json.decode(msgspec.json.encode(changes), type=list[tuple[Transform, ...]]) == changes
    cases = [msgspec.structs.replace(plain, transforms=each) for each in changes]
    baseline, checkpointed, halved, compiled = measure_point(launcher, cases, BRIEF)
    assert {each.agreement for each in (checkpointed, halved, compiled)} == {"confirmed"}
    assert (
        checkpointed.peak_bytes < 0.5 * baseline.peak_bytes and halved.peak_bytes < 0.7 * baseline.peak_bytes
    )


def test_float16_trains_alike_with_a_scaled_loss_and_clipping(launcher, write_workload):
    path = write_workload("""
        @tg.workload
        def work():
            net, x = torch.nn.Linear(64, 64), torch.randn(32, 64)
            optimizer = torch.optim.SGD(net.parameters(), 1e3)
            def step():
                optimizer.zero_grad()
                (1e-5 * net(x).float().square().mean()).backward()
                torch.nn.utils.clip_grad_norm_(net.parameters(), 1e-4)
                optimizer.step()
            return step
    """)
    (plain,) = launcher.plan(resolve(path)).cases
    changes = [(), (Autocasting("float16", scales_loss=True),), (Autocasting("float16"),)]
    _, scaled, bare = measure_point(
        launcher, [msgspec.structs.replace(plain, transforms=c) for c in changes], BRIEF
    )
    assert (scaled.status, scaled.agreement, bare.status) == ("ok", "confirmed", "mismatch")
