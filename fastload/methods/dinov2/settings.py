"""The settings of DINOv2. The defaults are the official ImageNet-1k recipe for ViT-L/16."""

from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from fastload.loader.augment.recipes import MultiCrop
from fastload.loader.augment.views import scaled, sides_of
from fastload.methods import patches
from fastload.methods.dinov2.encoders.choosing import encoder_for, require_timm_model
from fastload.methods.dinov2.encoders.encoder import Encoder
from fastload.methods.dinov2.head import HeadSettings
from fastload.methods.dinov2.masking import MaskSettings
from fastload.methods.dinov2.objective import LossSettings
from fastload.methods.dinov2.schedule import Dinov2OptimSettings, TeacherSettings
from fastload.models.vit import ViTSettings
from fastload.training.config.settings import RunSettings
from fastload.wording import option


class Dinov2Settings(RunSettings):
    weight_keys = ("init",)
    origin_key = "init"
    crop_size_key = "crops.global_size"
    stage_keys = ("optim.warmup", "optim.freeze_last_layer", "teacher.temperature_warmup")

    method: str = "dinov2"
    epochs: PositiveFloat = 200.0
    batch_size: PositiveInt = 2048
    init: str | None = None  # The backbone starts from these weights.
    adapt: Literal["full", "lora"] = "full"
    lora_rank: PositiveInt = 64
    model: ViTSettings | str = Field(default_factory=ViTSettings)  # This is our ViT's shape, or a name in timm.
    timm: dict[str, JsonValue] = Field(default_factory=dict)  # These are further arguments of timm.create_model.
    head: HeadSettings = Field(default_factory=HeadSettings)
    separate_ibot_head: bool = False
    ibot_head: HeadSettings = Field(default_factory=HeadSettings)
    crops: MultiCrop = Field(default_factory=MultiCrop)
    masks: MaskSettings = Field(default_factory=MaskSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    optim: Dinov2OptimSettings = Field(default_factory=Dinov2OptimSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)

    @model_validator(mode="before")
    @classmethod
    def _ibot_head_follows_head(cls, values: Any) -> Any:
        head, ibot_head = values.get("head", {}), values.get("ibot_head", {})
        return values | {"ibot_head": head | ibot_head} if type(head) is type(ibot_head) is dict else values

    @field_validator("model", mode="before")
    @classmethod
    def _section_is_our_vit(cls, model: Any) -> Any:
        """Otherwise a mistake in the section would also be reported as a name that is no string."""
        if not isinstance(model, dict | str | ViTSettings):
            raise ValueError("this is a section, as in model.KEY=VALUE, or the name of a model of timm")
        return ViTSettings(**model) if isinstance(model, dict) else model

    @model_validator(mode="after")
    def _model_can_be_trained(self) -> Self:
        if isinstance(self.model, str):
            require_timm_model(self.model, self.timm)
            if self.adapt == "lora":
                raise ValueError(f"{option('adapt', 'lora')} is for DINOv2's own ViT, not {self.encoder}. Leave it out")
        elif self.timm:
            raise ValueError(f"The settings under `timm` need a model of timm, which {option('model')} names")
        return self

    @model_validator(mode="after")
    def _crops_are_whole_patches(self) -> Self:
        patch = self.encoder.patch_size
        patches.require_whole_patches("The ViT", patch, self.crops.global_size, self)
        if self.crops.local_crops and not patches.is_whole(local := self.crops.local_size, patch):
            raise ValueError(
                f"crops.local_size ({local}) must be a multiple of the ViT's patch_size ({patch}), such as "
                f"{scaled(local, 1, patch)}"
            )
        return self

    @model_validator(mode="after")
    def _crops_are_large_enough(self) -> Self:
        least, patch = self.encoder.smallest_side, self.encoder.patch_size
        for crops in [self.crops, *(self.crops.resized(size, patch) for _, size in self.size_schedule)]:
            if (side := min(min(sides_of(size)) for views, size in crops.view_groups() if views)) < least:
                raise ValueError(
                    f"{self.encoder} needs crops of at least {least} px, and the smallest would have {side}. Raise "
                    f"{option('size')}, crops.local_size or the sizes of size_schedule"
                )
        return self

    @model_validator(mode="after")
    def _adapting_needs_weights(self) -> Self:
        if self.adapt == "lora" and not self.init:
            raise ValueError(
                f"{option('adapt', 'lora')} freezes most of the backbone, so name its weights with {option('init')}"
            )
        return self

    @property
    def band_count(self) -> int:
        return len(self.crops.mean)

    @property
    def encoder(self) -> Encoder:
        return encoder_for(self.model, self.timm, self.crops.largest_size, self.band_count)

    @property
    def patch_head(self) -> HeadSettings:
        return self.ibot_head if self.separate_ibot_head else self.head
