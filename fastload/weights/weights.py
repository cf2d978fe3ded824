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
from fastload.loader.augment.views import Shape, scaled, sides_of
from fastload.models import bands
from fastload.models.architecture import Architecture, Tensors
from fastload.models.heads import Head, Predictor
from fastload.weights import sizes
from fastload.wording import counted, option


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    tensors: Tensors
    size: Shape  # This is the evaluation view's size. For a run, it is that of the global crops.
    resize: int | None = None  # This is the evaluation view's short side, where it is not the usual one.
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pixels: PixelFormat = RGB  # It was trained on these, normalised by `mean` and `std`.
    resizing: dict[str, Any] = field(default_factory=dict)  # These are the view's further settings, as in CenterCrop.
    crop_fraction: float | None = None  # timm derives the short side from this, for any size.
    # If the model's own preprocessing is one that no CenterCrop gives, this quotes the key that makes it so.
    unmatched_view: str | None = None
    trained_size: int | None = None  # It is set where the model's library shows it larger images than training did.
    note: str | None = None  # The user is told this once, as the model is read.
    head: Head | None = None  # It is set for a classifier or a segmenter.
    head_tensors: Tensors = field(default_factory=dict)  # Of a run, these are all tensors beside the backbone's.
    # The remaining fields are known only where the weights come from a run.
    run_settings: dict[str, Any] | None = None
    run_metadata: dict[str, Any] = field(default_factory=dict)  # This is all that the checkpoint notes of its run.
    role: str = "model"
    step: int | None = None
    total_steps: int | None = None

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width."""
        return sides_of(self.size)

    @property
    def is_square(self) -> bool:
        return len(set(self.sides)) == 1

    @property
    def image_size(self) -> int:
        """The longer side."""
        return max(self.sides)

    @property
    def short_side(self) -> int:
        return self.resize or round(min(self.sides) * 256 / 224)

    @property
    def has_usual_resize(self) -> bool:
        return self.short_side == round(min(self.sides) * 256 / 224)

    def eval_resize_at(self, longer_side: int) -> int:
        """The setting eval.resize with which a run's crops are the same fraction of the image as ours."""
        return round(self.short_side * longer_side / min(self.sides))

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
        return CenterCrop(size=self.size, resize=self.resize, **self.normalisation, **self.resizing)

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

    def at_size(self, size: Shape) -> Self:
        """Gives the weights for images of another size. The crop stays the same fraction of the image."""
        patch, (height, width) = self.architecture.size_multiple(), sides_of(size)
        if size != (nearest := scaled(size, 1, patch)):
            raise UsageError(
                f"The size must be a multiple of the model's patches of {patch} px. Pass "
                f"{option('size', sizes.as_given(nearest))}."
            )
        if height != width and self.architecture.has_fixed_size():
            raise UsageError(
                f"The model is {self.architecture}, which is built for squares. Pass {option('size', height)}, and "
                f"{option('whole', True)} to stretch each image to that."
            )
        architecture, shorter = self.architecture.at_size(max(height, width)), min(height, width)
        if self.crop_fraction:
            resize = math.floor(shorter / self.crop_fraction)
        else:
            resize = max(round(self.short_side * shorter / min(self.sides)), shorter)
        return replace(self, architecture=architecture, size=size, resize=resize)

    def seeing_whole_images(self) -> Self:
        """Gives the weights with a view that stretches each image to their size, and crops nothing."""
        return replace(self, resize=min(self.sides), crop_fraction=None, resizing=self.resizing | {"squash": True})

    def as_trained(self) -> Self:
        """Gives the weights with the size at which to train them further."""
        if not self.trained_size:
            return self
        return replace(self, size=self.trained_size, resize=None, crop_fraction=None)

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
