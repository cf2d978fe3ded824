"""What to make of each image. A recipe is a table of views; plan.py draws from it."""

from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fastload.settings import PositiveRange, Settings, Share

Size = Annotated[int, Field(ge=1, le=4096)]
Strength = Annotated[float, Field(ge=0, le=4)]
Deviation = Annotated[float, Field(gt=0)]

VIEW = np.dtype(
    # If `short_side` is above 0, the view is resized to it and cropped at the centre, with no random draws.
    [(name, "i8") for name in ("size", "short_side")]
    + [(name, "f8", 2) for name in ("scale", "ratio", "sigma")]
    + [(name, "f8") for name in ("brightness", "contrast", "saturation", "hue")]
    + [(f"{name}_probability", "f8") for name in ("flip", "jitter", "grey", "blur", "solarize")]
)


class Recipe(Settings):
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Deviation, Deviation, Deviation] = (0.229, 0.224, 0.225)

    def view_groups(self) -> list[tuple[int, int]]:
        """(views, size) of each tensor in a batch."""
        raise NotImplementedError

    @property
    def largest_size(self) -> int:
        return self.view_groups()[0][1]

    def resized(self, size: int, multiple: int) -> Self:
        """With the largest view at that size. Smaller views keep their proportion, to the nearest `multiple`."""
        return self.model_copy(update={"size": size})

    def views(self) -> NDArray[np.void]:
        """One VIEW per crop, group after group. A setting with the name of a column fills that column."""
        groups = self.view_groups()
        views = np.zeros(sum(count for count, _ in groups), VIEW)
        views["size"] = [size for count, size in groups for _ in range(count)]
        for name in type(self).model_fields.keys() & set(VIEW.names or ()):
            views[name] = getattr(self, name)
        return views


class ColourChanges(Recipe):
    """The colour jitter and the greying that self-supervised recipes share."""

    jitter_probability: Share = 0.8
    brightness: Strength = 0.4
    contrast: Strength = 0.4
    saturation: Strength = 0.2
    hue: float = Field(default=0.1, ge=0, le=0.5)
    grey_probability: Share = 0.2


class MultiCrop(ColourChanges):
    """DINOv2's augmentation: two global crops and several local ones."""

    global_size: Size = 224
    local_size: Size = 96
    local_crops: int = Field(default=8, ge=0, le=256)
    global_scale: PositiveRange = (0.32, 1.0)  # A scale is a share of the image's area.
    local_scale: PositiveRange = (0.05, 0.32)
    ratio: PositiveRange = (3 / 4, 4 / 3)
    flip_probability: Share = 0.5
    # The three values are for the first global crop, the second global crop and the local crops.
    blur_probabilities: tuple[Share, Share, Share] = (1.0, 0.1, 0.5)
    blur_sigma: PositiveRange = (0.1, 2.0)
    solarize_probabilities: tuple[Share, Share, Share] = (0.0, 0.2, 0.0)

    def view_groups(self) -> list[tuple[int, int]]:
        return [(2, self.global_size), (self.local_crops, self.local_size)]

    def resized(self, size: int, multiple: int) -> Self:
        local_size = max(round(self.local_size * size / self.global_size / multiple), 1) * multiple
        return self.model_copy(update={"global_size": size, "local_size": local_size})

    def views(self) -> NDArray[np.void]:
        views = super().views()
        views["scale"][:2] = self.global_scale
        views["scale"][2:] = self.local_scale
        views["sigma"] = self.blur_sigma
        views["blur_probability"] = np.repeat(self.blur_probabilities, [1, 1, self.local_crops])
        views["solarize_probability"] = np.repeat(self.solarize_probabilities, [1, 1, self.local_crops])
        return views


class Supervised(Recipe):
    """A random resized crop and a horizontal flip."""

    size: Size = 224
    scale: PositiveRange = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)
    flip_probability: Share = 0.5

    def view_groups(self) -> list[tuple[int, int]]:
        return [(1, self.size)]


class CenterCrop(Recipe):
    """The evaluation view: the short side to `resize`, by default 256/224 of `size`, then the central square."""

    size: Size = 224
    resize: int | None = Field(default=None, le=16_384)

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize is not None and self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self

    def view_groups(self) -> list[tuple[int, int]]:
        return [(1, self.size)]

    def views(self) -> NDArray[np.void]:
        views = super().views()
        views["short_side"] = self.short_side
        return views

    @property
    def short_side(self) -> int:
        return self.resize or round(self.size * 256 / 224)

    def resized(self, size: int, multiple: int) -> Self:
        return self.model_copy(update={"size": size, "resize": round(self.short_side * size / self.size)})
