"""A backbone's weights, with what is needed to use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError, UsageError
from fastload.loader.augment.recipes import CenterCrop
from fastload.models import bands
from fastload.models.architecture import Architecture, Tensors
from fastload.models.heads import Head, Predictor
from fastload.wording import counted, option


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    tensors: Tensors
    image_size: int  # This is the evaluation view's size. For a run, it is that of the global crops.
    resize: int | None = None  # This is the evaluation view's short side, where it is not the usual one.
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pixels: PixelFormat = RGB  # It was trained on these, normalised by `mean` and `std`.
    resizing: dict[str, Any] = field(default_factory=dict)  # These are the view's further settings, as in CenterCrop.
    crop_fraction: float | None = None  # timm derives the short side from this, for any size.
    # If the model's own preprocessing is one that no CenterCrop gives, this quotes the key that makes it so.
    unmatched_view: str | None = None
    trained_size: int | None = None  # It is set where the model's library shows it larger images than training did.
    # The remaining fields are known only where the weights come from a run.
    head: Head | None = None  # It is set for a classifier or a segmenter.
    run_settings: dict[str, Any] | None = None
    run_metadata: dict[str, Any] = field(default_factory=dict)  # This is all that the checkpoint notes of its run.
    head_tensors: Tensors = field(default_factory=dict)
    role: str = "model"
    step: int | None = None
    total_steps: int | None = None

    @property
    def short_side(self) -> int:
        return self.resize or round(self.image_size * 256 / 224)

    @property
    def has_usual_resize(self) -> bool:
        return self.short_side == round(self.image_size * 256 / 224)

    @property
    def normalisation(self) -> dict[str, Any]:
        """The settings of a recipe that gives the model its bands, normalised as it expects."""
        return {"mean": self.mean, "std": self.std, "bands": self.pixels.recipe_bands}

    def view(self) -> CenterCrop:
        """The crop on which the model is evaluated."""
        if self.unmatched_view:
            raise FastloadError(
                f"{self.unmatched_view}, and fastload has no such preprocessing. To show the model the centre of each "
                f"image instead, with its own normalisation, pass {option('size')}."
            )
        return CenterCrop(size=self.image_size, resize=self.resize, **self.normalisation, **self.resizing)

    def build(self, device: torch.device) -> nn.Module:
        """Builds the model in fp32, ready for inference."""
        return self.architecture.load(len(self.pixels.bands), self.tensors).to(device).eval().requires_grad_(False)

    @property
    def tensors_of_head(self) -> Tensors:
        return {name.removeprefix("head."): tensor for name, tensor in self.head_tensors.items()}

    def build_predictor(self, device: torch.device) -> Predictor:
        """Builds the model with its `head`, likewise."""
        assert self.head is not None
        predictor = Predictor(self.build(device), self.head)
        predictor.head.load_state_dict(self.tensors_of_head)
        return predictor.to(device).eval().requires_grad_(False)

    def nearest_size(self, size: float) -> int:
        """Rounds a size to whole patches."""
        patch = self.architecture.size_multiple()
        return max(round(size / patch), 1) * patch

    def at_size(self, size: int) -> Self:
        """Gives the weights for images of another size. The crop stays the same fraction of the image."""
        if size != (nearest := self.nearest_size(size)):
            raise UsageError(
                f"The size must be a multiple of the model's patches of {self.architecture.size_multiple()} px. Pass "
                f"{option('size', nearest)}."
            )
        if self.crop_fraction:
            resize = math.floor(size / self.crop_fraction)
        else:
            resize = max(round(self.short_side * size / self.image_size), size)
        return replace(self, architecture=self.architecture.at_size(size), image_size=size, resize=resize)

    def as_trained(self) -> Self:
        """Gives the weights with the size at which to train them further."""
        if not self.trained_size:
            return self
        return replace(self, image_size=self.trained_size, resize=None, crop_fraction=None)

    def require_band_count(self, count: int, origin: object) -> None:
        """`count` is what the first layer takes."""
        if count != len(self.pixels.bands):
            raise FastloadError(
                f"{origin} takes images of {counted(count, 'channel')}, and does not say which bands those are. Name "
                "a model for RGB images, or one that fastload has trained."
            )

    def require_trainable_on(self, pixels: PixelFormat, chosen: Sequence[str], name: object, data: object) -> None:
        """Weights for RGB are adapted to any bands, and others need their own. `chosen` is the setting crops.bands."""
        if not self.pixels.adapts_to(pixels):
            pixels.require_fit_for(self.pixels, name, data)
            if pixels.only(chosen).bands != self.pixels.bands:
                raise UsageError(f"{name} takes {self.pixels}, and crops.bands names others. Leave it out.")

    def tensors_for(self, pixels: PixelFormat, rgb_bands: Sequence[str]) -> Tensors:
        """The tensors to train on such pixels. On other bands, filters for RGB start out as they are on their mix."""
        if not self.pixels.adapts_to(pixels):
            return self.tensors
        if not (names := [f"{layer}.weight" for layer in self.architecture.first_convolutions()]):
            raise UsageError(
                f"The weights are for RGB, and {self.architecture} names no first convolution to adapt to {pixels}. "
                "Train it from scratch, or choose another model."
            )
        mix = bands.rgb_mix(pixels, rgb_bands)
        return self.tensors | {name: torch.einsum("ochw,cb->obhw", self.tensors[name].float(), mix) for name in names}
