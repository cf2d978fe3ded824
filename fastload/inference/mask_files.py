"""Writing one mask: as a palette PNG, or as a GeoTIFF that lies on the map where its image does."""

import io
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from fastload.beton.mask_format import Colour
from fastload.converters.encode.rasters.tiff_metadata import GDAL_NO_DATA
from fastload.converters.raster import UPRIGHT, Content, turned

# These are the pixel scale, the tie points, the transformation, and the coefficients of a sensor's model.
_PLACING_TAGS = (33550, 33922, 34264, 50844)
_KEY_TAGS = (34735, 34736, 34737)  # These name the coordinate system.
_ORIENTATION = 274
_OPPOSITE_ORIENTATION = {6: 8, 8: 6}  # Every other one is its own opposite.
_TILE = 256


class Georeference(NamedTuple):
    tags: list[tuple[Any, ...]]  # These are as tifffile writes them.
    orientation: int

    @classmethod
    def of(cls, content: Content) -> Self | None:
        """None unless `content` is the bytes of a GeoTIFF."""
        if not (isinstance(content, bytes) and content.startswith((b"II", b"MM"))):
            return None
        try:
            with tifffile.TiffFile(io.BytesIO(content)) as file:
                found = file.pages.first.tags
                tags = [_as_written(found[code]) for code in (*_PLACING_TAGS, *_KEY_TAGS) if code in found]
                is_placed = any(code in found for code in _PLACING_TAGS)
                return cls(tags, found.valueof(_ORIENTATION, 1)) if is_placed else None
        except (tifffile.TiffFileError, struct.error):  # Other formats start alike.
            return None


def _as_written(tag: Any) -> tuple[Any, ...]:
    """Text is copied as it lies in the file, since the keys point into it, and tifffile strips what it decodes."""
    is_text = tag.dtype == tifffile.DATATYPE.ASCII
    return tag.code, tag.dtype, tag.count, tag.astuple()[3] if is_text else tag.value


def unknown_in(mask: NDArray[np.integer]) -> int:
    """The value of a pixel that has no class."""
    return int(np.iinfo(mask.dtype).max)


def write_png(path: Path, mask: NDArray[np.integer], colours: Sequence[Colour]) -> None:
    """A palette has 256 entries, so a mask of more classes is 16-bit grey."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(_palette(mask, colours).tobytes())
    image.save(path, "PNG")


def write_geotiff(path: Path, mask: NDArray[np.integer], colours: Sequence[Colour], place: Georeference) -> None:
    """The image was turned upright for the model, and its georeference is of its rows as they are stored."""
    mask = turned(mask, UPRIGHT.get(_OPPOSITE_ORIENTATION.get(place.orientation, place.orientation)))
    tifffile.imwrite(
        path,
        mask,
        photometric="palette",
        colormap=_palette(mask, colours).T.astype(np.uint16) * 257,
        tile=(_TILE, _TILE),
        compression="zlib",
        metadata=None,
        extratags=[*place.tags, (GDAL_NO_DATA, "s", 0, str(unknown_in(mask)))],
    )


def _palette(mask: NDArray[np.integer], colours: Sequence[Colour]) -> NDArray[np.uint8]:
    palette = np.full((unknown_in(mask) + 1, 3), 255, np.uint8)
    palette[: len(colours)] = colours
    return palette
