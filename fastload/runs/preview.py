"""A sheet of images beside their augmented crops."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastload.beton.layout import Kind
from fastload.data.data_set import DataSet
from fastload.loader.fetching import locate_and_fetch
from fastload.loader.image_set import ImageSet
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import Recipe
from fastload.loader.requests import Request

_CELL, _GAP = 144, 4
_MOST_LARGE, _MOST_SMALL, _MOST_FIELDS = 4, 8, 4


def contact_sheet(images: ImageSet, recipe: Recipe, rows: int = 6) -> Image.Image:
    """Each row: the stored image, the first view's crops, its pictures and masks, and at half the size other crops."""
    indices = np.unique(np.linspace(0, len(images) - 1, rows).astype(np.int64))
    # The crops are floats, since a user's own operations expect what training gives them.
    pipeline = Pipeline(images, recipe, batch_size=rows, num_workers=1)
    with closing(pipeline.batches(iter([Request(0, indices)]))) as batches:
        batch = next(batches)
    first, *others = (_as_bytes(group, recipe) for group in _groups(batch.images))
    large, small = first[:_MOST_LARGE], [crop for group in others for crop in group][:_MOST_SMALL]
    for name in drawable_fields(images.data, images.fields):
        crops = _groups(batch.fields[name])[0][:1]
        large += _coloured(crops) if images.fields[name].facts.mask else _as_bytes(crops, recipe)

    step, half = _CELL + _GAP, (_CELL + _GAP) // 2
    first_small = (1 + len(large)) * step
    sheet = Image.new("RGB", (first_small + (len(small) + 1) // 2 * half - _GAP, len(indices) * step - _GAP), "white")
    located = locate_and_fetch(images, indices)
    for row in range(len(indices)):
        cells = [(images.image.value(located, row), 0, 0, _CELL)]
        cells += [(crop[row], (1 + n) * step, 0, _CELL) for n, crop in enumerate(large)]
        cells += [(crop[row], first_small + n // 2 * half, n % 2 * half, half - _GAP) for n, crop in enumerate(small)]
        for pixels, left, top, side in cells:
            image = Image.fromarray(pixels)
            scale = side / max(image.size)
            fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            sheet.paste(fitted, (left + (side - fitted.width) // 2, row * step + top + (side - fitted.height) // 2))
    return sheet


def drawable_fields(data: DataSet, names: Iterable[str]) -> list[str]:
    part = data.indexes[0].parts[0]
    drawable = {field.name for field in part.fields if field.kind == Kind.IMAGE or part.facts.fields[field.name].mask}
    return [name for name in names if name in drawable][:_MOST_FIELDS]


def _groups(crops: Any) -> list[Tensor]:
    return [group for group in crops if len(group)] if isinstance(crops, tuple) else [crops[None]]


def _as_bytes(group: Tensor, recipe: Recipe) -> list[NDArray[np.uint8]]:
    """For each crop, (samples, height, width, 3)."""
    levels = 255 * (group.movedim(2, -1).numpy() * recipe.std + recipe.mean)
    return list(np.rint(np.nan_to_num(levels)).clip(0, 255).astype(np.uint8))


def _coloured(masks: Tensor) -> list[NDArray[np.uint8]]:
    """Each whole number gets a colour of its own, and other values a grey. Of several channels, the first is shown."""
    values = (masks[:, :, 0] if masks.ndim == 5 else masks).numpy()[..., None]
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        return list((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8).repeat(3, -1))
    return list((values.astype(np.int64) * (157, 97, 211) % 256).astype(np.uint8))
