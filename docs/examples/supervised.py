"""A supervised loop with Loader in place of DataLoader and DistributedSampler.

python supervised.py betons/pets/train.beton
torchrun --nproc-per-node 2 supervised.py betons/pets/train.beton
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

from fastload import Loader, Supervised, launch


def train(path: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = Loader(path, recipe=Supervised(size=32), batch_size=8, device=device)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, len(loader.beton.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(3):  # each loop is the next epoch: no set_epoch
        total = torch.zeros((), device=device)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    launch(train, args=(sys.argv[1],), procs_per_node=int(sys.argv[2]) if len(sys.argv) > 2 else None)
