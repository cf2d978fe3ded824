"""The settings of every method that learns from labels."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fastload.loader.augment.recipes import Supervised
from fastload.models.convnet import ConvNetSettings
from fastload.settings import Share
from fastload.training.config.settings import RunSettings
from fastload.training.optim.settings import OptimSettings
from fastload.wording import option


class SupervisedOptimSettings(OptimSettings):
    """The usual rate is that of the backbone's last block, or of the head if only that learns."""

    base_lr: NonNegativeFloat = 2e-3
    warmup: Share = 0.05
    clip_grad: NonNegativeFloat = 0.0
    cooldown: Literal["cosine", "linear"] = "cosine"
    head_lr: NonNegativeFloat | None = None  # If given, the head has this peak, and a schedule of its own.
    freeze_backbone: Share = 0.0  # Only the head learns during this share of the run.
    freeze_backbone_steps: NonNegativeInt | None = None
    layerwise_decay: Annotated[float, Field(gt=0, le=1)] = 1.0  # Each block further down has this share of the rate.


class SupervisedSettings(RunSettings):
    origin_key = "init"
    crop_size_key = "crops.size"
    stage_keys = ("optim.warmup", "optim.freeze_backbone")

    model: str | None = None  # This names an architecture, which starts from scratch.
    convnet: ConvNetSettings = Field(default_factory=ConvNetSettings)
    init: str | None = None
    adapt: Literal["full", "lora", "head"] = "full"
    lora_rank: PositiveInt = 16
    average: bool = True  # If true, the model that is evaluated and exported is a moving average of the weights.
    crops: Supervised = Field(default_factory=Supervised)
    optim: SupervisedOptimSettings = Field(default_factory=SupervisedOptimSettings)

    @model_validator(mode="after")
    def _changes_only_what_is_used(self) -> Self:
        if self.init and self.model:
            raise ValueError(
                f"{option('model')} starts from scratch, and {option('init')} from weights, which have their own "
                "architecture. Leave one of them out"
            )
        if self.adapt != "full" and not self.init:
            raise ValueError(f"{option('adapt', self.adapt)} needs weights to adapt. Name them with {option('init')}")
        if self.adapt != "lora" and self.lora_rank != type(self).model_fields["lora_rank"].default:
            raise ValueError(f"lora_rank is for {option('adapt', 'lora')}. Pass that too, or leave it out")
        if self.model != "convnet" and self.convnet != ConvNetSettings():
            raise ValueError(f"The `convnet` settings do not shape {self.model or self.init}. Leave them out")
        return self
