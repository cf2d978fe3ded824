"""A microscope's stack in a TIFF: each depth at each time is a picture, whose bands are the channels."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from fastload.converters.encode.rasters import tiff_metadata
from fastload.converters.encode.rasters.tiff import ORIENTATION, open_tiff
from fastload.converters.encode.rasters.tiff_planes import require_codecs, require_whole
from fastload.converters.errors import BadImageError
from fastload.converters.raster import UPRIGHT, Raster, picture_bands, require_within_limits, turned
from fastload.converters.volumes import geometry
from fastload.converters.volumes.geometry import Slice

_UNNAMED_AXES = "IQ"  # tifffile calls an axis so if the file does not say what it is.


class Stacks:
    """An OME-TIFF may hold several, such as one for each position of the stage."""

    def __init__(self, file: IO[bytes]) -> None:
        tiff = open_tiff(file)
        if _has_lost_pages(tiff):
            raise BadImageError("a TIFF that is truncated")
        size = tiff.series[0].keyframe.size
        # Outside OME, smaller pages are thumbnails or levels of a pyramid.
        self._all = [s for s in tiff.series if not s.keyframe.is_mask and (tiff.is_ome or s.keyframe.size >= size)]

    @property
    def is_one_picture(self) -> bool:
        return len(self._all) == 1 and all(axis == "C" for axis in _axes_of_pages(self._all[0]))

    def slices(self, wanted: int | None) -> Iterator[Slice]:
        all_pages = [_page_numbers(series) for series in self._all]
        first, is_one = 0, sum(map(len, all_pages)) == 1
        for image, (series, pages) in enumerate(zip(self._all, all_pages, strict=True)):
            count, depth, channels = pages.shape
            bands, pixel_size = _band_names(series, image, channels), _pixel_size(series, image)
            for volume in geometry.chosen_volumes(count, depth, wanted):
                for number in geometry.evenly_spaced(depth, wanted):
                    raster = _picture(series, pages[volume, number].tolist(), bands)
                    yield Slice(None if is_one else first + volume, number, _upright(raster, series, *pixel_size))
            first += count


def _has_lost_pages(tiff: Any) -> bool:
    """Each page points to the next, and the last to zero. tifffile stops silently at one that points to nothing."""
    if (tiff.imagej_metadata or {}).get("images", 1) > tiff.series[0].size // tiff.series[0].keyframe.size:
        return True  # ImageJ says how many there should be.
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)


def _axes_of_pages(series: Any) -> list[str]:
    return [axis for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS" and size > 1]


def _page_numbers(series: Any) -> NDArray[np.intp]:
    """(volumes, depth, channels). Times, and any other named axes, give further volumes."""
    axes = _axes_of_pages(series)
    depths = [place for place, axis in enumerate(axes) if axis in f"Z{_UNNAMED_AXES}"]
    if len(depths) > 1 or not series.axes.endswith(("YX", "YXS")):
        raise BadImageError(
            f"nothing says what the axes of its shape {series.shape} are; save it with them named, as with tifffile's "
            "metadata={'axes': 'ZCYX'}"
        )
    sizes = [series.shape[series.axes.index(axis)] for axis in axes]
    channels = [place for place, axis in enumerate(axes) if axis == "C"]
    others = [place for place in range(len(axes)) if place not in depths + channels]
    numbers = np.arange(math.prod(sizes)).reshape(sizes).transpose(others + depths + channels)
    return numbers.reshape([math.prod(sizes[place] for place in places) for places in (others, depths, channels)])


def _band_names(series: Any, image: int, channels: int) -> tuple[str, ...]:
    """It is empty if they are only numbered."""
    page, names = series.keyframe, tiff_metadata.channel_names(series, channels, image)
    if len(set(names)) == len(names) == channels * page.samplesperpixel and all(names):
        return tuple(names)
    has_colours = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and channels == 1
    return picture_bands(page.samplesperpixel) if has_colours else ()


def _picture(series: Any, pages: list[int], bands: tuple[str, ...]) -> Raster:
    first = series.keyframe
    is_tinted = first.photometric == PHOTOMETRIC.PALETTE and first.parent.is_imagej  # That is only for the display.
    is_jpeg = first.photometric == PHOTOMETRIC.YCBCR and first.compression == COMPRESSION.JPEG
    is_plain = first.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if not (is_plain or is_tinted or is_jpeg) or first.imagedepth > 1 or first.dtype is None:
        raise BadImageError("a stack whose pages are not plain grey or RGB; save it so")
    band_count = len(pages) * first.samplesperpixel
    require_within_limits(first.imagewidth, first.imagelength, band_count, first.dtype.itemsize)
    require_codecs(first)
    values = np.dstack([_read_page(series, number) for number in pages])
    if first.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind != "b":
        values = tiff_metadata.white_of(values.dtype, first.bitspersample) - values
    return Raster.of(values, bands, first.bitspersample)


def _read_page(series: Any, number: int) -> NDArray[Any]:
    """(height, width, samples)."""
    first, file = series.keyframe, series.parent
    if series.is_truncated:  # ImageJ describes only the first page of a large file, and the others follow it.
        file.filehandle.seek(series.dataoffset + number * first.nbytes)
        values = file.filehandle.read_array(file.byteorder + first.dtype.char, first.size)
    else:
        require_whole([series[number]], first)
        values = series[number].asarray(maxworkers=1)
    separate, _, height, width, interleaved = first.shaped
    return values.reshape(separate, height, width, interleaved).transpose(1, 2, 0, 3).reshape(height, width, -1)


def _pixel_size(series: Any, image: int) -> tuple[float, float]:
    """Gives a pixel's height and width in one unit, or ones if the file does not say."""
    page = series.keyframe
    if page.parent.is_ome:
        given = dict(re.findall(r'\sPhysicalSize(\w+)="([^"]*)"', tiff_metadata.ome_image(series, image)))
        if "X" in given and "Y" in given and given.get("XUnit", "µm") == given.get("YUnit", "µm"):
            return float(given["Y"]) or 1, float(given["X"]) or 1
    # A resolution is a fraction: so many pixels to so many units.
    across, down = (page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution"))
    return (down[1] / down[0], across[1] / across[0]) if all((*across, *down)) else (1, 1)


def _upright(raster: Raster, series: Any, pixel_height: float, pixel_width: float) -> Raster:
    raster = geometry.with_square_pixels(raster, pixel_height, pixel_width)
    return replace(raster, values=turned(raster.values, UPRIGHT.get(series.keyframe.tags.valueof(ORIENTATION))))
