"""Everything that defines a run. The defaults are the official ImageNet-1k recipe for ViT-L/16."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fastload.dinov2.cost import flops_per_image
from fastload.dinov2.head import HeadSettings
from fastload.dinov2.masking import MaskSettings
from fastload.dinov2.objective import LossSettings
from fastload.dinov2.schedule import OptimSettings, TeacherSettings
from fastload.dinov2.vit import ViTSettings
from fastload.loader.recipes import MultiCrop
from fastload.settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Not compared when nodes meet. Only some of them may know a resumed run's order; `with_order` compares that.
PER_NODE = ("init", "data.num_workers", "data.order", "data.shuffle_window_mb")


class DataSettings(Settings):
    order: Literal["auto", "random", "paged"] = "auto"
    shuffle_window_mb: PositiveFloat | None = None
    num_workers: Literal["auto"] | PositiveInt = "auto"
    decoder: Literal["auto", "cpu", "dali", "nvimgcodec"] = "auto"
    image_field: str | None = None
    label_field: str | None = None


class ComputeSettings(Settings):
    micro_batch: Literal["auto"] | PositiveInt = "auto"  # the most images per rank in one forward pass
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    sharding: Literal["hybrid", "full", "none"] = "hybrid"
    wire: Literal["bf16", "fp32"] = "bf16"  # of gradients between nodes
    activation_checkpointing: bool = False
    compile: Literal["auto"] | bool = "auto"  # "auto" compiles on GPUs
    hang_seconds: PositiveFloat = 60.0  # a step hangs if it takes this long, and twenty times as long as usual


class EvalSettings(Settings):
    every: PositiveInt | None = None  # steps; by default a tenth of the run
    bank: PositiveInt = 100_000  # the most training images that vote
    queries: PositiveInt = 50_000
    k: PositiveInt = 20
    resize: PositiveInt | None = None  # the short side before the central crop; by default 256/224 of the crop


class TrainSettings(Settings):
    version: Literal[1] = 1
    seed: int = 0
    epochs: PositiveFloat = 200.0
    steps: PositiveInt | None = None  # the run's length, in place of epochs
    batch_size: PositiveInt = 2048  # over all ranks
    init: str | None = None  # weights for the backbone
    sync_every: PositiveInt = 1  # local steps between merges of the nodes
    model: ViTSettings = Field(default_factory=ViTSettings)
    head: HeadSettings = Field(default_factory=HeadSettings)
    separate_ibot_head: bool = False
    ibot_head: HeadSettings = Field(default_factory=HeadSettings)
    crops: MultiCrop = Field(default_factory=MultiCrop)
    masks: MaskSettings = Field(default_factory=MaskSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    optim: OptimSettings = Field(default_factory=OptimSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    log_every: PositiveInt = 10  # steps
    checkpoint_minutes: PositiveFloat = 10.0
    checkpoint_every: PositiveInt | None = None  # steps, as well

    @model_validator(mode="before")
    @classmethod
    def _ibot_head_follows_head(cls, values: Any) -> Any:
        head, ibot_head = values.get("head", {}), values.get("ibot_head", {})
        return values | {"ibot_head": head | ibot_head} if type(head) is type(ibot_head) is dict else values

    @model_validator(mode="after")
    def _crops_are_whole_patches(self) -> Self:
        patch = self.model.patch_size
        for name in ("global_size", "local_size")[: 1 + bool(self.crops.local_crops)]:
            if (size := getattr(self.crops, name)) % patch:
                raise ValueError(
                    f"crops.{name} ({size}) must be a multiple of model.patch_size ({patch}), such as "
                    f"{-(-size // patch) * patch}"
                )
        return self

    @model_validator(mode="after")
    def _evaluation_crop_fits(self) -> Self:
        if self.eval.resize and self.eval.resize < self.crops.global_size:
            raise ValueError(
                f"eval.resize ({self.eval.resize}) must be at least crops.global_size ({self.crops.global_size})"
            )
        return self

    @model_validator(mode="after")
    def _merging_needs_whole_nodes(self) -> Self:
        if self.sync_every > 1 and self.compute.sharding == "full":
            raise ValueError("--sync-every needs a whole model on each node; leave out --sharding full")
        return self

    @property
    def sharding(self) -> str:
        """Between merges, it is sharding that keeps a node's ranks together."""
        return "hybrid" if self.sync_every > 1 else self.compute.sharding

    @property
    def grid(self) -> int:
        """Patches along a global crop's side."""
        return self.crops.global_size // self.model.patch_size

    @property
    def backbone(self) -> ViTSettings:
        return self.model.model_copy(update={"position_grid": self.model.position_grid or self.grid})

    @property
    def patch_head(self) -> HeadSettings:
        return self.ibot_head if self.separate_ibot_head else self.head

    @property
    def masked_patches(self) -> float:
        """Per image, on average."""
        return self.grid**2 * self.masks.probability * sum(self.masks.ratio)

    @property
    def flops_per_image(self) -> float:
        return flops_per_image(self.model, (self.head, self.patch_head), self.crops.view_groups(), self.masked_patches)

    def total_steps(self, images: int) -> int:
        return self.steps or max(round(self.epochs * (images // self.batch_size)), 1)

    def flat(self) -> dict[str, Any]:
        """By dotted key, as plain JSON values."""
        values = self.model_dump(mode="json")
        sections = {name: values.pop(name) for name in list(values) if isinstance(values[name], dict)}
        return values | {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def may_change_on_resume(key: str) -> bool:
    """How a run is computed and watched, as opposed to what it computes."""
    return key.startswith(("compute.", "eval.", "trackers", "log_", "checkpoint_")) or key in (
        "data.num_workers",
        "data.decoder",
    )
