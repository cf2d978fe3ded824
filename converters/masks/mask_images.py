"""Reading a mask's file exactly: indices and not their colours, and no colour profile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fastload.converters.encode import pictures
from fastload.converters.encode.rasters import reading
from fastload.converters.errors import BadImageError
from fastload.converters.masks import values
from fastload.converters.masks.frames import Frame, frame_of_tiff
from fastload.converters.masks.options import UnclearMasksError
from fastload.converters.masks.values import Values
from fastload.converters.raster import require_within_limits
from fastload.wording import option

_EXACT_FORMATS = ("PNG", "BMP", "GIF", "PPM")
_LOSSY_COMPRESSIONS = ("JPEG", "WEBP")  # These are parts of the names of a TIFF's.


@dataclass(frozen=True)
class MaskImage:
    frame: Frame
    rows: Callable[[int, int], Values]  # It reads from one row up to another, as they are stored.
    palette: Values | None = None  # For each index, this has the value of its colour.
    no_data: int | None = None  # The file says that this value stands for no data.

    @classmethod
    def of_array(cls, pixels: NDArray[Any], frame: Frame | None = None, palette: Values | None = None) -> "MaskImage":
        own = values.of_pixels(pixels)
        return cls(frame or Frame((own.shape[1], own.shape[0])), lambda top, bottom: own[top:bottom], palette)


def open_mask(file: IO[bytes], name: str, threshold: int | None) -> MaskImage:
    """A TIFF is read only as far as it is asked for, so the file must stay open."""
    is_tiff = file.read(4) in reading.TIFF_SIGNATURES
    file.seek(0)
    return _tiff(file, name, threshold) if is_tiff else _picture(file.read(), name, threshold)


def _picture(content: bytes, name: str, threshold: int | None) -> MaskImage:
    image = pictures.open_image(content)
    require_within_limits(*image.size)
    is_exact_webp = image.format == "WEBP" and b"VP8L" in content[:64]
    if not (image.format in _EXACT_FORMATS or is_exact_webp or threshold):
        raise _blurred(name, str(image.format))
    if pictures.has_further_frames(image):
        raise BadImageError("it has several frames")
    if image.format == "PNG" and content[24] == 16 and content[25]:  # Pillow would keep only the high bytes.
        raise BadImageError("it has several channels of 16 bits; save it as one band of class numbers")
    frame = Frame(image.size, pictures.loaded(image))
    if threshold:
        is_deep = image.mode.startswith(("I", "F"))
        return MaskImage.of_array(_above(np.asarray(image if is_deep else image.convert("RGBA")), threshold), frame)
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA") and not image.mode.startswith(("I", "F")):
        raise BadImageError(f"its colours are {image.mode}; save it as grey, RGB or with a palette")
    palette = None
    if image.mode == "P":
        colours = np.array(image.getpalette("RGB"), np.uint8).reshape(1, -1, 3)
        palette = np.pad(values.of_pixels(colours)[0], (0, 256 - colours.shape[1]))
    return MaskImage.of_array(np.asarray(image), frame, palette)


def _tiff(file: IO[bytes], name: str, threshold: int | None) -> MaskImage:
    import tifffile

    from fastload.converters.encode.rasters import tiff_metadata
    from fastload.converters.encode.rasters.tiff_planes import Planes

    frame = frame_of_tiff(file)
    file.seek(0)
    all_series = tifffile.TiffFile(file, _multifile=False).series
    series: Any = all_series[0]
    page = series.keyframe
    if not threshold and any(part in getattr(page.compression, "name", "") for part in _LOSSY_COMPRESSIONS):
        raise _blurred(name, f"TIFF with {page.compression.name} compression")
    is_stack = series.size > page.size or any(
        s.keyframe.size == page.size and not s.keyframe.is_mask for s in all_series[1:]
    )
    if is_stack or (page.samplesperpixel > 1 and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK):
        raise BadImageError("it has several pages or bands; save it as one band of class numbers")
    no_data = tiff_metadata.no_data_of(page)
    planes = Planes(series, 1, no_data)

    def rows(top: int, bottom: int) -> Values:
        require_within_limits(frame.size[0], bottom - top)
        pixels = planes.rows(top, bottom)
        return values.of_pixels(_above(pixels, threshold) if threshold else pixels)

    if threshold:
        return MaskImage(frame, rows)
    palette = None
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.bitspersample > 1:
        levels = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap  # Some programs write only bytes.
        palette = values.of_pixels(levels.T[None].astype(np.uint8))[0]
    return MaskImage(frame, rows, palette, int(no_data) if math.isfinite(no_data) else None)


def _above(pixels: NDArray[Any], threshold: int) -> NDArray[np.bool_]:
    """A pixel is as bright as its brightest channel, and no brighter than it is opaque."""
    if pixels.dtype == np.bool_:
        return pixels
    pixels = np.atleast_3d(pixels)
    is_bright: NDArray[np.bool_] = pixels[..., :3].max(2) >= threshold
    return is_bright & (pixels[..., 3] >= threshold) if pixels.shape[2] == 4 else is_bright


def _blurred(name: str, kind: str) -> UnclearMasksError:
    return UnclearMasksError(
        f"The mask {name} is a {kind}, which blurs its values. If the masks show a bright object on a dark ground, "
        f"pass {option('mask_threshold', 128)}. Otherwise export them again as PNG."
    )
