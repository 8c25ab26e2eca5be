"""Record a training loop twice with torch's profiler, as before.json and after.json.

Before, each image is resized as it is loaded. After, the images were resized beforehand.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader


def resized(images):
    return torch.cat([F.interpolate(each[None], size=32, mode="bicubic", antialias=True) for each in images])


def record(loader, path):
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    plan = schedule(wait=1, warmup=2, active=8, repeat=1)
    with profile(schedule=plan, on_trace_ready=lambda done: done.export_chrome_trace(path)) as profiler:
        for batch in loader:
            net(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    images = [torch.rand(3, 384, 384) for _ in range(16)]
    record(DataLoader(images * 12, batch_size=16, collate_fn=resized), "before.json")
    record(DataLoader(list(resized(images)) * 12, batch_size=16), "after.json")
