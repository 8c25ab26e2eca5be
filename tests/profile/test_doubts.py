"""Findings about how far a profile can be trusted."""

import torch
from msgspec.structs import replace
from torch import nn

from torchgauge.estimates import devices
from torchgauge.explain.findings import about_result, find_limits
from torchgauge.records.base import Cause, Explanation
from torchgauge.records.profile import ProfileResult
from torchgauge.workers.machine import environment


def codes(findings):
    return {each.code for each in findings}


def test_much_of_a_gap_is_unexplained():
    def findings(rest_us, verdict="slower"):
        causes = [Cause("operator", "aten::mm", 100 - rest_us), Cause("unexplained", "", rest_us)]
        result = ProfileResult(workload="w", point={}, variant={}, status="ok", verdict=verdict)
        return codes(about_result(replace(result, explanation=Explanation(100, causes))))

    assert findings(30) == findings(-30) == {"unexplained"}
    assert findings(20) == findings(30, "same") == set()


def test_limits_that_are_missing_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHGAUGE_HOME", str(tmp_path))
    here = environment("cpu")
    assert codes(find_limits(None, here)[1]) == {"no_limits"}
    devices.save(replace(devices.find("t4"), key=devices.local_key(here), machine=devices.machine_of(here)))
    assert codes(find_limits(None, here)[1]) == set()
    assert codes(find_limits(None, replace(here, torch="1.0"))[1]) == {"stale_limits"}


def test_modules_inside_compiled_code_are_not_seen(profile_loop):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4, 4)
    compiled = torch.compile(net, backend="eager")
    assert "compiled_modules" in codes(profile_loop(lambda: compiled(x), net).findings)
    assert "compiled_modules" not in codes(profile_loop(lambda: net(x), net).findings)


def test_a_step_that_compiles_again_when_watched_has_no_modules(profile_target, write_workload):
    source = """
        @tg.workload()
        def work():
            net, x = torch.nn.Linear(4, 4), torch.randn(4, 4)
            finish = torch.compile(lambda y, watched: y.sin() if watched else y.sin() + 0, backend="eager")
            return lambda: finish(net(x), torch.autograd._profiler_enabled())
    """
    (result,) = profile_target(write_workload(source))
    assert "modules_untracked" in codes(result.findings)
    assert "Linear" not in [each.name for each in result.modules]
