"""Whole slides through OpenSlide. Their tiles are read where they lie, since a slide allows any order."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.errors import BadImageError, needing_extra

SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide")
_MOST_OPEN, _CACHE_BYTES = 128, 64 << 20
_MOST_READ_SIDE = 2048  # Larger areas are read in pieces.


def is_slide(path: Path) -> bool:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return path.suffix.lower() in SUFFIXES
    from fastload.converters.encode.rasters.tiff import Tiff

    with path.open("rb") as file:
        return Tiff(file).is_slide


class Slides:
    """It keeps the most recently used ones open. Any thread may use it."""

    def __init__(self) -> None:
        self.opened = functools.lru_cache(_MOST_OPEN)(self._open)
        self._cache: Any = None

    def _open(self, path: Path) -> "Slide":
        with needing_extra("A slide", "slides"):
            import openslide
        try:
            handle = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise BadImageError(f"OpenSlide cannot read it ({error})") from None
        self._cache = self._cache or openslide.OpenSlideCache(_CACHE_BYTES)
        handle.set_cache(self._cache)
        return Slide(handle)


class Slide:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.width, self.height = handle.dimensions
        self.microns_per_pixel = float(handle.properties.get("openslide.mpp-x") or 0)
        self.profile: bytes | None = profile.tobytes() if (profile := handle.color_profile) else None

    def read(self, left: int, top: int, width: float, height: float, reduction: float) -> NDArray[np.uint8]:
        """That area of the full resolution, made smaller by `reduction`, as RGB. What was not scanned is white."""
        size = max(round(width / reduction), 1), max(round(height / reduction), 1)
        # A level's reduction is measured from its rounded sides, so one that is meant to be 4 may be 4.001.
        level = self._handle.get_best_level_for_downsample(reduction * 1.01)
        rest = reduction / self._handle.level_downsamples[level]
        rest = 1.0 if abs(rest - 1) <= 0.01 else rest
        picture, step = Image.new("RGB", size), max(int(_MOST_READ_SIDE / max(rest, 1)), 1)
        for y in range(0, size[1], step):
            for x in range(0, size[0], step):
                piece = min(step, size[0] - x), min(step, size[1] - y)
                corner = left + round(x * reduction), top + round(y * reduction)
                stored = self._handle.read_region(corner, level, [math.ceil(side * rest) for side in piece])
                flat = Image.alpha_composite(Image.new("RGBA", stored.size, "white"), stored).convert("RGB")
                box = 0, 0, piece[0] * rest, piece[1] * rest
                picture.paste(flat if rest == 1 else flat.resize(piece, Image.Resampling.BICUBIC, box), (x, y))
        return np.asarray(picture)
