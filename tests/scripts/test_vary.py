"""Comparing values of a script's arguments."""

import pytest

from torchgauge.cli.options import parse_settings
from torchgauge.measure.points import measure_point
from torchgauge.records.options import Options
from torchgauge.workloads.scripts import planning
from torchgauge.workloads.sources import resolve


@pytest.fixture
def benched(launcher, write_script):
    def run(text, values):
        source = resolve(write_script(text), True, ["{value}"], vary={"value": values})
        options = Options(rounds=2, budget_s=0.05, warmup_s=0.0, max_warmup_s=0.1)
        return measure_point(launcher, launcher.plan(source).cases, options)

    return run


def codes(result):
    return {each.code for each in result.findings}


def test_values_reach_the_script_as_they_were_typed():
    given = parse_settings(("lr=1e-3,0.10,2,False", 'flag=--amp,""'), "--vary", as_text=True)
    source = resolve(__file__, True, ["--lr={lr}", "{flag}", "", '{"a": 1}'], vary=given)
    filled = [planning.arguments(case) for case in planning.plan(source, {}, None).cases]
    assert filled[0] == ["--lr=1e-3", "--amp", "", '{"a": 1}']
    assert [each[0] for each in filled[1::2]] == ["--lr=1e-3", "--lr=0.10", "--lr=2", "--lr=False"]
    assert filled[1][1:] == ["", '{"a": 1}']


def test_an_unseeded_script_with_dropout_is_checked_by_its_loss_and_updates(benched, tmp_path):
    baseline, workers, accumulated, wrong, broken = benched(
        """
        how, net = sys.argv[1], nn.Sequential(nn.Dropout(0.1), net)
        assert how != "broken"
        data = TensorDataset(torch.randn(480, 8))
        loader = DataLoader(data, 8, shuffle=True, num_workers=2 * (how == "workers"))
        optimizer = torch.optim.SGD(net.parameters(), 0.02 if how == "wrong" else 0.01)
        for (batch,) in loader:
            optimizer.zero_grad()
            for part in batch.chunk(2 if how == "accumulated" else 1):
                (net(part).square().sum() / 8).backward()
            optimizer.step()
        (HERE / "saved").touch()
        """,
        ["plain", "workers", "accumulated", "wrong", "broken"],
    )
    assert "script_steps" in codes(baseline) and baseline.verdict == "baseline"
    assert [(each.status, each.agreement) for each in (workers, accumulated)] == [("ok", "confirmed")] * 2
    assert wrong.status == "mismatch"
    assert broken.status == "failed" and "train.py raised AssertionError" in broken.failure.message
    assert not (tmp_path / "saved").exists()


def test_a_script_of_a_few_steps_is_compared(benched):
    text = "with torch.no_grad():\n    for _ in range(7): net(x * float(sys.argv[1]))"
    baseline, same, other = benched(text, ["1", "1.0", "2"])
    assert "short_script" in codes(baseline)
    assert (same.status, same.agreement, other.status) == ("ok", "confirmed", "mismatch")


def test_a_loader_gains_nothing_while_the_others_take_their_turns(benched):
    """Two workers that sleep for 30 ms a batch cannot give one in under 15 ms, on any machine."""
    alone, two = benched(
        """
        class Slow(TensorDataset):
            def __getitem__(self, at):
                time.sleep(0.03)
                return super().__getitem__(at)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for (batch,) in DataLoader(Slow(torch.randn(10**4, 8)), num_workers=int(sys.argv[1])):
            net(batch).mean().backward()
            optimizer.step()
        """,
        [0, 2],
    )
    assert alone.median_s >= 0.03 and two.median_s >= 0.0135
