"""Finding the steps of real scripts, and stopping them in time."""

import json

import pytest

from torchgauge.records.profile import Detail

TRAINING = """
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def train_step():
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
"""


def calls(result, operator):
    return sum(each.calls for each in result.operators if each.name == operator)


def finding(result, code="script_steps"):
    return next((each for each in result.findings if each.code == code), None)


def test_a_plain_loop_is_started_once_and_stopped_before_it_saves(profiled, tmp_path):
    result = profiled(
        """
        import json
        with open(HERE / "starts", "a") as file:
            print(json.dumps([__name__, sys.argv[1:], sys.path[0]]), file=file)
        loader = DataLoader(TensorDataset(torch.randn(10**5, 8)), 4, num_workers=2)
        optimizer = torch.optim.AdamW(net.parameters())
        try:
            for at, (batch,) in enumerate(loader, 1):
                net(batch).mean().backward()
                if at % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        finally:
            (HERE / "saved").touch()
        """,
        "--lr",
        "1e-3",
    )
    assert json.loads((tmp_path / "starts").read_text()) == ["__main__", ["--lr", "1e-3"], str(tmp_path)]
    assert not (tmp_path / "saved").exists()
    assert calls(result, "aten::addmm") == 6
    assert "AdamW.step() to the end of the next (train.py:23), and has 3 backward" in finding(result).message
    assert {"Net.first", "optimizer"} <= {each.name for each in result.modules}


@pytest.mark.parametrize("steps", [2, 3, 7, 15])
def test_a_short_script_gets_an_answer_for_any_length(profiled, tmp_path, steps):
    (tmp_path / "model.pt").write_text("the user's")
    later = ['torch.save(net, HERE / "model.pt")', 'open(HERE / "model.pt", "w")'][steps % 2]
    result = profiled(f"{TRAINING}for _ in range({steps}):\n    train_step()\n{later}")
    assert result.step_us > 0 and calls(result, "aten::addmm") == 2
    assert (tmp_path / "model.pt").read_text() == "the user's"


def test_a_short_script_gets_an_answer(profiled):
    result = profiled(f"{TRAINING}for _ in range(4):\n    train_step()")
    assert "ended after 4 steps" in finding(result, "short_script").message


def test_a_loop_of_warm_up_steps_is_not_the_end(profiled, tmp_path):
    result = profiled(
        TRAINING + 'for _ in range(3): train_step()\nopen(HERE / "log", "w")\nwhile True: train_step()'
    )
    assert (tmp_path / "log").exists() and not finding(result, "short_script")


def test_evaluation_and_checkpoints_between_epochs_are_left_out(profiled, tmp_path):
    result = profiled(
        TRAINING
        + """
while True:
    net.train()
    for _ in range(5):
        train_step()
    net.eval()
    with torch.no_grad():
        net(x).argmax()
    torch.save(net.state_dict(), HERE / "epoch.pt")
"""
    )
    assert (calls(result, "aten::addmm"), calls(result, "aten::argmax")) == (2, 0)
    assert "with evaluation" in finding(result).message and "were not written" in finding(result).message
    assert not (tmp_path / "epoch.pt").exists()


def test_earlier_checkpoints_outlive_what_follows_a_save(profiled, tmp_path):
    (tmp_path / "old").mkdir()
    names = ["last.pt", "best.pth.tar", "epoch1.pt", "old/model.pt", "weights", "opened.pt", "aliased.pt"]
    for name in names:
        (tmp_path / name).write_text(name)
    result = profiled(
        TRAINING
        + """
import shutil
from torch import save
while True:
    for _ in range(5):
        train_step()
    torch.save(net.state_dict(), HERE / "last.pt")
    shutil.copyfile(HERE / "last.pt", HERE / "best.pth.tar")
    (HERE / "epoch1.pt").unlink(missing_ok=True)
    shutil.rmtree(HERE / "old", ignore_errors=True)
    (HERE / "scratch").touch()
    torch.save(net.state_dict(), HERE / "scratch")
    os.replace(HERE / "scratch", HERE / "weights")
    with open(HERE / "opened.pt", "wb") as file:
        torch.save(net.state_dict(), file)
    save(net.state_dict(), HERE / "aliased.pt")
    (HERE / "log.new").write_text("logged")
    os.replace(HERE / "log.new", HERE / "log")
"""
    )
    assert [(tmp_path / name).read_bytes() for name in names] == [name.encode() for name in names]
    assert (tmp_path / "log").read_text() == "logged" and not finding(result, "short_script")


def test_no_range_lasts_from_one_capture_into_the_next(profiled, tmp_path):
    profiled(
        TRAINING
        + """
starts, enable = [], torch.autograd.profiler._enable_profiler
torch.autograd.profiler._enable_profiler = lambda *args: (starts.append(0), enable(*args))[1]
while True:
    was_on, before = torch.autograd._profiler_enabled(), len(starts)
    train_step()
    if torch.autograd._profiler_enabled() and len(starts) > before:
        (HERE / ("spanned" if was_on else "began")).touch()
"""
    )
    assert (tmp_path / "began").exists() and not (tmp_path / "spanned").exists()


def test_an_update_that_a_scaler_skips_still_ends_a_step(profiled):
    result = profiled("""
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.01), torch.amp.GradScaler("cpu")
        for at in range(10**9):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = net(x).float().mean() * (float("inf") if at % 4 == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update(1024.0)
        """)
    assert calls(result, "aten::addmm") == 2 and "a skipped update" in finding(result).message


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_a_step_has_a_whole_round_of_two_optimizers(profiled, critic_steps):
    result = profiled(f"""
        critic = nn.Linear(1, 1)
        ours, theirs = torch.optim.Adam(net.parameters()), torch.optim.SGD(critic.parameters(), 0.01)
        while True:
            for _ in range({critic_steps}):
                critic(x[:, :1]).mean().backward()
                theirs.step()
            critic(net(x)).mean().backward()
            ours.step()
        """)
    assert calls(result, "aten::addmm") == 3 + critic_steps and "2 optimizers" in finding(result).message


@pytest.mark.parametrize(
    "text",
    [
        "unused = torch.optim.Adam(Net().parameters())\n" + TRAINING + "while True: train_step()",
        "for _ in range(10**3): net(x)\n" + TRAINING + "while True: train_step()",
        TRAINING + "while True: optimizer.step(lambda: net(x).sum().backward())",
        TRAINING + "step = torch.compile(train_step, backend='eager')\nwhile True: step()",
        "net = torch.compile(net, backend='eager')\n" + TRAINING + "while True: train_step()",
        "own = {p: torch.optim.SGD([p], 0.01) for p in net.parameters()}\n"
        "for p in own: p.register_post_accumulate_grad_hook(lambda p: own[p].step())\n"
        "while True: net(x).mean().backward()",
    ],
    ids=["unused optimizer", "evaluation first", "closure", "compiled step", "compiled model", "in backward"],
)
def test_other_ways_to_train(profiled, text):
    result = profiled(text)
    assert (calls(result, "aten::addmm"), calls(result, "aten::relu")) == (2, 1)
    assert "SGD.step()" in finding(result).message


@pytest.mark.parametrize("model", ["net", "torch.compile(net, backend='eager')", "torch.jit.trace(net, x)"])
def test_inference_goes_by_the_largest_module(profiled, model):
    result = profiled(f"""
        model, head, plain = {model}, nn.Linear(1, 2), nn.Tanh()
        head(x[:, :1])
        with torch.inference_mode():
            while True:
                head(model(plain(x)))
        """)
    assert (calls(result, "aten::addmm"), calls(result, "aten::tanh")) == (3, 1)
    assert "from one call of" in finding(result).message and "Linear" not in finding(result).message


@pytest.mark.parametrize(
    ("name", "products"),
    [("both", 4), ("main.nested", 2), ("helper", 2), ("lib.helper", 2), ("Net", 2), ("net.second", 2)],
)
def test_step_names_a_function_or_a_module(profiled, tmp_path, name, products):
    (tmp_path / "lib.py").write_text("def helper(net, x):\n    return net(x)\n")
    text = """
        from lib import helper
        def main():
            def nested():
                return helper(net, x)
            def both():
                return nested(), nested()
            while True:
                both()
        main()
        """
    result = profiled(text, step=name)
    assert calls(result, "aten::addmm") == products


def test_frames_and_allocations_are_recorded_across_steps(profiled):
    result = profiled(TRAINING + "while True: train_step()", detail=Detail(True, True, True))
    assert any(each.name.startswith("forward (train.py") for each in result.functions) and result.memory
