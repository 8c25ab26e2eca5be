"""`tune` on real steps. Gains are planted as sleeps, so that no result depends on the machine's speed."""

import math
import runpy
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest
from msgspec.structs import replace

import torchgauge as tg
from torchgauge.estimates import devices
from torchgauge.estimates.capturing import session
from torchgauge.measure.course import Course
from torchgauge.measure.stage import ending
from torchgauge.records import transforms as kinds
from torchgauge.records.options import Options
from torchgauge.records.transforms import Checkpointing, Place
from torchgauge.tuning.deadlines import LimitedStage
from torchgauge.tuning.measuring import watching
from torchgauge.tuning.planning import every_block
from torchgauge.tuning.survey import models_in
from torchgauge.workers.handle import WorkerError
from torchgauge.workers.launcher import Launcher
from torchgauge.workloads import recipes
from torchgauge.workloads.sources import Case, resolve

DEEP = """
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.attention = nn.LayerNorm(32), nn.MultiheadAttention(32, 2, batch_first=True)
            self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32))

        def forward(self, x):
            x = x + self.attention(*[self.norm(x)] * 3, need_weights=False)[0]
            return x + self.mlp(x)

    @tg.workload
    def work(device):
        deep = nn.Sequential(*(Block() for _ in range(4))).to(device)
        updater, x = torch.optim.SGD(deep.parameters(), 0.1), torch.randn({rows}, 64, 32, device=device)
        # paste
        def step():
            loss = deep(x).square().mean()
            loss.backward(), updater.step(), updater.zero_grad()
            return loss.detach()
        return step
"""


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")


def fates(result):
    return {" + ".join(each.changes): each.fate for each in result.tried}


def codes(result):
    return [each.code for each in result.findings]


def pasted(path, code):
    text = path.read_text()
    indent = text[: text.index("# paste")].rpartition("\n")[2]
    path.write_text(text.replace(f"{indent}# paste\n", textwrap.indent(code, indent)))
    return path


def test_an_overflow_in_float16_is_refused_however_fast(write_workload):
    path = write_workload("""
        import time
        from torchgauge._torch import settings
        settings.half_dtypes = lambda device: ["float16"]

        class Net(torch.nn.Linear):
            def forward(self, x):
                if not torch.is_autocast_enabled("cpu"):
                    time.sleep(0.01 if torch.is_inference_mode_enabled() else 0.03)
                return super().forward(x)

        @tg.workload
        def work():
            seer, x = Net(16, 16), 1e5 * torch.randn(8, 16)
            return lambda: seer(x)
    """)
    (result,) = tg.tune(path, threads=1, time=900).results
    assert fates(result)["autocast to float16"] == "mismatch"
    assert (
        result.best.code == "import torch as _torch\n\nseer.forward = _torch.inference_mode()(seer.forward)\n"
    )


def test_models_blocks_and_optimizers_are_found_by_watching(write_workload):
    path = write_workload("""
        from torch import nn

        @tg.workload
        def work():
            stage = lambda: nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()) for _ in range(2)))
            painter, unused = nn.Sequential(stage(), stage()), stage()
            critic = nn.Sequential(nn.Linear(24, 1))
            adam, loss = torch.optim.Adam(painter.parameters()), nn.MSELoss()
            def step():
                scores = critic(painter(torch.ones(8, 8, 32, 32)))
                loss(scores, torch.ones_like(scores)).backward(), adam.step()
                return len(unused)
            return step
    """)
    with Launcher(1) as launcher, launcher.worker() as worker:
        survey = worker.call(watching.survey, Case(resolve(path), "work", {}, {}), "cpu")
    painter, critic = survey.models
    assert (painter.place.variable, painter.image_dims, critic.place.variable) == ("painter", {4}, "critic")
    assert (painter.at(painter.blocks()).parts, critic.blocks()) == (("0.*", "1.*"), [])
    assert painter.place.size != critic.place.size and critic.place.returns_floats
    assert survey.trains and survey.optimizers == {"adam": ["fused", "foreach"]}
    assert survey.float32_products and "convolution" in survey.shares


def test_lines_for_a_compiled_model_reach_the_module_that_workers_change(write_workload, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    path = write_workload("""
        @tg.workload
        def work():
            fast = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8)), backend="eager")
            return lambda: fast(torch.ones(8, 8))
    """)
    with Launcher(1) as launcher, launcher.worker() as worker:
        survey = worker.call(watching.survey, Case(resolve(path), "work", {}, {}), "cpu")
    assert [each.place.variable for each in survey.models] == ["fast._orig_mod"]


def test_a_log_tells_models_of_one_class_apart_by_their_size(write_workload):
    path = write_workload("""
        @tg.workload
        def work(device):
            first, second = (torch.nn.Sequential(torch.nn.Linear(8, n)).to(device) for n in (8, 2))
            return lambda: second(first(torch.ones(8, 8, device=device)))
    """)
    with Launcher(1) as launcher, launcher.host(session.Captures, devices.find("a100-sxm-80")) as worker:
        log = worker.remote.log(Case(resolve(path), "work", {}, {}))
    assert [each.place.size for each in models_in(log)] == [72, 18]


def test_each_of_two_twins_is_changed_once():
    import torch

    from torchgauge.workloads.transforming import apply

    class Tower(torch.nn.Linear): ...

    twins = [Tower(2, 2), Tower(2, 2)]
    places = tuple(Place("Tower", size=6, variable=name) for name in ("left", "right"))
    apply([Checkpointing(places=places)], torch.device("cpu"), list)
    assert [each.forward.args[0].__self__ for each in twins] == twins


def test_a_plan_fits_half_the_peak_and_recomputes_less_than_everything(write_workload):
    path = write_workload(DEEP.format(rows=8))
    brief = {"rounds": 2, "budget": 0.01, "warmup": 0, "threads": 1}
    limit = tg.bench(path, **brief).results[0].peak_bytes // 2
    record = tg.tune(path, threads=1, memory=limit, time=900)
    (result,) = record.results
    assert record.passed() and result.best.peak_bytes <= limit
    peaks = [each.peak_bytes for each in result.curve]
    assert peaks[0] > 1.9 * limit and peaks[-1] < 0.9 * result.best.peak_bytes and len(peaks) >= 4
    (again,) = tg.bench(pasted(path, result.best.code), **brief).results
    assert again.peak_bytes == pytest.approx(result.best.peak_bytes, rel=0.01)


def test_an_absent_gpu_is_ranked_by_estimates_and_told_what_holds_its_memory(write_workload, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    record = tg.tune(write_workload(DEEP.format(rows=8192)), device="a100-sxm-80", memory="100MB", time=900)
    (result,) = record.results
    assert result.best.fits is False and not record.passed()
    assert result.best.peak_bytes < result.peak_bytes / 3
    assert {"only_estimated", "over_limit"} <= set(codes(result))
    assert "held by" in result.findings[0].message and "Nothing fits in 95.4 MiB" in str(record)


def test_a_step_that_runs_out_of_memory_starts_from_checkpoints(write_workload):
    # An estimate's capture, which has no memory to run out of, is told apart by its dispatch mode.
    short = """
            if "forward" not in vars(self) and not torch._C._len_torch_dispatch_stack():
                raise torch.OutOfMemoryError("CUDA out of memory")
            x = x + self.attention("""
    path = write_workload(DEEP.format(rows=2).replace("\n            x = x + self.attention(", short))
    (result,) = tg.tune(path, threads=1, time=900).results
    assert fates(result)[""] == "out_of_memory" and "baseline_checkpointed" in codes(result)
    assert any(each.startswith("checkpoint") for each in result.best.changes)
    assert "in deep.children():" in result.best.code


def test_a_script_gets_loader_workers(tmp_path):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import time, torch

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 10**5
            def __getitem__(self, at):
                time.sleep(0.01)
                return torch.randn(8, generator=torch.Generator().manual_seed(at))

        net = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(Slow(), 4):
            net(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    """)
    )
    (result,) = tg.tune(script=script, threads=1, time=900).results
    assert "loader workers" in result.best.changes[0] and "num_workers=" in result.best.code


def test_a_script_of_few_steps_is_surveyed(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\nnet = torch.nn.Linear(8, 8)\nadam = torch.optim.Adam(net.parameters())\n"
        "for _ in range(8):\n    net(torch.ones(8)).sum().backward(), adam.step()"
    )
    with Launcher(1) as launcher, launcher.worker() as worker:
        survey = worker.call(watching.survey, launcher.plan(resolve(None, script)).cases[0], "cpu")
    assert survey.trains and survey.optimizers == {"adam": ["fused", "foreach"]}


def test_what_follows_a_script_s_loop_is_not_counted_in_its_step(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import time, torch\nnet = torch.nn.Linear(8, 8)\nadam = torch.optim.Adam(net.parameters())\n"
        "for _ in range(8):\n    net(torch.ones(8)).sum().backward(), adam.step()\n"
        "net.register_forward_pre_hook(lambda *_: time.sleep(0.5))\nnet(torch.ones(8))"
    )
    with Launcher(1) as launcher, launcher.worker() as worker:
        survey = worker.call(watching.survey, launcher.plan(resolve(None, script)).cases[0], "cpu")
    assert survey.share("forward", "backward", "optimizer", "outside") == pytest.approx(1)


def test_names_are_those_of_the_setup_and_not_of_a_helper_or_a_loop(write_workload):
    path = write_workload("""
        def loss_of(m, x):
            return m(x).sum()

        @tg.workload
        def work():
            left, right = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)
            updaters = [torch.optim.Adam(each.parameters()) for each in (left, right)]
            def step():
                for net in (left, right):
                    loss_of(net, torch.ones(8)).backward()
                for each in updaters:
                    each.step()
            return step
    """)
    with Launcher(1) as launcher, launcher.worker() as worker:
        survey = worker.call(watching.survey, Case(resolve(path), "work", {}, {}), "cpu")
    assert [each.place.variable for each in survey.models] == ["left", "right"]
    assert set(survey.optimizers) == {"updaters[0]", "updaters[1]"}


@pytest.mark.parametrize("imports", ["import torch", "import functools, torch.nn", "import torch as th"])
def test_pasted_lines_leave_the_user_s_names_as_they_were(tmp_path, imports):
    (path := tmp_path / "own.py").write_text(
        textwrap.dedent(f"""
        {imports}
        def make():
            nn = {"th" if " as " in imports else "torch"}.nn
            block = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(3)))
            adam = {"th" if " as " in imports else "torch"}.optim.Adam(block.parameters())
            i = group = checkpoint = scaler = "mine"
            # paste
            return block, adam, [i, group, checkpoint, scaler]
    """)
    )
    place = Place("Sequential", variable="block", returns_floats=True)
    changes = [
        kinds.OptimizerKernels("fused", ("adam",)),
        Checkpointing(places=(replace(place, parts=("0", "1", "2.*")),)),
        kinds.Autocasting("float16", True, places=(place,)),
    ]
    made = runpy.run_path(str(pasted(path, recipes.code(changes, "cpu", path.read_text()))))
    net, adam, others = made["make"]()
    net(net[0][0].bias).sum().backward()
    assert others == ["mine"] * 4 and adam.param_groups[0]["fused"]
    assert ["forward" in vars(each) for each in (net, *net, net[2][0])] == [True, True, True, False, True]


def test_lines_for_the_top_of_a_script_import_torch_plainly():
    text = "import torch\ndef make():\n    return torch.nn.Linear(2, 2)\nmodel = make()"
    code = recipes.code([kinds.InferenceMode(places=(Place("Linear"),))], "cpu", text)
    assert code == "import torch\n\nmodel.forward = torch.inference_mode()(model.forward)\n"


def test_a_hugging_face_model_inside_the_user_s_own_can_be_checkpointed(write_workload):
    pytest.importorskip("transformers")
    path = write_workload("""
        from transformers import LlamaConfig, LlamaModel

        class Scorer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 9, "num_hidden_layers": 2}
                self.body = LlamaModel(LlamaConfig(**sizes, num_attention_heads=2))

            def forward(self, ids):
                return self.body(ids).last_hidden_state

        @tg.workload
        def work():
            scorer = Scorer()
            # paste
            return lambda: scorer(torch.ones(2, 8, dtype=torch.long)).sum().backward()
    """)
    with Launcher(1) as launcher:
        with launcher.worker() as worker:
            survey = worker.call(watching.survey, Case(resolve(path), "work", {}, {}), "cpu")
        changes = [every_block(survey.models), kinds.Autocasting(places=(survey.models[0].place,))]
        code = recipes.code(changes, "cpu", path.read_text())
        assert "scorer.body.config.use_cache = False" in code
        with launcher.worker() as worker:
            again = worker.call(watching.survey, Case(resolve(pasted(path, code)), "work", {}, {}), "cpu")
    assert again.trains


def test_a_deadline_holds_over_all_the_requests_to_a_worker(write_workload, tmp_path):
    path = write_workload(f"""
        @tg.workload
        def work():
            yield lambda: torch.ones(1)
            open({str(tmp_path / "cleaned")!r}, "w").close()
    """)
    with Launcher(1) as launcher:
        stage = LimitedStage(launcher, [Case(resolve(path), "work", {}, {})], Options())
        stage.ends, stage.usual_s = math.inf, None
        with pytest.raises(WorkerError) as raised, ending(stage.open(0)) as timer:
            timer.block(1)
            stage.ends = time.monotonic()
            timer.block(1)
    assert raised.value.failure.cause == "timeout" and (tmp_path / "cleaned").exists()


def test_a_limited_worker_uses_up_what_its_loader_gained(write_workload):
    path = write_workload("@tg.workload\ndef work():\n    return list")
    course = Course.__new__(Course)
    course._workers, course._spare = 2, 9
    with Launcher(1) as launcher:
        stage = LimitedStage(launcher, [Case(resolve(path), "work", {}, {})], Options())
        stage.ends, stage.usual_s = math.inf, None
        with mock.patch.object(worker := stage.open(0), "call") as call:
            course.catch_up(worker)
    assert call.call_args.args[1] == 9


def test_a_baseline_that_fails_is_the_result(write_workload, cli):
    done = cli("tune", write_workload("@tg.workload\ndef work():\n    return lambda: 1 / 0"))
    assert done.returncode == 1 and "ZeroDivisionError" in done.stdout and "Traceback" not in done.stderr


def test_ctrl_c_saves_and_prints_the_best_so_far(write_workload, tmp_path):
    path = write_workload("""
        import time

        class Net(torch.nn.Linear):
            def forward(self, x):
                time.sleep(0.001 if torch.is_inference_mode_enabled() else 0.03)
                return super().forward(x)

        @tg.workload
        def work():
            net, x = Net(8, 8), torch.randn(8, 8)
            return lambda: net(x)
    """)
    command = [
        sys.executable,
        "-m",
        "torchgauge",
        "tune",
        path,
        "--threads=1",
        "--json",
        tmp_path / "best.json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
        assert any("trying compile" in line for line in running.stderr)
        running.send_signal(signal.SIGINT)
        printed, _ = running.communicate()
    assert running.returncode == 130 and "net.forward = _torch.inference_mode()(net.forward)" in printed
    record = tg.load(tmp_path / "best.json")
    assert not record.complete and record.results[0].best.changes == ["inference mode"]
