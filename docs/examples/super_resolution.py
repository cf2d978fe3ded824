"""A small network that doubles an image's size, trained on pairs by two ranks.

python super_resolution.py photos/
"""

import sys
from pathlib import Path
from typing import ClassVar

import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import fastload


class Pairs:
    """Each photograph, beside a copy of half its size. Any indexed data set of dicts will do."""

    def __init__(self, folder: str) -> None:
        self.paths = sorted(
            path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Image.Image]:
        large = Image.open(self.paths[index]).convert("RGB")
        large = large.crop((0, 0, large.width // 2 * 2, large.height // 2 * 2))
        return {"image": large.reduce(2), "target": large}


class Doubler(fastload.Method):
    # The crops of 16 px are not resized, and come with the same part of the target, at 32 px.
    defaults: ClassVar = {
        "crops.size": 16,
        "crops.resize_crops": False,
        "crops.rotate_probability": 0.75,
        "data.fields": ["target"],
        "steps": 300,
        "batch_size": 16,
        "optim.peak_lr": 5e-3,
    }

    def build(self) -> nn.Module:
        layers = nn.Conv2d(3, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 3 * 4, 3, padding=1), nn.PixelShuffle(2)
        return nn.Sequential(*layers)

    def loss(self, batch: fastload.Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The network learns what plain enlarging gets wrong."""
        enlarged, target = F.interpolate(batch.images, scale_factor=2, mode="bilinear"), batch.fields["target"]
        return F.mse_loss(enlarged + self.model(batch.images), target), {"bilinear": F.mse_loss(enlarged, target)}


if __name__ == "__main__":
    # A JPEG's artefacts would become part of the task, so the pixels are stored as they are.
    fastload.convert(Pairs(sys.argv[1]), out="betons/pairs", format="raw", overwrite=True)
    print(fastload.train("betons/pairs", method=Doubler(), procs_per_node=2))
