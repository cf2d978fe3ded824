"""A model's evaluation view, which can also be called on one image."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from pydantic import PrivateAttr
from torch import Tensor

from fastload.beton.pixels import RGB, PixelFormat
from fastload.converters.encode.rasters import survey
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.raster import Content
from fastload.converters.samples import Plan, Samples
from fastload.converters.source import Item, Source
from fastload.errors import FastloadError, UsageError
from fastload.inference.file_crops import crop_of, normalised
from fastload.loader.augment.recipes import CenterCrop

_MOST_CHANNELS = 4  # A picture has up to this many, with its alpha.


class ModelRecipe(CenterCrop):
    """It equals the plain CenterCrop of the same settings, and a Loader takes it as one."""

    _pixels: PixelFormat = PrivateAttr(RGB)

    @classmethod
    def of(cls, view: CenterCrop, pixels: PixelFormat) -> Self:
        recipe = cls(**view.model_dump(exclude_unset=True))
        recipe._pixels = pixels
        return recipe

    def __call__(self, image: Any) -> Tensor:
        """Gives (bands, height, width), as `embed` and `predict` show a file to the model."""
        item = Item(os.fspath(image) if isinstance(image, str | os.PathLike) else "the image")
        source = _OneImage(item, _content_of(image, len(self.mean)))
        samples = Samples(source, "", {"": [item]}, source.read, [], Plan(source.name))
        crop = crop_of(samples, item, self, self._pixels)
        if isinstance(crop, str) and (wider := self._format_with_more_bands(samples)):
            crop = crop_of(samples, item, self, wider)
        if isinstance(crop, str):
            raise FastloadError(f"The model takes {self._pixels}, and cannot use {item.name}: {crop}.")
        return normalised(crop.image, self, torch.empty(0, dtype=torch.float32, device="cpu"))

    def _format_with_more_bands(self, samples: Samples) -> PixelFormat | None:
        """A model may take only some of the bands that its files have."""
        if self.bands:
            with suppress(FastloadError):
                found = survey.choose(samples, PixelOptions("native"), workers=1, visible=False)
                return found if set(found.bands) > set(self.bands) else None
        return None

    def __eq__(self, other: object) -> bool:
        return type(other) in (CenterCrop, ModelRecipe) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(CenterCrop(**vars(self)))


class _OneImage(Source):
    name = "one image"

    def __init__(self, item: Item, content: Content) -> None:
        self._item, self._content = item, content

    def samples(self) -> Iterable[Item]:
        return [self._item]

    def read(self, item: Item) -> Content:
        return self._content


def _content_of(image: Any, bands: int) -> Content:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.size:
        has_bands_first = image.ndim == 3 and image.shape[0] <= max(bands, _MOST_CHANNELS) < image.shape[2]
        if not has_bands_first:
            return image
    found = f"{type(image).__name__}{f' of {tuple(image.shape)}' if hasattr(image, 'shape') else ''}"
    raise UsageError(
        f"The recipe takes one image, and got this: {found}. Give it a path, a file's bytes, a Pillow image, or a "
        "NumPy array of (height, width) or (height, width, bands)."
    )
