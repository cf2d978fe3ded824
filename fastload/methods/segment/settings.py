"""The settings of segmenting. A preset or the defaults always lie between these values and the user's own."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from fastload.methods.segment.crops import Windows
from fastload.methods.supervised.settings import SupervisedSettings
from fastload.settings import Settings


class DecoderSettings(Settings):
    # These are its channels at the image's resolution, at half of it, and so on.
    widths: tuple[PositiveInt, ...] = Field(default=(16, 32, 64, 128), min_length=1, max_length=8)


class LossSettings(Settings):
    dice: NonNegativeFloat = 1.0  # The Dice loss has this weight, beside the cross-entropy's 1.


class SegmentSettings(SupervisedSettings):
    method: str = "segment"
    crops: Windows = Field(default_factory=Windows)
    decoder: DecoderSettings = Field(default_factory=DecoderSettings)
    loss: LossSettings = Field(default_factory=LossSettings)

    @model_validator(mode="after")
    def _suits_masks(self) -> Self:
        if self.crops.mixup:
            raise ValueError("crops.mixup blends images, and masks cannot be blended. Leave it out, or use cutmix")
        if self.crops.mask_fill:
            raise ValueError("What lies outside an image is always ignored. Leave crops.mask_fill out")
        return self
