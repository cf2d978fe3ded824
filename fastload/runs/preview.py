"""A sheet of images beside their augmented crops."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastload.beton.layout import Kind
from fastload.beton.pixels import RGB, PixelFormat
from fastload.data.data_set import DataSet
from fastload.loader.augment.recipes import CenterCrop, Recipe
from fastload.loader.augment.resolving import suited
from fastload.loader.io.image_set import ImageSet
from fastload.loader.io.remote_reads import locate_and_fetch
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request
from fastload.models.bands import rgb_places

_CELL, _GAP = 144, 4
_MOST_LARGE, _MOST_SMALL, _MOST_FIELDS, _MOST_BANDS = 4, 8, 4, 16


def contact_sheet(images: ImageSet, recipe: Recipe, rows: int = 6, rgb_bands: Sequence[str] = ()) -> Image.Image:
    """Each row: the stored image, the first view's crops, its pictures and masks, and at half the size other crops.

    Of native images, it ends with each band in grey.
    """
    indices = np.unique(np.linspace(0, len(images) - 1, rows).astype(np.int64))
    recipe = suited(recipe, images.pixels)
    display = Display(images.pixels, recipe, rgb_bands)
    # The crops are floats, since a user's own operations expect what training gives them.
    pipeline = Pipeline(images, recipe, batch_size=rows, num_workers=1)
    with closing(pipeline.batches(iter([Request(0, indices)]))) as batches:
        batch = next(batches)
    first, *others = (display.of_crops(group) for group in _groups(batch.images))
    large, small = first[:_MOST_LARGE], [crop for group in others for crop in group][:_MOST_SMALL]
    of_pictures = display if images.pixels.is_rgb8 else Display(RGB, CenterCrop(), ())
    for name in drawable_fields(images.data, images.fields):
        crops = _groups(batch.fields[name])[0][:1]
        large += _coloured(crops) if images.fields[name].facts.mask else of_pictures.of_crops(crops)

    step, half = _CELL + _GAP, (_CELL + _GAP) // 2
    first_small, small_cells = (1 + len(large)) * step, len(small) + display.single_bands
    sheet = Image.new("RGB", (first_small + (small_cells + 1) // 2 * half - _GAP, len(indices) * step - _GAP), "white")
    located = locate_and_fetch(images, indices)
    for row in range(len(indices)):
        stored, *bands = display.of_stored(images.image.value(located, row))
        cells = [(stored, 0, 0, _CELL)]
        cells += [(crop[row], (1 + n) * step, 0, _CELL) for n, crop in enumerate(large)]
        for n, pixels in enumerate([*(crop[row] for crop in small), *bands]):
            cells.append((pixels, first_small + n // 2 * half, n % 2 * half, half - _GAP))
        for pixels, left, top, side in cells:
            image = Image.fromarray(pixels)
            scale = side / max(image.size)
            fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            sheet.paste(fitted, (left + (side - fitted.width) // 2, row * step + top + (side - fitted.height) // 2))
    return sheet


class Display:
    """Turns images of any format into RGB bytes for the eye. A native band goes from black to white over its range."""

    def __init__(self, stored: PixelFormat, recipe: Recipe, rgb_bands: Sequence[str]) -> None:
        pixels = stored.only(recipe.bands)
        self._recipe, self._is_rgb8, self._places = recipe, pixels.is_rgb8, stored.places_of(pixels.bands)
        self._low, self._high = np.array([(0.0, 1.0)] if pixels.is_rgb8 else pixels.ranges).T
        self._shown = list(rgb_places(pixels, rgb_bands) or (0, 1, min(2, len(pixels.bands) - 1)))
        self.single_bands = 0 if pixels.is_rgb8 or len(pixels.bands) == 1 else min(len(pixels.bands), _MOST_BANDS)

    def of_crops(self, group: Tensor) -> list[NDArray[np.uint8]]:
        """For each crop, (samples, height, width, 3)."""
        values = group.movedim(2, -1).numpy() * self._recipe.std + self._recipe.mean
        return list(self._as_bytes(values)[..., self._shown])

    def of_stored(self, values: NDArray[Any]) -> list[NDArray[np.uint8]]:
        """Shows a stored image in colour, and then band by band."""
        if self._is_rgb8:
            return [values]
        every = 1 + max(values.shape[:2]) // (4 * _CELL)
        levels = self._as_bytes(values[::every, ::every, self._places])
        return [levels[..., self._shown], *(levels[..., band] for band in range(self.single_bands))]

    def _as_bytes(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        levels = 255 * (values - self._low) / (self._high - self._low)
        return np.rint(np.nan_to_num(levels)).clip(0, 255).astype(np.uint8)


def drawable_fields(data: DataSet, names: Iterable[str]) -> list[str]:
    part = data.indexes[0].parts[0]
    drawable = {field.name for field in part.fields if field.kind == Kind.IMAGE or part.facts.fields[field.name].mask}
    return [name for name in names if name in drawable][:_MOST_FIELDS]


def _groups(crops: Any) -> list[Tensor]:
    return [group for group in crops if len(group)] if isinstance(crops, tuple) else [crops[None]]


def _coloured(masks: Tensor) -> list[NDArray[np.uint8]]:
    """Each whole number gets a colour of its own, and other values a grey. Of several channels, the first is shown."""
    values = (masks[:, :, 0] if masks.ndim == 5 else masks).numpy()[..., None]
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        return list((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8).repeat(3, -1))
    return list((values.astype(np.int64) * (157, 97, 211) % 256).astype(np.uint8))
