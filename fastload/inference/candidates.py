"""The vectors by which `similar` finds the pairs whose pixels are worth comparing."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.inference.job import Job, ModelOptions
from fastload.loader.augment.recipes import CenterCrop
from fastload.models import outputs

# Even a thumbnail has this much detail, so it looks to the model as its original does.
USUAL_SIZE = 56
_LAYOUT_SIDE = 8
_LEAST_LAYOUT_NORM = 0.01  # Below this an image is blank, and its layout would be only rounding errors.


class WholeImageJob(Job):
    """A job whose model sees all of each image, stretched to a square."""

    def __init__(self, options: ModelOptions, folder: Path, cleanup: ExitStack) -> None:
        super().__init__(options, folder, cleanup)
        side = self.weights.image_size if options.size else min(self.weights.image_size, USUAL_SIZE)
        self.view = whole_view(side, self.view.mean, self.view.std, self.view.bands)
        # A model without patches may fail on so few pixels, so it keeps its size and gets an enlargement.
        if self.weights.architecture.size_multiple() > 1 and not self.weights.architecture.has_fixed_size():
            self.weights = self.weights.at_size(self.weights.nearest_size(side))

    @cached_property
    def models(self) -> list[nn.Module]:
        return [_WithLayout(model, self.weights.image_size) for model in super().models]


def whole_view(size: int, mean: tuple[float, ...], std: tuple[float, ...], bands: tuple[str, ...]) -> CenterCrop:
    return CenterCrop(size=size, resize=size, squash=True, mean=mean, std=std, bands=bands)


class _WithLayout(nn.Module):
    """Joins the model's vector to the image's coarse layout, in equal parts.

    A collapsed model gives all images one vector. The layout still puts each copy among its original's nearest.
    """

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model, self._size = model, size

    def forward(self, images: Tensor) -> Tensor:
        resized = F.interpolate(images.float(), self._size, mode="bicubic").to(images.dtype)
        vectors = F.normalize(outputs.vectors(self.model, resized).float())
        return torch.cat([vectors, layout_of(images.float())], 1)


def layout_of(images: Tensor) -> Tensor:
    """Says where an image is bright and where dark. Mirroring the image does not change it."""
    grey = F.adaptive_avg_pool2d(images.mean(1), _LAYOUT_SIDE)
    left, right = (grey - grey.mean((1, 2), keepdim=True)).chunk(2, dim=2)
    right = right.flip(2)
    return F.normalize(torch.cat([left + right, (left - right).abs()], 1).flatten(1), eps=_LEAST_LAYOUT_NORM)
