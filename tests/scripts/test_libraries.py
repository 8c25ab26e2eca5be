"""Scripts that leave their loop to a library."""

import importlib.util

import pytest

GPT = """
import transformers
config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, eos_token_id=None)
model = transformers.GPT2LMHeadModel(config)
"""


def needs(*libraries):
    absent = [name for name in libraries if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")


def how_found(result):
    return next(each.message for each in result.findings if each.code == "script_steps")


def module_calls(result, name):
    return next(each.calls for each in result.modules if each.name == name)


@pytest.fixture(scope="module", autouse=True)
def imported_once(launcher):
    launcher.expect("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


@needs("transformers", "accelerate")
def test_the_trainer_of_transformers(profiled, tmp_path):
    result = profiled(
        GPT
        + """
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 50, (24, 8))]
arguments = transformers.TrainingArguments(
    HERE / "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=3,
    eval_strategy="epoch", save_strategy="epoch", use_cpu=True, report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
trainer.train()
trainer.save_model(HERE / "out")
(HERE / "out" / "done").touch()
"""
    )
    assert "AdamW.step() to the end of the next (train.py:24), and has 2 backward" in how_found(result)
    assert module_calls(result, "GPT2LMHeadModel") == 2
    assert not list((tmp_path / "out").iterdir())


@needs("transformers")
@pytest.mark.parametrize(("step", "calls"), [(None, 1), ("generate", 5), ("model.generate", 5)])
def test_generate(profiled, step, calls):
    text = "while True: model.eval().generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=5)"
    result = profiled(GPT + text, step=step)
    assert module_calls(result, "GPT2LMHeadModel") == calls


@needs("transformers")
def test_one_long_generation_is_measured_by_its_tokens(profiled):
    result = profiled(GPT + "model.eval().generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=40)")
    assert "one call of GPT2LMHeadModel" in how_found(result)
    assert module_calls(result, "GPT2LMHeadModel.lm_head") == 1


@needs("lightning")
def test_lightning(profiled, tmp_path):
    result = profiled("""
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net
            def training_step(self, batch):
                return self.net(batch[0]).mean()
            def validation_step(self, batch):
                self.log("loss", self.net(batch[0]).argmax().float())
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        loader = DataLoader(TensorDataset(torch.randn(48, 8)), 4)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=4, accumulate_grad_batches=2, default_root_dir=HERE / "out"
        )
        trainer.fit(Task(), loader, loader)
        (HERE / "done").touch()
        """)
    assert "Adam.step()" in how_found(result) and module_calls(result, "Task.net") == 2
    assert "aten::argmax" not in {each.name for each in result.operators}
    assert not (tmp_path / "done").exists() and not list(tmp_path.rglob("*.ckpt"))
