"""Operations that say which part of the image a crop shows. A view starts with one of them."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from fastload.loader.operations.base import Bits, Drawing, Operation, Stage, first_fitting
from fastload.randomness import below_from, uniform_from
from fastload.settings import PositiveRange


class Cropping(Operation):
    stage: ClassVar = Stage.CROP
    stream: ClassVar = 0


def _put_box(drawing: Drawing, left: Any, top: Any, width: Any, height: Any) -> None:
    crops = drawing.crops
    crops["left"], crops["top"], crops["right"], crops["bottom"] = left, top, left + width, top + height
    crops["resized_width"], crops["resized_height"] = crops["width"], crops["height"]


class Resize(Cropping):
    """The whole image, stretched to the view's size. A view without any other crop does this."""

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        _put_box(drawing, 0, 0, drawing.image_widths, drawing.image_heights)


class RandomResizedCrop(Cropping):
    """A random box, resized with antialiased bicubic. `scale` is its share of the area; `ratio` is width ÷ height."""

    scale: PositiveRange = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)
    counters: ClassVar = range(40)  # Each of ten attempts takes four.

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        widths, heights, (narrowest, widest) = drawing.image_widths, drawing.image_heights, self.ratio
        area = widths * heights * uniform_from(bits[0::4], *self.scale)
        ratio = np.exp(uniform_from(bits[1::4], math.log(narrowest), math.log(widest)))
        width, height = np.rint(np.sqrt(area * ratio)), np.rint(np.sqrt(area / ratio))
        fits = (width > 0) & (width <= widths) & (height > 0) & (height <= heights)
        fit, width, height, for_left, for_top = first_fitting(fits, fits, width, height, bits[2::4], bits[3::4])
        # If no attempt fits, the box is the largest central one with an allowed ratio.
        central_width = np.where(widths > heights * widest, np.rint(heights * widest), widths)
        central_height = np.where(widths < heights * narrowest, np.rint(widths / narrowest), heights)
        width = np.maximum(np.where(fit, width, central_width), 1).astype(np.int64)
        height = np.maximum(np.where(fit, height, central_height), 1).astype(np.int64)
        left = np.where(fit, below_from(for_left, widths - width + 1), (widths - width) // 2)
        top = np.where(fit, below_from(for_top, heights - height + 1), (heights - height) // 2)
        _put_box(drawing, left, top, width, height)


class RandomCrop(Cropping):
    """A random box of the view's size, which is not resized. No image may be smaller."""

    counters: ClassVar = range(2)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        width, height = drawing.crops["width"], drawing.crops["height"]
        left = below_from(bits[0], drawing.image_widths - width + 1)
        top = below_from(bits[1], drawing.image_heights - height + 1)
        _put_box(drawing, left, top, width, height)


class CenterCrop(Cropping):
    """The image is resized so that a square view's side would be `resize`, and its centre is kept.

    By default that is 256/224 of the view's size. For other views, `resize` goes with their shorter side.
    """

    resize: int | None = Field(default=None, ge=1, le=16_384)

    def short_side(self, height: int, width: int) -> int:
        return self.resize or round(min(height, width) * 256 / 224)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        crops, widths, heights = drawing.crops, drawing.image_widths, drawing.image_heights
        short_side, shorter = self.short_side(drawing.height, drawing.width), min(drawing.height, drawing.width)
        # The resized image just covers a frame of the view's shape.
        frame_width, frame_height = (short_side * crops[side] // shorter for side in ("width", "height"))
        is_wider = widths * frame_height >= heights * frame_width
        resized_width = np.where(is_wider, frame_height * widths // heights, frame_width)
        resized_height = np.where(is_wider, frame_height, frame_width * heights // widths)
        _put_box(drawing, 0, 0, widths, heights)
        crops["resized_width"], crops["resized_height"] = resized_width, resized_height
        crops["offset_x"] = np.rint((resized_width - crops["width"]) / 2)
        crops["offset_y"] = np.rint((resized_height - crops["height"]) / 2)
