"""Bringing a scene to another resolution, a few rows at a time."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.raster import Raster, Scene


class Resampled:
    """The filter is antialiased bilinear, which gives no value beyond those around it. Missing values do not mix in."""

    def __init__(self, scene: Scene, width: int, height: int) -> None:
        self._scene, self.width, self.height = scene, width, height

    def rows(self, top: int, bottom: int) -> Raster:
        scene = self._scene
        if (scene.width, scene.height) == (self.width, self.height):
            return scene.rows(top, bottom)
        scale = scene.height / self.height
        reach = max(scale, 1) + 1
        first, stop = max(math.floor(top * scale - reach), 0), min(math.ceil(bottom * scale + reach), scene.height)
        source = scene.rows(first, stop)
        box = 0, top * scale - first, scene.width, min(bottom * scale, scene.height) - first

        def resized(plane: NDArray[Any]) -> NDArray[Any]:
            image = Image.fromarray(plane.astype(np.float32))
            return np.asarray(image.resize((self.width, bottom - top), Image.Resampling.BILINEAR, box))

        values = np.empty((bottom - top, self.width, len(source.bands)), source.values.dtype)
        is_missing = np.zeros(values.shape, bool)
        for band, is_present in enumerate(np.moveaxis(source.is_present(), 2, 0)):
            plane, low, high = np.where(is_present, source.values[..., band], 0), np.float64(0), np.float64(0)
            # Pillow works in float32, which has too few digits for wider types unless their common part is taken out.
            if is_wide := plane.itemsize >= 4 and plane.dtype != np.float32 and is_present.any():
                low, high = np.float64(plane[is_present].min()), np.float64(plane[is_present].max())
                plane = np.where(is_present, plane - low, 0)
            plane = resized(plane)
            if not is_present.all():
                shares = resized(is_present)
                plane, is_missing[..., band] = plane / np.maximum(shares, 0.5), shares < 0.5
            plane = (plane + low).clip(low, high) if is_wide else plane
            values[..., band] = plane if values.dtype.kind == "f" else np.rint(plane)
        return replace(source, values=values).missing_at(is_missing)
