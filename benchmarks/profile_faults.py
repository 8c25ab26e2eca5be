"""Plant one fault in a training script, and see whether `profile --script` opens with it and with its line.

    python benchmarks/profile_faults.py [--forms first|second] [NAME ...]

Each fault has two scripts, written differently. The second forms were not run while the rules were written.
A line that may be named ends in `# here`. A synchronisation needs a GPU, so a trace from an H100 stands in
for its script. A healthy script must get no answer. The output is a Markdown table.
"""

import argparse
import os
import tempfile
import textwrap
import time
from pathlib import Path

import torchgauge as tg
from torchgauge import units

CODES = {
    "input": ("input_wait", "python_pauses"),
    "sync": ("synchronisation",),
    "padding": ("mostly_padding",),
    "recompiles": ("many_recompiles",),
    "optimizer": ("unfused_optimizer",),
    "leak": ("memory_growth",),
    "healthy": (None,),
}
IMPORTS = """\
import random, time
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
"""
MLP = """
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters())
"""
FIRST = {
    "input": MLP + """
class Files(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.0001)
        return torch.randn(256), index % 10

for x, y in DataLoader(Files(), batch_size=128):  # here
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
""",
    "padding": """
layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
model = nn.Sequential(nn.Embedding(1000, 64), layer, nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10_000):
    ids = torch.randint(1, 1000, (16, 128)) * (torch.arange(128) < torch.randint(5, 40, (16, 1)))
    loss = F.cross_entropy(model(ids)[:, 0], ids[:, 0] % 2)  # here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    "recompiles": MLP + """
compiled = torch.compile(model, dynamic=False, backend="aot_eager")
for _ in range(10_000):
    x = torch.randn(random.randint(200, 300), 256)
    compiled(x).square().mean().backward()  # here
    optimizer.step()
    optimizer.zero_grad()
""",
    "optimizer": """
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24)))
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
for _ in range(10_000):
    model(torch.randn(4, 256)).square().mean().backward()
    optimizer.step()  # here
    optimizer.zero_grad()
""",
    "leak": MLP + """
features = []
for _ in range(10_000):
    hidden = model[:2](torch.randn(256, 256))
    model[2:](hidden).square().mean().backward()
    features.append(hidden.detach())  # here
    optimizer.step()
    optimizer.zero_grad()
""",
    "healthy": MLP + """
data, losses = torch.randn(8, 1024, 256), []
for step in range(10_000):
    loss = model(data[step % 8]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
""",
}  # fmt: skip
SECOND = {
    "input": """
def read_images(count):
    while True:
        pixels = np.sort(np.random.rand(count, 3, 256, 256), axis=-1)  # here
        yield torch.from_numpy(pixels[..., ::8, ::8]).float(), torch.randint(10, (count,))

def main():
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10))
    net(torch.zeros(2, 3, 32, 32))
    sgd = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    for _, (images, labels) in zip(range(5000), read_images(16)):
        sgd.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        sgd.step()

main()
""",
    "padding": """
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rnn, self.tags = nn.Embedding(500, 64), nn.GRU(64, 128), nn.Linear(128, 9)

    def forward(self, batch):
        return self.tags(self.rnn(self.words(batch["words"]))[0])

def collate(sentences):
    words = nn.utils.rnn.pad_sequence(sentences, padding_value=1)
    return {"tags": torch.where(words == 1, -100, words % 9), "words": words}

lengths = [random.randint(60, 90) if at % 16 == 0 else random.randint(3, 15) for at in range(20_000)]
tagger = Tagger()
adam = torch.optim.Adam(tagger.parameters())
for batch in DataLoader([torch.randint(2, 500, (n,)) for n in lengths], 48, collate_fn=collate):
    scores = tagger(batch)  # here
    F.cross_entropy(scores.flatten(0, 1), batch["tags"].flatten()).backward()
    adam.step()
    adam.zero_grad()
""",
    "recompiles": """
torch._dynamo.config.recompile_limit = 1000
torch._dynamo.config.automatic_dynamic_shapes = False

class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Conv1d(16, 32, 3), nn.Linear(32, 4)

    def forward(self, audio):  # here
        return self.outer(self.inner(audio).relu().mean(-1))

def train(net, clips):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for clip in clips:
        optimizer.zero_grad()
        net(clip).logsumexp(-1).mean().backward()
        optimizer.step()

train(torch.compile(Pooler(), backend="eager"), (torch.randn(8, 16, 100 + at) for at in range(900)))
""",
    "optimizer": """
class Signed(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p))
            p -= 1e-4 * (torch.sign(0.9 * mean + 0.1 * p.grad) + 0.01 * p)
            mean.copy_(0.99 * mean + 0.01 * p.grad)

net = nn.Sequential(nn.EmbeddingBag(20_000, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
signed = Signed(net.parameters(), {})
for (bags,) in DataLoader(TensorDataset(torch.randint(20_000, (100_000, 12))), batch_size=16):
    net.zero_grad()
    net(bags).square().mean().backward()
    signed.step()  # here
""",
    "leak": """
class Meter:
    def __init__(self):
        self.by_step = {}

    def note(self, step, value):
        self.by_step[step] = value  # here

def fit():
    net, meter = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 1, 3)), Meter()
    optimizer = torch.optim.RMSprop(net.parameters())
    for step in range(5000):
        images = torch.rand(random.randint(8, 16), 1, 40, 40)
        optimizer.zero_grad()
        F.mse_loss(net(images), images[..., 2:-2, 2:-2]).backward()
        optimizer.step()
        sharpness = net(images).std()
        meter.note(step, sharpness)

fit()
""",
    "healthy": """
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(300, 64), nn.Linear(64, 300)
        self.layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)

    def forward(self, ids, padding_mask):
        return self.head(self.layer(self.words(ids), src_key_padding_mask=padding_mask))

reader, recent = Reader(), []
optimizer = torch.optim.AdamW(reader.parameters())
for epoch in range(1000):
    for length in (96, 104, 112, 120, 128):
        hidden = torch.arange(length) >= torch.randint(length - 12, length + 1, (24, 1))
        ids = torch.randint(1, 300, (24, length)).masked_fill(hidden, 0)
        logits = reader(ids, hidden)
        F.cross_entropy(logits.transpose(1, 2), ids, ignore_index=0).backward()
        nn.utils.clip_grad_norm_(reader.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        recent = [*recent[-3:], logits.detach()]
""",
}


def of_script(text: str, folder: Path):
    """The answer, the step's time, and the lines that would be right."""
    path = folder / "train.py"
    path.write_text(text := IMPORTS + textwrap.dedent(text))
    (result,) = tg.profile(script=path, threads=1).results
    marked = [f"train.py:{at}" for at, line in enumerate(text.splitlines(), 1) if line.endswith("# here")]
    return result.answer, result.step_us, marked or [None]


def of_recorded_sync():
    data = Path(os.environ.get("TORCHGAUGE_DATA") or Path(__file__).parents[2] / "shared")
    (result,) = tg.trace(data / "gpu_runs" / "traces" / "planted_sync.json.gz").results
    return result.answer, result.step_us, [None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CODES))
    parser.add_argument("--forms", choices=["first", "second"])
    arguments = parser.parse_args()
    print("| Fault | Form | Step | Answer | At stake | First | Line | Took |\n" + "|---" * 8 + "|")
    for form, scripts in {"first": FIRST, "second": SECOND}.items():
        for name in arguments.names if arguments.forms in (None, form) else ():
            if name == "sync" and form == "second":
                continue
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                answer, step_us, lines = (
                    of_recorded_sync() if name == "sync" else of_script(scripts[name], Path(folder))
                )
            code, line, share = (answer.code, answer.line, answer.share) if answer else (None, None, None)
            cells = [
                name, form, units.microseconds(step_us), code or "none", units.share(share) if share else "",
                "yes" if code in CODES[name] else "NO", "right" if line in lines else f"WRONG: {line}",
                f"{time.monotonic() - began:.0f} s",
            ]  # fmt: skip
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
