"""What a TIFF's values mean, through tifffile."""

import math
from dataclasses import replace
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fastload.beton.pixels import COLOURS, MOST_BANDS, numbered_bands
from fastload.converters.encode.rasters import tiff_metadata
from fastload.converters.encode.rasters.tiff_planes import Planes
from fastload.converters.errors import BadImageError
from fastload.converters.raster import (
    ALPHA,
    CALIBRATED,
    UPRIGHT,
    Raster,
    are_colours,
    require_within_limits,
    turned,
)

_PILLOWS_COMPRESSIONS = {
    COMPRESSION[name] for name in ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "JPEG", "OJPEG")
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
ORIENTATION, _PROFILE = 274, 34675


def open_tiff(file: IO[bytes]) -> Any:
    """Gives tifffile's reader, which has at least one series."""
    try:
        # The pages of an OME-TIFF may lie in other files, which are samples of their own.
        tiff = tifffile.TiffFile(file, _multifile=False)
        if _is_stack_of_single_writes(tiff):
            file.seek(0)
            tiff = tifffile.TiffFile(file, _multifile=False, is_shaped=False)
    except (tifffile.TiffFileError, IndexError) as error:
        raise BadImageError(f"a damaged TIFF ({error})") from None
    if not tiff.series:
        raise BadImageError("a damaged TIFF (it has no page)")
    return tiff


def _is_stack_of_single_writes(tiff: Any) -> bool:
    """tifffile notes each page that it appends as an image of its own. Without those notes, they are one stack."""
    are_alike = len({(series.shape, series.dtype, len(series)) for series in tiff.series}) == 1
    return tiff.is_shaped and len(tiff.series) > 1 and are_alike and len(tiff.series[0].shape) == 2


class Tiff:
    """The file's first image at its full resolution. The pages of a stack are further bands."""

    def __init__(self, file: IO[bytes]) -> None:
        self._tiff = open_tiff(file)
        self._series: Any = self._tiff.series[0]
        self._first: Any = self._series.keyframe
        self.width, self.height = self._first.imagewidth, self._first.imagelength
        self._samples = self._first.samplesperpixel
        pages = self._series.size // max(self.width * self.height * self._samples, 1)
        self._pages = pages if pages * self._samples <= MOST_BANDS else 1
        # Smaller pages are thumbnails or levels of a pyramid.
        others = [series for series in self._tiff.series[1:] if not series.keyframe.is_mask]
        self._pages_left_out = pages - self._pages + sum(len(s) for s in others if s.keyframe.size >= self._first.size)
        self._no_data = tiff_metadata.no_data_of(self._first)
        self._calibration = tiff_metadata.calibration_of(self._first, self._pages * self._samples)
        self._planes, self._mask = Planes(self._series, self._pages, self._no_data), self._find_mask()
        self._bands = self._band_names()
        self.turn = UPRIGHT.get(self._first.tags.valueof(ORIENTATION))

    def _find_mask(self) -> Planes | None:
        """GDAL's mask is a further image of the same size, which is zero where there is no data."""
        masks = (series for series in self._tiff.series[1:] if series.keyframe.is_mask)
        whole = next((series for series in masks if series.keyframe.shaped[2:4] == (self.height, self.width)), None)
        return None if whole is None else Planes(whole, 1, math.nan)

    @property
    def needs_colour_conversion(self) -> bool:
        """Palettes, CMYK and Lab are for the eye, as are fewer than 8 bits. Pillow reads those."""
        photometric, page = self._first.photometric, self._first
        if photometric == PHOTOMETRIC.PALETTE:
            return not (self._tiff.is_imagej and self._pages > 1)  # There the palette only tints the display.
        if photometric == PHOTOMETRIC.YCBCR:
            return page.compression in _PILLOWS_COMPRESSIONS - {COMPRESSION.JPEG}
        is_plain = photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        return not is_plain or (np.max(page.bitspersample) < 8 and self._pages * self._samples == 1)

    @property
    def is_picture(self) -> bool:
        """Pillow reads such a file rightly and whole, and it has no band that could be data."""
        page = self._first
        is_simple = page.dtype == np.uint8 and page.bitspersample == 8 and not self._pages_left_out
        is_simple &= page.compression in _PILLOWS_COMPRESSIONS and tiff_metadata.GDAL_NO_DATA not in page.tags
        is_simple &= self._pages == 1 and (self._samples == 1 or page.planarconfig == 1)
        is_simple &= self._mask is None and self._calibration is None
        return self.needs_colour_conversion or (is_simple and (len(self._bands) == 1 or self._bands == COLOURS))

    @property
    def is_slide(self) -> bool:
        """It is a pyramid of RGB tiles, as scanners write them."""
        has_rgb_bytes = self._first.dtype == np.uint8 and self._bands[:3] == COLOURS and self._pages == 1
        is_plain_pyramid = len(self._series.levels) > 1 and not (self._first.is_geotiff or self._first.subifds)
        return (
            has_rgb_bytes and self._first.is_tiled and (is_plain_pyramid or self._tiff.is_svs or self._tiff.is_philips)
        )

    def whole(self) -> Raster:
        raster = self.rows(0, self.height)
        return replace(raster, values=turned(raster.values, self.turn))

    def rows(self, top: int, bottom: int) -> Raster:
        """Reads some rows as they are stored, whatever the file's orientation."""
        page = self._first
        if page.dtype is None or not self.width * self.height:
            raise BadImageError("a TIFF that is damaged, or has an unsupported sample type")
        require_within_limits(self.width, bottom - top, self._pages * self._samples, page.dtype.itemsize)
        if page.imagedepth > 1:
            raise BadImageError("a TIFF of volume tiles; save its slices as pages")
        values = self._planes.rows(top, bottom)
        if (self._tiff.imagej_metadata or {}).get("images", 1) > self._pages + self._pages_left_out:
            raise BadImageError("a TIFF that is truncated")
        if (np.diff(order := tiff_metadata.page_order(self._series, self._pages)) < 0).any():
            values = values[..., (order[:, None] * self._samples + np.arange(self._samples)).ravel()]
        raster = self._as_raster(values)
        is_missing = self._missing_in(raster, top, bottom)
        if self._calibration:
            raster = _calibrated(raster, *self._calibration)
        return raster if is_missing is None else raster.missing_at(is_missing)

    def _missing_in(self, raster: Raster, top: int, bottom: int) -> NDArray[np.bool_] | None:
        """Gives None if the raster's no-data value says it all."""
        has_colours = are_colours(raster.bands[:3]) or self._first.photometric == PHOTOMETRIC.RGB
        is_picture = has_colours or ALPHA in raster.bands
        is_by_pixel = is_picture and raster.values.dtype.kind == "u" and not math.isnan(raster.no_data)
        if not (is_by_pixel or self._mask or self._calibration):
            return None
        is_missing = ~raster.is_present()
        if is_by_pixel:  # A red roof has 255 in one band and 0 in another.
            is_missing = np.atleast_3d(is_missing[..., [name != ALPHA for name in raster.bands]].all(2))
        return is_missing | (self._mask.rows(top, bottom) == 0) if self._mask else is_missing

    def _as_raster(self, values: NDArray[Any]) -> Raster:
        page, no_data = self._first, self._no_data
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # tifffile widens 5-6-5 bits to 8.
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind != "b":
            white = tiff_metadata.white_of(values.dtype, bits)
            values = np.where(np.array(self._bands) == ALPHA, values, white - values)
            no_data = no_data if math.isnan(no_data) else float(white - values.dtype.type(no_data))
        return Raster.of(
            values,
            self._bands,
            bits,
            no_data=no_data,
            pages_left_out=self._pages_left_out,
            profile=page.tags.valueof(_PROFILE),
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        )

    def _band_names(self) -> tuple[str, ...]:
        page, names = self._first, list(numbered_bands(self._pages * self._samples))
        if len(given := tiff_metadata.band_names(self._series, self._pages)) == len(set(given)) == len(names) and all(
            given
        ):
            return tuple(given)
        if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and self._samples >= 3:
            names[:3] = COLOURS
        for place, meaning in enumerate(page.extrasamples, self._samples - len(page.extrasamples)):
            if meaning in _ALPHAS and ALPHA not in names and 0 < place < len(names):
                names[place] = ALPHA
        return tuple(names)


def _calibrated(raster: Raster, scales: NDArray[np.float64], offsets: NDArray[np.float64]) -> Raster:
    """The type is float32 where that tells all the levels apart that the stored type has."""
    is_narrow = raster.values.itemsize <= 2 and (np.abs(offsets) < 2**22 * np.abs(scales)).all()
    with np.errstate(over="ignore"):
        values = (raster.values * scales + offsets).astype(np.float32 if is_narrow else np.float64)
    return replace(raster, values=values, kind=CALIBRATED, full_range=None, no_data=math.nan)
