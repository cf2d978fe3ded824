"""Training crops that are windows of an image, at about the scale at which prediction sees it."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_validator

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Drawing, put_step
from fastload.loader.augment.operations.cropping import Cropping, put_box
from fastload.loader.augment.operations.turning import packed_colour
from fastload.loader.augment.recipes import Supervised
from fastload.loader.augment.views import View
from fastload.models.scale import Scale
from fastload.randomness import below_from, uniform_from
from fastload.settings import PositiveRange


class RandomWindow(Cropping):
    """A random box, whose area and proportion differ from a window's by factors from these ranges.

    It stays inside the image. Only where the image is smaller than a window is the crop padded, below and on the
    right, as in prediction.
    """

    scale: Scale
    area: PositiveRange = (1.0, 1.0)
    ratio: PositiveRange = (1.0, 1.0)
    counters: ClassVar = range(4)
    kinds: ClassVar = (plan.WARP,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        crops, image = drawing.crops, np.array([drawing.image_heights, drawing.image_widths])
        # The first axis of these arrays has the height and the width. Lengths are in the image's own pixels.
        window = np.array([crops["height"], crops["width"]]) * image / np.array(self.scale.seen_size(*image))
        area, ratio = (np.exp(uniform_from(bits[n], *np.log(each))) for n, each in enumerate((self.area, self.ratio)))
        wanted = window * np.sqrt([area / ratio, area * ratio])
        wanted = np.maximum(np.rint(wanted / np.maximum((wanted / np.maximum(image, window)).max(0), 1)), 1)
        box = np.minimum(wanted, image).astype(np.int64)
        top, left = below_from(bits[2:], image - box + 1)
        put_box(drawing, left, top, box[1], box[0])
        # The box fills the crop, so a warp shrinks it to its true share. That comes after the crop's quarter turn.
        down, across = np.where(crops["transpose"], (wanted / box)[::-1], wanted / box)
        fill = packed_colour(drawing.mean_colour)
        put_step(drawing.steps[..., 0], (wanted > box).any(0), plan.WARP, across, 0, 0, 0, down, 0, fill)


class Windows(Supervised):
    """Here `scale` is a crop's area, and `ratio` its proportion, as a multiple of a window's."""

    scale: PositiveRange = (0.5, 2.0)
    # At most one of these is given, and a run's settings have exactly one. `Scale` says what they mean.
    short_side: PositiveInt | None = None
    zoom: PositiveFloat | None = None

    @model_validator(mode="after")
    def _has_one_scale(self) -> Self:
        if self.short_side and self.zoom:
            raise ValueError("short_side and zoom each say how large images are seen. Set one of them to null")
        return self

    @property
    def image_scale(self) -> Scale:
        return Scale(short_side=self.short_side, zoom=self.zoom or 1.0)

    def views(self) -> Sequence[View]:
        _, *others = self._operations(self.scale, self.blur_probability, self.solarize_probability)
        jitter = {"area": self.scale, "ratio": self.ratio} if self.resize_crops else {}
        return [View(size=self.size, ops=[RandomWindow(scale=self.image_scale, **jitter), *others])]
