"""The published whole-model runs, rebuilt as their authors ran them and captured."""

import csv
import hashlib
import pickle
from pathlib import Path

import timm
import torch
import transformers
from data_sets import data_set
from torch.nn import functional

from torchgauge.estimates import capture
from torchgauge.estimates.capture.session import FakeRun
from torchgauge.records.files import home
from torchgauge.workloads import Step


def table(name):
    with data_set(f"gpu_latencies/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def transformer_step(model, mode, batch, length):
    config = transformers.GPT2Config.from_json_file(data_set(f"gpu_latencies/model_configs/{model}.json"))
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").cuda()
    net.train(mode == "train")
    ids = torch.ones(int(batch), int(length), dtype=torch.long, device="cuda")
    if mode == "infer":
        return torch.no_grad()(lambda: net(ids))
    return lambda: functional.cross_entropy(net(ids).logits.flatten(0, 1), ids.flatten()).backward()


def timm_step(model, mode, layout, batch, side):
    timm.layers.set_fused_attn(mode == "infer")
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    net = timm.create_model(model, drop_path_rate=None).to("cuda", memory_format=memory_format)
    net.train(mode == "train")
    x = torch.randn(int(batch), 3, int(side), int(side), device="cuda").contiguous(
        memory_format=memory_format
    )
    if mode == "infer":
        return torch.no_grad()(torch.autocast("cuda")(lambda: net(x)))
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.9, nesterov=True)
    targets = torch.zeros(int(batch), dtype=torch.long, device="cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            functional.cross_entropy(net(x), targets).backward()
        optimizer.step()

    return step


SETS = {
    "e2e_transformers": (transformer_step, ("model", "mode", "batch", "seq")),
    "e2e_timm": (timm_step, ("model", "mode", "layout", "batch", "img_size")),
}


def runs(device, reuse=False):
    """Every row with its operator log. Logs are cached until the capture or a library changes."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(capture.__file__).parent.glob("*.py")))
    versions = f"{torch.__version__} {timm.__version__} {transformers.__version__}".encode()
    stamp = (
        "any" if reuse else hashlib.sha256(sources + versions + Path(__file__).read_bytes()).hexdigest()[:16]
    )
    folder = home() / "published-runs" / stamp
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for name, (build, columns) in SETS.items():
        for row in table(name):
            key = [row[column] for column in columns]
            path = folder / f"{'-'.join(key)}.pickle"
            if not path.exists():
                with FakeRun(device) as session:
                    log = session.step(Step(build(*key)), warm_up=row["mode"] == "train")
                path.write_bytes(pickle.dumps(log))
            found.append((row | {"set": name}, pickle.loads(path.read_bytes())))
    return found
