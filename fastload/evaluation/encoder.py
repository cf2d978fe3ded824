"""What `load_model` returns."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.loader.augment.recipes import CenterCrop
from fastload.models import outputs
from fastload.terminal import counted
from fastload.weights.weights import Weights


class Encoder(nn.Module):
    """From normalised images, (batch, bands, height, width), to one vector each. `recipe` makes such images."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        self.backbone = weights.build(device).requires_grad_(True)
        self.pixels, self._without_tensors = weights.pixels, replace(weights, tensors={}, head_tensors={})
        self.eval()

    @cached_property
    def recipe(self) -> CenterCrop:
        """It is made only when asked for, so that a model with another kind of preprocessing still loads."""
        return self._without_tensors.view()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] != len(self.pixels.bands):
            raise UsageError(
                f"The model takes {self.pixels}, and got images of {counted(images.shape[1], 'band')}, "
                f"{tuple(images.shape)}. Give it data of its own format."
            )
        return outputs.vectors(self.backbone, images)
