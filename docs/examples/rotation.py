"""A built-in method: telling by how many quarter turns an image was rotated.

As fastload/methods/rotation.py, it needs one line in BUILT_IN of methods/registry.py, `"rotation": Rotation`. Then:
fastload train betons/pets --method rotation --set width=64
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fastload.loader.batch import Batch
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.config.settings import OwnMethodSettings


class RotationSettings(OwnMethodSettings):
    width: PositiveInt = 32


class Rotation(AdvancedMethod):
    Settings = RotationSettings
    defaults: ClassVar[Mapping[str, Any]] = {"crops.size": 32, "crops.scale": (0.5, 1)}

    def build(self) -> nn.Module:
        bands, width = len(self.pixel_format.bands), self.settings.width
        backbone = nn.Sequential(nn.Conv2d(bands, width, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        return nn.Sequential(backbone, nn.Linear(4 * width, 4))

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        images = torch.cat([batch.images.rot90(turns, (2, 3)) for turns in range(4)])
        turns = torch.arange(4, device=self.device).repeat_interleave(len(batch.images))
        logits = self.model(images)
        return F.cross_entropy(logits, turns), {"accuracy": logits.argmax(1) == turns}

    def backbone(self) -> nn.Module:
        return self.model[0]
