"""The settings of distillation."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fastload.loader.augment.recipes import Supervised
from fastload.loader.augment.views import Size
from fastload.settings import PositiveRange, Settings, Share
from fastload.training.config.settings import RunSettings
from fastload.training.optim.settings import OptimSettings


class OneCrop(Supervised):
    """The one view that teacher and student both see, as Beyer et al. (2022, arXiv 2106.05237) found best."""

    scale: PositiveRange = (0.14, 1.0)
    jitter_probability: Share = 0.8
    grey_probability: Share = 0.2


class LossSettings(Settings):
    vector_weight: NonNegativeFloat = 1.0
    map_weight: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 0.07
    queue: PositiveInt = 8192  # An image is compared with this many of the teacher's vectors.

    @model_validator(mode="after")
    def _something_is_learnt(self) -> "LossSettings":
        if not self.vector_weight + self.map_weight:
            raise ValueError("vector_weight and map_weight cannot both be 0")
        return self


class DistillOptimSettings(OptimSettings):
    base_lr: NonNegativeFloat = 1e-3
    warmup: Share = 0.05
    clip_grad: NonNegativeFloat = 1.0


class DistillSettings(RunSettings):
    weight_keys = ("teacher",)
    origin_key = "student"
    crop_size_key = "crops.size"

    method: str = "distill"
    epochs: PositiveFloat = 100.0
    batch_size: PositiveInt = 1024
    teacher: str = "facebook/dinov2-small"
    teacher_size: Size | None = None  # The teacher sees the crop at this size.
    student: str = "resnet18"
    crops: OneCrop = Field(default_factory=OneCrop)
    loss: LossSettings = Field(default_factory=LossSettings)
    optim: DistillOptimSettings = Field(default_factory=DistillOptimSettings)
