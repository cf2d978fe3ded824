"""Which layers a data set and a recipe give."""

import torch

from fastload.beton.layout import Kind
from fastload.errors import UsageError
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import IMAGENET, Recipe
from fastload.loader.band_layer import BandLayer
from fastload.loader.io.image_set import ImageSet
from fastload.loader.layers import Layer, MaskLayer, PictureLayer


def layers_of(images: ImageSet, recipe: Recipe, planner: Planner, dtype: torch.dtype) -> list[Layer]:
    """The image comes first. `recipe` is suited to it."""
    require_large_enough(images, recipe)
    if images.pixels.is_rgb8:
        layers: list[Layer] = [PictureLayer(images.image, recipe, planner, None, dtype, is_image=True)]
    else:
        layers, recipe = [BandLayer(images.image, recipe, planner, dtype)], recipe.model_copy(update=IMAGENET)
    for column in images.fields.values():
        if column.type.is_packed:
            raise UsageError(f"The field {column.field!r} holds native images, so it can only be the image itself.")
        if column.type.kind == Kind.IMAGE:
            layers.append(PictureLayer(column, recipe, planner, column.scale_to(images.image), dtype))
        elif column.facts.mask:
            layers.append(MaskLayer(column, recipe, planner))
    return layers


def require_large_enough(images: ImageSet, recipe: Recipe) -> None:
    height, width = map(max, zip(*(view.smallest_image for view in recipe.views()), strict=True))
    if too_small := images.image.first_smaller_than(width, height):
        name, its_width, its_height = too_small
        raise UsageError(
            f"{name} is {its_width} px wide and {its_height} px high, and crops without resizing need {width} by "
            f"{height}. Choose a smaller size, or crops that are resized."
        )
