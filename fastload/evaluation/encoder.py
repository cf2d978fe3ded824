"""What `load_model` returns."""

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.models import outputs
from fastload.runs.backbones import AnyWeights, view_of


class Encoder(nn.Module):
    """From normalised images, (batch, bands, height, width), to one vector each. `recipe` makes such images."""

    def __init__(self, weights: AnyWeights, device: torch.device) -> None:
        super().__init__()
        self.backbone = weights.build(device).requires_grad_(True)
        self.recipe, self.pixels = view_of(weights), weights.pixels
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] != len(self.pixels.bands):
            raise UsageError(
                f"The model takes {self.pixels}, and got images of {images.shape[1]} band(s), {tuple(images.shape)}. "
                "Give it data of its own format."
            )
        return outputs.vectors(self.backbone, images)
