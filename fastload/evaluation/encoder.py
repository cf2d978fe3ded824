"""What `load_model` returns."""

import torch
from torch import Tensor, nn

from fastload.loader.recipes import CenterCrop
from fastload.models import outputs
from fastload.runs.backbones import AnyWeights


class Encoder(nn.Module):
    """From normalised images, (batch, 3, height, width), to one vector each. `recipe` makes such images."""

    def __init__(self, weights: AnyWeights, device: torch.device) -> None:
        super().__init__()
        self.backbone = weights.build(device).requires_grad_(True)
        self.recipe = CenterCrop(size=weights.image_size, resize=weights.resize, mean=weights.mean, std=weights.std)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return outputs.vectors(self.backbone, images)
