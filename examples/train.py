"""An ordinary training script, which knows nothing of torchgauge."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        time.sleep(0.0005)  # stands for reading a file
        return torch.full((3, 32, 32), index % 10 / 10), index % 10


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(3136, 10),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(Photos(), args.batch, shuffle=True, num_workers=args.workers)
    for epoch in range(args.epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")  # noqa: T201
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
