"""Operations that say which part of the image a crop shows. A view starts with one of them."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from fastload.jit import routine
from fastload.loader.augment.operations.base import Bits, Drawing, Operation, Stage
from fastload.loader.native import loading
from fastload.loader.native.memory import pointer, record
from fastload.randomness import below, below_from, uniform
from fastload.settings import PositiveRange

Interpolation = Literal["bicubic", "bilinear"]
Rounding = Literal["even", "down"]

_BOX = np.dtype([(name, "i8") for name in ("key", "left", "top", "width", "height")])


class Cropping(Operation):
    stage: ClassVar = Stage.CROP
    stream: ClassVar = 0


def put_box(drawing: Drawing, left: Any, top: Any, width: Any, height: Any) -> None:
    crops = drawing.crops
    crops["left"], crops["top"], crops["right"], crops["bottom"] = left, top, left + width, top + height
    crops["resized_width"], crops["resized_height"] = crops["width"], crops["height"]


class Resize(Cropping):
    """The whole image, stretched to the view's size. A view without any other crop does this."""

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        put_box(drawing, 0, 0, drawing.image_widths, drawing.image_heights)


class RandomResizedCrop(Cropping):
    """A random box, resized with antialiased bicubic. `scale` is its share of the area; `ratio` is width ÷ height."""

    scale: PositiveRange = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        """A box may take ten attempts, which NumPy would have to make for every crop. So this is compiled."""
        boxes = np.zeros(drawing.keys.shape, _BOX)
        boxes["key"], boxes["width"], boxes["height"] = drawing.keys, drawing.image_widths, drawing.image_heights
        ranges = np.array([*self.scale, *self.ratio])
        loading.load([draw_boxes])
        draw_boxes(boxes.ctypes.data, boxes.size, ranges.ctypes.data)
        put_box(drawing, boxes["left"], boxes["top"], boxes["width"], boxes["height"])


@routine
def draw_boxes(address: int, count: int, ranges_address: int) -> int:
    """Each _BOX starts as its whole image. The ranges are four floats: those of the scale, and of the ratio."""
    ranges = pointer(ranges_address, np.float64)
    narrowest, widest = ranges[2], ranges[3]
    for number in range(count):
        box = record(address, number, _BOX)
        key, image_width, image_height = box["key"], box["width"], box["height"]
        for attempt in range(10):
            area = image_width * image_height * uniform(key, 4 * attempt, ranges[0], ranges[1])
            ratio = math.exp(uniform(key, 4 * attempt + 1, math.log(narrowest), math.log(widest)))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= image_width and 0 < height <= image_height:
                box["left"] = below(key, 4 * attempt + 2, image_width - width + 1)
                box["top"] = below(key, 4 * attempt + 3, image_height - height + 1)
                break
        else:  # No attempt fits, so the box is the largest central one with an allowed ratio.
            width = (round(image_height * widest) or 1) if image_width > image_height * widest else image_width
            height = (round(image_width / narrowest) or 1) if image_width < image_height * narrowest else image_height
            box["left"], box["top"] = (image_width - width) // 2, (image_height - height) // 2
        box["width"], box["height"] = width, height
    return 0


class RandomCrop(Cropping):
    """A random box of the view's size, which is not resized. No image may be smaller."""

    counters: ClassVar = range(2)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        width, height = drawing.crops["width"], drawing.crops["height"]
        left = below_from(bits[0], drawing.image_widths - width + 1)
        top = below_from(bits[1], drawing.image_heights - height + 1)
        put_box(drawing, left, top, width, height)


class Placement(NamedTuple):
    """The size that an image is resized to, and the crop's corner in the result. The plan has the same names."""

    resized_width: Any
    resized_height: Any
    offset_x: Any
    offset_y: Any


class CenterCrop(Cropping):
    """The image is resized so that a square view's side would be `resize`, and its centre is kept.

    By default that is 256/224 of the view's size. For other views, `resize` goes with their shorter side. With
    `squash`, both sides are brought to that length, whatever the image's shape. `rounding` says where a margin of half
    a pixel goes: to the even number as in torchvision and timm, or down as in transformers.
    """

    resize: int | None = Field(default=None, ge=1, le=16_384)
    squash: bool = False
    interpolation: Interpolation = "bicubic"
    rounding: Rounding = "even"

    def short_side(self, height: int, width: int) -> int:
        return self.resize or round(min(height, width) * 256 / 224)

    def placement(
        self, image_width: Any, image_height: Any, width: Any, height: Any, sides: tuple[int, int]
    ) -> Placement:
        """Takes whole numbers, or arrays of them. `width` and `height` are the view's `sides`, in any order."""
        short_side, shorter = self.short_side(*sides), min(sides)
        resized_width = frame_width = short_side * width // shorter
        resized_height = frame_height = short_side * height // shorter
        if not self.squash:  # The resized image just covers a frame of the view's shape.
            is_wider = image_width * frame_height >= image_height * frame_width
            resized_width = np.where(is_wider, frame_height * image_width // image_height, frame_width)
            resized_height = np.where(is_wider, frame_height, frame_width * image_height // image_width)
        rounded = np.rint if self.rounding == "even" else np.floor
        left, top = rounded((resized_width - width) / 2), rounded((resized_height - height) / 2)
        return Placement(resized_width, resized_height, left, top)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        crops, widths, heights = drawing.crops, drawing.image_widths, drawing.image_heights
        put_box(drawing, 0, 0, widths, heights)
        placement = self.placement(widths, heights, crops["width"], crops["height"], (drawing.height, drawing.width))
        for name, value in placement._asdict().items():
            crops[name] = value
        crops["bilinear"] = self.interpolation == "bilinear"
