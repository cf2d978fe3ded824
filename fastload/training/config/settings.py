"""The settings that every run has, whatever its method."""

from itertools import pairwise
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from fastload.loader.augment.recipes import Supervised
from fastload.loader.augment.views import Size, sides_of
from fastload.settings import Names, Settings, Share
from fastload.training.optim.settings import OptimSettings
from fastload.wording import option

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNTIMED_STEPS = 10_000  # This stands in for the length of a run with a time budget, until its steps have been timed.


class DataSettings(Settings):
    order: Literal["auto", "random", "paged"] = "auto"
    shuffle_window_mb: PositiveFloat | None = None
    num_workers: Literal["auto"] | NonNegativeInt = "auto"
    decoder: Literal["auto", "cpu", "dali", "nvimgcodec"] = "auto"
    image_field: str | None = None
    label_field: str | None = None
    # With a weight for each data set, they are mixed in these proportions. Without, each image comes once an epoch.
    weights: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = ()
    fields: tuple[str, ...] = ()  # These further fields reach the method as `batch.fields`.
    rgb_bands: Names = ()  # Of native images, RGB weights take these as red, green and blue. By default names decide.


class ComputeSettings(Settings):
    micro_batch: Literal["auto"] | PositiveInt = "auto"  # A rank takes at most this many samples in one pass.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    sharding: Literal["hybrid", "full", "none"] = "hybrid"
    wire: Literal["bf16", "fp32", "int8", "int2"] = "bf16"  # Gradients cross between nodes in this precision.
    balance: bool = False  # If true, faster ranks take more of each batch.
    activation_checkpointing: bool = False
    compile: Literal["auto"] | bool = "auto"  # "auto" compiles on GPUs.
    cuda_graphs: Literal["auto"] | bool = "auto"  # "auto" replays each step as one graph, if the method allows it.
    hang_seconds: PositiveFloat = 60.0  # A step hangs if it takes this long, and twenty times as long as usual.


class Execution(NamedTuple):
    """How a step is computed: `ComputeSettings` with nothing left on "auto"."""

    precision: str = "fp32"
    compiled: bool = False
    holds_weights: bool = False  # If true, a step's micro-batches share one gathering and one reduction.
    captured: bool = False  # If true, a step's forward and backward passes are replayed as one CUDA graph.

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


class EvalSettings(Settings):
    every: PositiveInt | None = None  # In steps. The default is a tenth of the run.
    bank: PositiveInt = 100_000  # At most this many training images vote.
    queries: PositiveInt = 50_000
    k: PositiveInt = 20
    resize: PositiveInt | None = None  # This is the short side before the central crop, by default 256/224 of the crop.


class RunSettings(Settings):
    # These settings name weights to read. The name may differ between nodes and starts; the weights are compared.
    weight_keys: ClassVar[tuple[str, ...]] = ()
    origin_key: ClassVar[str | None] = None  # This setting can name the weights that the model starts from.
    crop_size_key: ClassVar[str | None] = None  # This setting gives the size of the crop that is evaluated.
    # Each of these stages of a schedule lasts a share of the run, unless the setting KEY_steps gives its length.
    stage_keys: ClassVar[tuple[str, ...]] = ("optim.warmup",)

    version: Literal[1] = 1
    method: str = ""
    seed: int = 0
    epochs: PositiveFloat = 10.0
    min_steps: PositiveInt | None = None  # Few images take more `epochs`, so that the run has this many steps.
    steps: PositiveInt | None = None  # If given, this is the run's length in place of `epochs`.
    minutes: PositiveFloat | None = None  # If given, the run takes this long, whatever `epochs` and `steps` are.
    batch_size: PositiveInt = 64  # This counts the samples of all ranks.
    sync_every: PositiveInt = 1  # Nodes take this many local steps between merges.
    sync_overlap: NonNegativeInt = 0  # A merge crosses the link during this many steps.
    sync_warmup: Share = 0.0  # During this share of the run, the steps between merges grow from 1 to `sync_every`.
    # From each of these shares of the run on, the largest view has that size.
    size_schedule: tuple[tuple[Annotated[float, Field(ge=0, lt=1)], Size], ...] = ()
    optim: OptimSettings = Field(default_factory=OptimSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    log_every: PositiveInt = 10
    checkpoint_minutes: PositiveFloat = 10.0
    checkpoint_every: PositiveInt | None = None  # In steps. It applies as well as the minutes.

    @model_validator(mode="after")
    def _merging_needs_whole_nodes(self) -> Self:
        if self.sync_every > 1 and self.compute.sharding == "full":
            raise ValueError(
                f"{option('sync_every')} needs a whole model on each node; leave out {option('sharding', 'full')}"
            )
        if self.compute.wire == "int2" and self.sync_every == 1:
            raise ValueError(
                f"{option('wire', 'int2')} is too coarse for gradients; add {option('sync_every', 4)}, or use "
                f"{option('wire', 'int8')}"
            )
        if self.compute.wire == "int8" and self.compute.sharding == "full":
            raise ValueError(
                f"{option('wire', 'int8')} needs a whole model on each node; leave out {option('sharding', 'full')}"
            )
        if self.sync_overlap >= self.sync_every:
            raise ValueError(
                f"{option('sync_overlap', self.sync_overlap)} needs a {option('sync_every')} that is larger; pass "
                f"{option('sync_every', 4 * self.sync_overlap)}"
            )
        if self.sync_warmup and self.sync_every == 1:
            raise ValueError(
                f"{option('sync_warmup')} needs {option('sync_every')}, which is the period that it leads up to"
            )
        return self

    @model_validator(mode="after")
    def _evaluation_crop_fits(self) -> Self:
        size = max(sides_of(attrgetter(self.crop_size_key)(self))) if self.crop_size_key else 0
        if self.eval.resize and self.eval.resize < size:
            raise ValueError(f"eval.resize ({self.eval.resize}) must be at least {self.crop_size_key} ({size})")
        return self

    @field_validator("size_schedule", mode="wrap")
    @classmethod
    def _sizes_are_pairs(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            example = "[[0, 112], [0.5, 224]]"
            raise ValueError(f"give pairs of a share of the run, below 1, and a size, as in {example}") from None

    @model_validator(mode="after")
    def _sizes_come_in_order(self) -> Self:
        if any(earlier[0] >= later[0] for earlier, later in pairwise(self.size_schedule)):
            raise ValueError("size_schedule needs rising shares of the run, as in [[0, 112], [0.5, 224]]")
        return self

    @property
    def sharding(self) -> str:
        """Where a node has state of its own, it is sharding that makes its ranks hold one copy of that."""
        return "hybrid" if self.sync_every > 1 or self.compute.wire == "int8" else self.compute.sharding

    @property
    def chosen_bands(self) -> tuple[str, ...]:
        """The bands that the `crops` settings choose, if the method has such settings. An empty choice means all."""
        return getattr(getattr(self, "crops", None), "bands", ())

    def total_steps(self, samples: int) -> int:
        if self.minutes:
            return UNTIMED_STEPS
        return self.steps or max(round(self.epochs * (samples // self.batch_size)), self.min_steps or 1)

    def flat(self) -> dict[str, Any]:
        """Gives all settings by dotted key, as plain JSON values."""
        values = self.model_dump(mode="json")
        sections = {name: values.pop(name) for name in list(values) if isinstance(values[name], dict)}
        return values | {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}

    def alike_on_all_nodes(self) -> dict[str, Any]:
        """Only some nodes may know a resumed run's order. The ranks agree on that later."""
        own = (*self.weight_keys, "data.num_workers", "data.order", "data.shuffle_window_mb")
        return {key: value for key, value in self.flat().items() if key not in own}

    def changed(self, changes: dict[str, Any]) -> Self:
        """A copy with other values, by dotted key. They are not validated."""
        settings = self
        for key, value in changes.items():
            name, _, inner = key.partition(".")
            new = getattr(settings, name).model_copy(update={inner: value}) if inner else value
            settings = settings.model_copy(update={name: new})
        return settings


class OwnMethodSettings(RunSettings):
    """A user's method starts from these."""

    crops: Supervised = Field(default_factory=Supervised)
