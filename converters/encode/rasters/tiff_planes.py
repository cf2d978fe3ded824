"""The values of one series of a TIFF as they are stored, whole or a few rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PREDICTOR

from fastload.converters.errors import BadImageError, import_codecs
from fastload.converters.raster import require_within_limits

# tifffile decodes these without imagecodecs.
_BUILT_IN_COMPRESSIONS = {COMPRESSION[name] for name in ("NONE", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA")}
_Decoded = dict[tuple[int, int], Any]


class Planes:
    def __init__(self, series: Any, pages: int, no_data: float) -> None:
        """It reads the first `pages` of the series. What the file leaves out gets the value `no_data`."""
        self._series, self._first, self._pages = series, series.keyframe, pages
        self._file = self._first.parent
        self._width, self._height = self._first.imagewidth, self._first.imagelength
        self._fill = 0 if math.isnan(no_data) and np.dtype(self._first.dtype).kind != "f" else no_data
        self._decoded: _Decoded = {}  # The last rows' segments may reach into the next rows.

    def rows(self, top: int, bottom: int) -> NDArray[Any]:
        """(rows, width, bands)."""
        pages = [self._series[number] for number in range(min(self._pages, len(self._series)))]
        require_whole(pages, self._first)
        require_codecs(self._first)
        is_lerc = self._first.compression == COMPRESSION.LERC
        if (bottom - top == self._height and not is_lerc) or len(pages) < self._pages:
            planes = self._all_planes()[:, top:bottom]
        else:
            earlier, self._decoded = self._decoded, {}
            planes = np.concatenate([self._planes_of(each, top, bottom, earlier) for each in pages])
        return planes.transpose(1, 2, 0)

    def _all_planes(self) -> NDArray[Any]:
        """(bands, height, width)."""
        stack = self._series.asarray(maxworkers=1) if self._pages > 1 else self._first.asarray(maxworkers=1)
        separate, _, height, width, interleaved = self._first.shaped
        by_page = stack.reshape(self._pages * separate, height, width, interleaved)
        return by_page.transpose(0, 3, 1, 2).reshape(-1, height, width)

    def _planes_of(self, page: Any, top: int, bottom: int, earlier: _Decoded) -> NDArray[Any]:
        first = self._first
        separate, _, _, _, interleaved = first.shaped
        fill = self._fill if first.nodata else 0  # GDAL reads an empty segment as zeros if no value is declared.
        values = np.full((separate, bottom - top, self._width, interleaved), fill, first.dtype)
        if first.is_final:  # The values lie in the file as they are, so even a single strip is read in part.
            row_bytes, handle = values[0, 0].nbytes, self._file.filehandle
            for plane in range(separate):
                handle.seek(page.dataoffsets[0] + (plane * self._height + top) * row_bytes)
                stored = handle.read_array(self._file.byteorder + first.dtype.char, values[plane].size)
                values[plane] = stored.reshape(values[plane].shape)
        else:
            for segment, (plane, _, y, x, _), _ in self._segments(page, top, bottom, earlier):
                if segment is not None:
                    part = segment[0, max(top - y, 0) : bottom - y, : self._width - x]
                    values[plane, max(y - top, 0) :][: len(part), x : x + part.shape[1]] = part
        return values.transpose(0, 3, 1, 2).reshape(-1, bottom - top, self._width)

    def _segments(self, page: Any, top: int, bottom: int, earlier: _Decoded) -> Iterator[Any]:
        """The decoded strips or tiles that those rows touch."""
        first, handle = self._first, self._file.filehandle
        width, height = (first.tilewidth, first.tilelength) if first.is_tiled else (self._width, first.rowsperstrip)
        require_within_limits(self._width, height, first.samplesperpixel, first.dtype.itemsize)
        across, down, last = math.ceil(self._width / width), math.ceil(self._height / height), (bottom - 1) // height
        for plane, row, column in np.ndindex(first.shaped[0], last + 1 - top // height, across):
            index = (plane * down + top // height + row) * across + column
            if (decoded := earlier.get((page.offset, index))) is None:
                handle.seek(page.dataoffsets[index])
                stored = handle.read(page.databytecounts[index]) or None
                if stored and first.compression == COMPRESSION.LERC:
                    _, place, shape = first.decode(None, index)
                    decoded = self._from_lerc(stored, shape[2], shape[3]), place, shape
                else:
                    decoded = first.decode(stored, index, jpegtables=page.jpegtables, jpegheader=first.jpegheader)
            if top // height + row == last:
                self._decoded[page.offset, index] = decoded
            yield decoded

    def _from_lerc(self, stored: bytes, width: int, samples: int) -> NDArray[Any]:
        """(1, rows, width, samples). LERC keeps what is missing in a mask of its own, which tifffile does not read."""
        values, is_valid = import_codecs("LERC").lerc_decode(stored, masks=True)
        if is_valid is None:
            is_valid = np.ones(values.shape[:2], bool)
        elif is_valid.ndim == 3:  # Bands whose gaps differ are stored one after another.
            values, is_valid = np.moveaxis(values, 0, 2), np.moveaxis(is_valid, 0, 2)
        values, is_valid = np.atleast_3d(values), np.atleast_3d(is_valid)
        if values.dtype == np.uint8 and values.shape[2] == samples - 1:  # The mask stands for an alpha of 0 and 255.
            values = np.dstack([values, is_valid * np.uint8(255)])
        else:
            values = np.where(is_valid, values, values.dtype.type(self._fill))
        return values.reshape(1, -1, width, samples)


def require_whole(pages: list[Any], first: Any) -> None:
    """tifffile fills what is missing with zeros. `first` is the page that describes them all."""
    if None in pages:
        raise BadImageError("some of its pages are missing, or lie in other files")
    for page in pages:
        ends = np.add(page.dataoffsets, page.databytecounts)
        if len(ends) < math.prod(first.chunked) or ends.max() > first.parent.filehandle.size:
            raise BadImageError("a TIFF that is truncated")


def require_codecs(page: Any) -> None:
    """tifffile's own error for a missing codec could not be told from one for a damaged file."""
    if page.compression not in _BUILT_IN_COMPRESSIONS:
        import_codecs(f"a TIFF with {getattr(page.compression, 'name', page.compression)} compression")
    if page.predictor not in (PREDICTOR.NONE, PREDICTOR.HORIZONTAL):
        import_codecs("a TIFF with a predictor for floats")
    if page.bitspersample not in (1, 8, 16, 32, 64):
        import_codecs(f"a TIFF of {page.bitspersample} bits")
