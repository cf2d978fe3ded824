"""A small convolutional network that learns much from little arithmetic.

It has no normalisation layers, so an image's features do not depend on the others in its batch.
"""

import math
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fastload.models.architecture import Architecture, VectorsAndGrid


class ConvNetSettings(Architecture):
    widths: tuple[PositiveInt, ...] = Field(default=(64, 128, 256), min_length=1)  # Each is one layer of 3 × 3.
    outputs: PositiveInt = 128  # A token has this many values, and an image's vector four times as many.

    def __str__(self) -> str:
        return f"fastload's ConvNet of the widths {', '.join(map(str, self.widths))}"

    def build(self, bands: int) -> "ConvNet":
        return ConvNet(self, bands)

    def prefers_channels_last(self) -> bool:
        return True

    def features(self, module: "ConvNet", images: Tensor) -> VectorsAndGrid:
        tokens = module.tokens(images)
        return _quadrants(tokens), tokens.permute(0, 2, 3, 1)

    def vectors_without_layout(self, module: "ConvNet", images: Tensor) -> Tensor:
        return module.tokens(images).mean((2, 3))


class ConvNet(nn.Module):
    def __init__(self, settings: ConvNetSettings, bands: int) -> None:
        super().__init__()
        self.settings = settings
        self.stem = CosineStem(bands)
        widths = self.stem.outputs, *settings.widths
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
        self.projection = nn.Conv2d(settings.widths[-1], settings.outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        """One vector for each image."""
        return _quadrants(self.tokens(images))

    def tokens(self, images: Tensor) -> Tensor:
        """(images, outputs, rows, columns). The stem and all layers but the last halve the sides."""
        x = self.stem(images)
        for layer in self.layers[:-1]:
            x = F.max_pool2d(layer(x), 2, ceil_mode=True).relu()
        return self.projection(self.layers[-1](x).relu())


class CosineStem(nn.Module):
    """How strongly each small region shows each of a few fixed patterns, and each one's negative.

    The patterns are the cosine transform's, over 3 × 3 pixels and over the bands. They are close to the principal
    components of photographs' patches, so they whiten the input without a look at the data. The square root keeps
    strong edges from drowning faint ones.
    """

    def __init__(self, bands: int) -> None:
        super().__init__()
        filters = _cosine_filters(bands)
        self.outputs = 2 * len(filters)
        self.patterns = nn.Conv2d(bands, self.outputs, 3, padding=1, bias=False).requires_grad_(False)
        self.patterns.weight.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        responses = self.patterns(images.contiguous(memory_format=torch.channels_last))
        strengths = F.avg_pool2d(responses.relu_(), 2, ceil_mode=True)
        # The root of 0 has no slope. The last two numbers bring photographs near a mean of 0 and a deviation of 1.
        return ((strengths + 1e-4).sqrt() - 0.3) * 4


def _cosine_filters(bands: int) -> Tensor:
    """(filters, bands, 3, 3): all nine patterns of the bands' mean, and the smoothest ones of their differences."""

    def roughness(frequencies: tuple[int, ...]) -> int:
        over_bands, down, across = frequencies
        return (down**2 + across**2 + 1) * (5 if over_bands else 1)

    count = 8 * math.ceil((9 + 3 * (bands - 1)) / 8)  # Convolutions are fastest with whole vectors of channels.
    filters = []
    for over_bands, down, across in sorted(product(range(bands), range(3), range(3)), key=roughness)[:count]:
        pattern = torch.einsum("b,r,c->brc", _cosine(over_bands, bands), _cosine(down, 3), _cosine(across, 3))
        # Fine patterns and colours are faint in most images, so they are amplified.
        filters.append(pattern * (1 + 2 * math.hypot(down, across)) * (0.6 if over_bands else 0.2))
    return torch.stack(filters)


def _cosine(frequency: int, length: int) -> Tensor:
    return F.normalize(torch.cos(math.pi * frequency * (torch.arange(length) + 0.5) / length), dim=0)


def _quadrants(tokens: Tensor) -> Tensor:
    """The mean token of each quarter of the image. They keep its layout, which tells much about a small image."""
    return F.adaptive_avg_pool2d(tokens, 2).flatten(1)
