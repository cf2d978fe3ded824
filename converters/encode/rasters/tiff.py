"""TIFF through tifffile, whole or a few rows at a time."""

import html
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fastload.beton.pixels import COLOURS, MOST_BANDS, numbered_bands
from fastload.converters.encode.rasters.raster import ALPHA, UPRIGHT, Raster, require_within_limits, turned
from fastload.converters.source import BadImageError

_PILLOWS_COMPRESSIONS = {
    COMPRESSION[name] for name in ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "JPEG", "OJPEG")
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_ORIENTATION, _PROFILE, _GDAL_METADATA, _GDAL_NO_DATA = 274, 34675, 42112, 42113


class Tiff:
    """The file's first image at its full resolution. The pages of a stack are further bands."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            # The pages of an OME-TIFF may lie in other files, which are samples of their own.
            self._tiff = tifffile.TiffFile(file, _multifile=False)
            if self._is_stack_of_single_writes():
                file.seek(0)
                self._tiff = tifffile.TiffFile(file, _multifile=False, is_shaped=False)
            self._series: Any = self._tiff.series[0]
        except (tifffile.TiffFileError, IndexError) as error:
            raise BadImageError(f"a damaged TIFF ({error})") from None
        self._first: Any = self._series.keyframe
        self.width, self.height = self._first.imagewidth, self._first.imagelength
        self._samples = self._first.samplesperpixel
        pages = self._series.size // max(self.width * self.height * self._samples, 1)
        self._pages = pages if pages * self._samples <= MOST_BANDS else 1
        # Smaller pages are thumbnails or levels of a pyramid.
        others = (series for series in self._tiff.series[1:] if series.keyframe.size >= self._first.size)
        self._pages_left_out = pages - self._pages + sum(map(len, others))
        self._decoded: dict[tuple[int, int], Any] = {}  # The last rows' segments may reach into the next rows.

    def _is_stack_of_single_writes(self) -> bool:
        """tifffile notes each page that it appends as an image of its own. Without those notes, they are one stack."""
        all_series = self._tiff.series
        are_alike = len({(series.shape, series.dtype, len(series)) for series in all_series}) == 1
        return self._tiff.is_shaped and len(all_series) > 1 and are_alike and len(all_series[0].shape) == 2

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
        """Pillow reads such a file rightly and whole."""
        page, colours = self._first, [name for name in self._band_names() if name != ALPHA]
        is_simple = page.dtype == np.uint8 and page.bitspersample == 8 and not self._pages_left_out
        is_simple &= page.compression in _PILLOWS_COMPRESSIONS and _GDAL_NO_DATA not in page.tags
        is_simple &= self._pages == 1 and (self._samples == 1 or page.planarconfig == 1)
        return self.needs_colour_conversion or (is_simple and (len(colours) == 1 or tuple(colours) == COLOURS))

    @property
    def is_slide(self) -> bool:
        """It is a pyramid of RGB tiles, as scanners write them."""
        is_rgb8 = self._first.dtype == np.uint8 and self._band_names()[:3] == COLOURS and self._pages == 1
        is_plain_pyramid = len(self._series.levels) > 1 and not (self._first.is_geotiff or self._first.subifds)
        return is_rgb8 and self._first.is_tiled and (is_plain_pyramid or self._tiff.is_svs or self._tiff.is_philips)

    def whole(self) -> Raster:
        raster = self.rows(0, self.height)
        return replace(raster, values=turned(raster.values, UPRIGHT.get(self._first.tags.valueof(_ORIENTATION))))

    def rows(self, top: int, bottom: int) -> Raster:
        """Reads some rows as they are stored, whatever the file's orientation."""
        page = self._first
        if page.dtype is None or not self.width * self.height:
            raise BadImageError("a TIFF that is damaged, or has an unsupported sample type")
        require_within_limits(self.width, bottom - top, self._pages * self._samples, page.dtype.itemsize)
        if page.imagedepth > 1:
            raise BadImageError("a TIFF of volume tiles; save its slices as pages")
        pages = [self._series[number] for number in range(min(self._pages, len(self._series)))]
        self._require_whole(pages)
        if bottom - top == self.height or len(pages) < self._pages:
            planes = self._all_planes()[:, top:bottom]
        else:
            earlier, self._decoded = self._decoded, {}
            planes = np.concatenate([self._planes_of(each, top, bottom, earlier) for each in pages])
        return self._as_raster(planes.transpose(1, 2, 0))

    def _require_whole(self, pages: list[Any]) -> None:
        """tifffile fills what is missing with zeros."""
        if None in pages:
            raise BadImageError("some of its pages are missing, or lie in other files")
        promised = (self._tiff.imagej_metadata or {}).get("images", 1)
        is_cut = promised > self._pages + self._pages_left_out
        for page in pages:
            ends = np.add(page.dataoffsets, page.databytecounts)
            is_cut |= len(ends) < math.prod(self._first.chunked) or ends.max() > self._tiff.filehandle.size
        if is_cut:
            raise BadImageError("a TIFF that is truncated")

    def _all_planes(self) -> NDArray[Any]:
        """(bands, height, width)."""
        stack = self._series.asarray(maxworkers=1) if self._pages > 1 else self._first.asarray(maxworkers=1)
        separate, _, height, width, interleaved = self._first.shaped
        by_page = stack.reshape(self._pages * separate, height, width, interleaved)
        return by_page.transpose(0, 3, 1, 2).reshape(-1, height, width)

    def _planes_of(self, page: Any, top: int, bottom: int, earlier: dict[tuple[int, int], Any]) -> NDArray[Any]:
        first = self._first
        separate, _, _, _, interleaved = first.shaped
        fill = self._no_data() if not math.isnan(self._no_data()) else 0  # Empty segments may be left out of a file.
        values = np.full((separate, bottom - top, self.width, interleaved), fill, first.dtype)
        if first.is_final:  # The values lie in the file as they are, so even a single strip is read in part.
            row_bytes, handle = values[0, 0].nbytes, self._tiff.filehandle
            for plane in range(separate):
                handle.seek(page.dataoffsets[0] + (plane * self.height + top) * row_bytes)
                stored = handle.read_array(self._tiff.byteorder + first.dtype.char, values[plane].size)
                values[plane] = stored.reshape(values[plane].shape)
        else:
            for segment, (plane, _, y, x, _), _ in self._segments(page, top, bottom, earlier):
                if segment is not None:
                    part = segment[0, max(top - y, 0) : bottom - y, : self.width - x]
                    values[plane, max(y - top, 0) :][: len(part), x : x + part.shape[1]] = part
        return values.transpose(0, 3, 1, 2).reshape(-1, bottom - top, self.width)

    def _segments(self, page: Any, top: int, bottom: int, earlier: dict[tuple[int, int], Any]) -> Iterator[Any]:
        """The decoded strips or tiles that those rows touch."""
        first, handle = self._first, self._tiff.filehandle
        width, height = (first.tilewidth, first.tilelength) if first.is_tiled else (self.width, first.rowsperstrip)
        require_within_limits(self.width, height, self._samples, first.dtype.itemsize)
        across, down, last = math.ceil(self.width / width), math.ceil(self.height / height), (bottom - 1) // height
        for plane, row, column in np.ndindex(first.shaped[0], last + 1 - top // height, across):
            index = (plane * down + top // height + row) * across + column
            if (decoded := earlier.get((page.offset, index))) is None:
                handle.seek(page.dataoffsets[index])
                stored = handle.read(page.databytecounts[index]) or None
                decoded = first.decode(stored, index, jpegtables=page.jpegtables, jpegheader=first.jpegheader)
            if top // height + row == last:
                self._decoded[page.offset, index] = decoded
            yield decoded

    def _as_raster(self, values: NDArray[Any]) -> Raster:
        page, names, no_data = self._first, self._band_names(), self._no_data()
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # tifffile widens 5-6-5 bits to 8.
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind != "b":
            white = {"u": 2**bits - 1, "i": -1, "f": 1}[values.dtype.kind]
            values = np.where(np.array(names) == ALPHA, values, white - values)
            no_data = no_data if math.isnan(no_data) else float(white - values.dtype.type(no_data))
        return Raster.of(
            values,
            names,
            bits,
            no_data=no_data,
            pages_left_out=self._pages_left_out,
            profile=page.tags.valueof(_PROFILE),
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        )

    def _no_data(self) -> float:
        """Gives the value that marks missing data, as the type of the image's values holds it."""
        element = self._first.dtype
        with suppress(ValueError, TypeError), np.errstate(over="ignore", invalid="ignore"):
            declared = float(self._first.tags.valueof(_GDAL_NO_DATA, "nan").replace(",", "."))
            held = float(np.array(declared).astype(element))
            return held if element.kind == "f" or held == declared else math.nan
        return math.nan

    def _band_names(self) -> tuple[str, ...]:
        page, names = self._first, list(numbered_bands(self._pages * self._samples))
        if len(given := self._names_in_metadata()) == len(set(given)) == len(names) and all(given):
            return tuple(given)
        if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and self._samples >= 3:
            names[:3] = COLOURS
        for place, meaning in enumerate(page.extrasamples, self._samples - len(page.extrasamples)):
            if meaning in _ALPHAS and ALPHA not in names and 0 < place < len(names):
                names[place] = ALPHA
        return tuple(names)

    def _names_in_metadata(self) -> list[str]:
        """Reads the bands' names from the metadata of GDAL or OME."""
        if self._tiff.is_ome:
            first_image = self._first.description.partition("</Image>")[0]
            names = re.findall(r'<(?:\w+:)?Channel\b[^>]*?\sName="([^"]*)"', first_image)
        else:
            items = self._first.tags.valueof(_GDAL_METADATA, "")
            names = re.findall(r'<Item name="DESCRIPTION"[^>]*role="description"[^>]*>([^<]*)<', items)
        return [html.unescape(name).strip() for name in names]
