"""A backbone of any kind, with the head through which the loss sees it."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fastload.errors import UsageError, summary_of
from fastload.loader.augment.views import scaled, sides_of
from fastload.methods import backbones, patches
from fastload.methods.contrastive.settings import ContrastiveSettings, Crops
from fastload.models.architecture import Architecture
from fastload.wording import option


class Network(nn.Module):
    def __init__(self, settings: ContrastiveSettings, bands: int) -> None:
        super().__init__()
        self._architecture = architecture_for(settings)
        self.backbone = self._architecture.build_seeded(bands, settings.seed)
        self._architecture.drop_unused(self.backbone)
        head, width = settings.head, self._width_at_every_size(settings, bands)
        widths = [width, *[head.hidden] * (head.layers - 1), head.outputs] if head.layers else []
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.LayerNorm(pair[1]), nn.ReLU())]
        self.head = nn.Sequential(*layers[:-2])

    def forward(self, images: Tensor) -> Tensor:
        if self._architecture.prefers_channels_last():
            images = images.contiguous(memory_format=torch.channels_last)
        return self.head(self._architecture.vectors_without_layout(self.backbone, images))

    @torch.no_grad()
    def _width_at_every_size(self, settings: ContrastiveSettings, bands: int) -> int:
        """Tries the backbone on a blank image of each size that the run has."""
        crops, multiple = settings.crops, self._architecture.size_multiple()
        recipes = [crops, *(crops.resized(size, multiple) for _, size in settings.size_schedule)]
        fix = f"Choose another {option('size')}, crops.shrink or size_schedule."
        self.backbone.eval()
        for size in [crops.size, *(view.size for recipe in recipes for view in recipe.views())]:
            if not patches.is_whole(size, multiple):
                raise UsageError(
                    f"{settings.model} has patches of {multiple} px, so it cannot take {size} px. "
                    f"{_size_that_works(crops, multiple) or fix}"
                )
            try:
                blank = torch.zeros(1, bands, *sides_of(size))
                width = self._architecture.vectors_without_layout(self.backbone, blank).shape[1]
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UsageError(f"{settings.model} cannot take {size} px ({summary_of(error)}). {fix}") from None
        self.backbone.train()
        return width


def _size_that_works(crops: Crops, patch: int) -> str:
    """Words the nearest square whose shrunk crops are whole patches too. It is empty where that is no fix."""
    own = crops.largest_size
    sizes = [size for size in range(patch, 4 * own, patch) if patches.is_whole(scaled(size, crops.shrink, 1), patch)]
    nearest = min(sizes, key=lambda size: abs(size - own), default=own)
    if nearest == own or not isinstance(crops.size, int):
        return ""
    return f"With crops.shrink of {crops.shrink}, the nearest is {option('size', nearest)}."


def architecture_for(settings: ContrastiveSettings) -> Architecture:
    if backbones.is_written_like_weights(settings.model):
        raise UsageError(
            f"{option('model')} names an architecture, which starts from scratch, and {settings.model} names weights. "
            f"To adapt those with DINOv2's method, pass {option('init', settings.model)}."
        )
    named = settings.convnet if settings.model == "convnet" else backbones.architecture_named(settings.model, "model")
    return named.at_size(settings.crops.largest_size)
