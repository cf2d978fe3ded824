"""The settings of the contrastive method. A preset always lies between these defaults and the user's own."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fastload.loader.augment.recipes import Supervised
from fastload.loader.augment.views import View, scaled, sides_of
from fastload.models.convnet import ConvNetSettings
from fastload.settings import PositiveRange, Settings, Share
from fastload.training.config.settings import RunSettings
from fastload.training.optim.settings import OptimSettings


class Crops(Supervised):
    """Several crops of each image, all drawn alike. `size` is that of a whole image, in evaluation and export."""

    count: int = Field(default=2, ge=2, le=256)
    # A crop shows only a part of its image, so it can do with this share of `size`.
    shrink: Annotated[float, Field(gt=0, le=1)] = 1.0
    scale: PositiveRange = (0.2, 1.0)
    jitter_probability: Share = 0.8
    grey_probability: Share = 0.2
    unwraps_one_crop: ClassVar = False

    def views(self) -> Sequence[View]:
        [view] = super().views()
        return [view.model_copy(update={"count": self.count, "size": scaled(self.size, self.shrink, 1)})]

    @property
    def largest_size(self) -> int:
        return max(sides_of(self.size))

    @model_validator(mode="after")
    def _crops_are_of_one_image(self) -> Self:
        if self.mixing:
            raise ValueError("mixup and cutmix blend images that this method must tell apart. Leave them out")
        return self


class HeadSettings(Settings):
    layers: NonNegativeInt = 2  # With 0, the loss sees the backbone's own vectors.
    hidden: PositiveInt = 1024
    outputs: PositiveInt = 128

    @model_validator(mode="after")
    def _changes_only_what_is_used(self) -> Self:
        for key, fewest_layers in (("outputs", 1), ("hidden", 2)):
            if self.layers < fewest_layers and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"head.{key} needs head.layers of at least {fewest_layers}. Set that too")
        return self


class LossSettings(Settings):
    temperature: PositiveFloat = 0.12


class ContrastiveOptimSettings(OptimSettings):
    name: str = "muon"
    warmup: Share = 0.05
    clip_grad: NonNegativeFloat = 0.0


class ContrastiveSettings(RunSettings):
    crop_size_key = "crops.size"

    method: str = "contrastive"
    batch_size: int = Field(default=128, ge=2)
    model: str = "convnet"
    convnet: ConvNetSettings = Field(default_factory=ConvNetSettings)
    head: HeadSettings = Field(default_factory=HeadSettings)
    crops: Crops = Field(default_factory=Crops)
    loss: LossSettings = Field(default_factory=LossSettings)
    optim: ContrastiveOptimSettings = Field(default_factory=ContrastiveOptimSettings)
