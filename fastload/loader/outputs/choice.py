"""Which outputs a data set and a recipe give."""

import torch

from fastload.beton.layout import Kind
from fastload.beton.pixels import Bands, PixelFormat, Rgb8
from fastload.errors import UsageError
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import for_further_pictures
from fastload.loader.io.image_set import ImageSet
from fastload.loader.outputs.base import Output
from fastload.loader.outputs.images import BandsOutput, ImageOutput, RgbOutput
from fastload.loader.outputs.masks import MaskOutput

_BY_FORMAT: dict[type[PixelFormat], type[ImageOutput]] = {Rgb8: RgbOutput, Bands: BandsOutput}


def outputs_of(images: ImageSet, recipe: Recipe, planner: Planner, dtype: torch.dtype) -> list[Output]:
    """The image comes first. `recipe` is resolved for it."""
    require_large_enough(images, recipe)
    outputs: list[Output] = [_BY_FORMAT[type(images.pixels)](images.image, images.image, recipe, planner, dtype)]
    for column in images.fields.values():
        if column.type.is_packed:
            raise UsageError(f"The field {column.field!r} holds native images, so it can only be the image itself.")
        if column.type.kind == Kind.IMAGE:
            outputs.append(RgbOutput(column, images.image, for_further_pictures(recipe), planner, dtype))
        elif column.facts.mask:
            outputs.append(MaskOutput(column, recipe, planner))
    return outputs


def require_large_enough(images: ImageSet, recipe: Recipe) -> None:
    height, width = map(max, zip(*(view.smallest_image for view in recipe.views()), strict=True))
    if too_small := images.image.first_smaller_than(width, height):
        name, its_width, its_height = too_small
        raise UsageError(
            f"{name} is {its_width} px wide and {its_height} px high, and crops without resizing need {width} by "
            f"{height}. Choose a smaller size, or crops that are resized."
        )
