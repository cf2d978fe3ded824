"""A sheet of images beside their augmented crops."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastload.beton.layout import Kind
from fastload.beton.mask_format import MASK_FIELD, MaskFormat
from fastload.beton.pixels import RGB, Bands, PixelFormat, Rgb8
from fastload.data.data_set import DataSet
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import for_further_pictures, resolve_recipe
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
    recipe = resolve_recipe(recipe, images.pixels)
    display = display_for(images.pixels, recipe, rgb_bands)
    # The crops are floats, since a user's own operations expect what training gives them.
    pipeline = Pipeline(images, recipe, batch_size=rows, num_workers=1)
    with closing(pipeline.batches(iter([Request(0, indices)]))) as batches:
        batch = next(batches)
    first, *others = (display.of_crops(group) for group in _groups(batch.images))
    large, small = first[:_MOST_LARGE], [crop for group in others for crop in group][:_MOST_SMALL]
    of_pictures = Display(RGB, for_further_pictures(recipe), ())
    for name in drawable_fields(images.data, images.fields):
        crops = _groups(batch.fields[name])[0][:1]
        if name == MASK_FIELD and (mask_format := images.data.mask_format):
            large += _in_class_colours(crops, mask_format)
        else:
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
    """Turns crops and stored images of 8-bit RGB into bytes for the eye."""

    single_bands = 0  # This many bands of a stored image are also shown by themselves.

    def __init__(self, stored: PixelFormat, recipe: Recipe, rgb_bands: Sequence[str]) -> None:
        self._recipe, self._pixels = recipe, stored.only(recipe.bands)
        self._low, self._high = 0.0, 1.0
        self._shown = list(rgb_places(self._pixels, rgb_bands) or (0, 1, min(2, len(self._pixels.bands) - 1)))

    def of_crops(self, group: Tensor) -> list[NDArray[np.uint8]]:
        """For each crop, (samples, height, width, 3)."""
        values = group.movedim(2, -1).numpy() * self._recipe.std + self._recipe.mean
        return list(self._as_bytes(values)[..., self._shown])

    def of_stored(self, values: NDArray[Any]) -> list[NDArray[np.uint8]]:
        """Shows a stored image in colour, and then band by band."""
        return [values]

    def _as_bytes(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        levels = 255 * (values - self._low) / (self._high - self._low)
        return np.rint(np.nan_to_num(levels)).clip(0, 255).astype(np.uint8)


class BandDisplay(Display):
    """A native band goes from black to white over its range."""

    def __init__(self, stored: PixelFormat, recipe: Recipe, rgb_bands: Sequence[str]) -> None:
        super().__init__(stored, recipe, rgb_bands)
        self._places, (self._low, self._high) = stored.places_of(self._pixels.bands), np.array(self._pixels.ranges).T
        self.single_bands = min(len(self._places), _MOST_BANDS) if len(self._places) > 1 else 0

    def of_stored(self, values: NDArray[Any]) -> list[NDArray[np.uint8]]:
        every = 1 + max(values.shape[:2]) // (4 * _CELL)
        levels = self._as_bytes(values[::every, ::every, self._places])
        return [levels[..., self._shown], *(levels[..., band] for band in range(self.single_bands))]


def display_for(stored: PixelFormat, recipe: Recipe, rgb_bands: Sequence[str]) -> Display:
    return {Rgb8: Display, Bands: BandDisplay}[type(stored)](stored, recipe, rgb_bands)


def drawable_fields(data: DataSet, names: Iterable[str]) -> list[str]:
    part = data.indexes[0].parts[0]
    drawable = {field.name for field in part.fields if field.kind == Kind.IMAGE or part.facts.fields[field.name].mask}
    return [name for name in names if name in drawable][:_MOST_FIELDS]


def _groups(crops: Any) -> list[Tensor]:
    return [group for group in crops if len(group)] if isinstance(crops, tuple) else [crops[None]]


def _in_class_colours(masks: Tensor, mask_format: MaskFormat) -> list[NDArray[np.uint8]]:
    """Ignored pixels are white, as they are in the report."""
    numbers, colours = masks.numpy(), np.array([*mask_format.colours, (255, 255, 255)], np.uint8)
    return list(colours[np.where((numbers >= 0) & (numbers < len(mask_format.colours)), numbers, -1)])


def _coloured(masks: Tensor) -> list[NDArray[np.uint8]]:
    """Each whole number gets a colour of its own, and other values a grey. Of several channels, the first is shown."""
    values = (masks[:, :, 0] if masks.ndim == 5 else masks).numpy()[..., None]
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        return list((255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8).repeat(3, -1))
    return list((values.astype(np.int64) * (157, 97, 211) % 256).astype(np.uint8))
