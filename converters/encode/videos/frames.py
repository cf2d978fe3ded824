"""A decoded frame as a player shows it: in RGB, upright, and with square pixels."""

import math
import threading

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_128

from fastload.converters.encode.images import Encoding
from fastload.converters.errors import BadImageError
from fastload.converters.raster import SWAPS_SIDES, require_within_limits, turned

_SQUARE = 8  # Frames are compared by the means of squares with this side.
_HDR = {ColorTrc.SMPTE2084: "HDR (PQ)", ColorTrc.ARIB_STD_B67: "HDR (HLG)"}
_TURNS = Image.Transpose
# A display matrix maps a stored pixel (x, y) to (ax + cy, bx + dy). These are its usual values (a, b, c, d).
_TURN_OF_MATRIX = {
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): _TURNS.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _TURNS.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): _TURNS.ROTATE_180,
    (0, 1, -1, 0): _TURNS.ROTATE_270,
    (0, -1, 1, 0): _TURNS.ROTATE_90,
    (0, 1, 1, 0): _TURNS.TRANSPOSE,
    (0, -1, -1, 0): _TURNS.TRANSVERSE,
}


class Scalers(threading.local):
    """Each thread has its own, and keeps them, since setting one up costs as much as using it."""

    def __init__(self) -> None:
        self._to_rgb, self._to_squares = VideoReformatter(), VideoReformatter()

    def squares(self, frame: av.VideoFrame) -> NDArray[np.int16]:
        """Gives the mean brightness and colour of each square, as (3, rows, columns)."""
        columns, rows = (math.ceil(side / _SQUARE) for side in (frame.width, frame.height))
        small = self._to_squares.reformat(frame, columns, rows, "yuv444p", interpolation=Interpolation.AREA, threads=1)
        return small.to_ndarray().astype(np.int16)

    def as_viewed(self, frame: av.VideoFrame, pixel_aspect: float, encoding: Encoding) -> NDArray[np.uint8]:
        """Gives (height, width, 4). The fourth byte is unused, and lets a pixel be moved as one number."""
        _require_ordinary_colours(frame)
        turn, size = _turn_of(frame), (max(round(frame.width * pixel_aspect), 1), frame.height)
        require_within_limits(*size)
        width, height = encoding.fitted(*size)
        # A frame that is resized gets colours for each of its pixels. At its own size, swscale has a much faster way.
        flags = Interpolation.BICUBIC | (Interpolation.FULL_CHR_H_INT if width != frame.width else 0)
        rgb = self._to_rgb.reformat(frame, width, height, "rgba", interpolation=flags, threads=1)
        pixels = np.frombuffer(memoryview(rgb.planes[0]), np.uint32).reshape(height, -1)[:, :width]
        if turn is not None:
            pixels = np.ascontiguousarray(turned(pixels, turn))
        return pixels.view(np.uint8).reshape(*((width, height) if turn in SWAPS_SIDES else (height, width)), 4)


def digest_of_frame(frame: av.VideoFrame, pixel_aspect: float) -> bytes:
    """Hashes the decoded values, which the codecs' standards fix. Those in RGB may differ between machines."""
    form = frame.format
    viewing = form.name, frame.width, frame.height, frame.colorspace, frame.color_range, _turn_of(frame), pixel_aspect
    digest = xxh3_128(str(viewing).encode())
    for number, plane in enumerate(frame.planes):
        pixel_bits = sum(-(-each.bits // 8) * 8 for each in form.components if each.plane == number)
        # Each row is padded, with bytes that may hold anything.
        row_bytes = plane.width * (pixel_bits if form.is_planar else form.padded_bits_per_pixel) // 8
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        digest.update(np.ascontiguousarray(rows[:, :row_bytes]).data)
    return digest.digest()


def _require_ordinary_colours(frame: av.VideoFrame) -> None:
    kind = _HDR.get(frame.color_trc)  # type: ignore[call-overload]
    if not kind and frame.color_trc == ColorTrc.UNSPECIFIED and SideData.DOVI_RPU_BUFFER in frame.side_data:
        kind = "HDR (Dolby Vision)"
    if not kind and frame.color_primaries == ColorPrimaries.BT2020:
        kind = "in BT.2020's wide colours"
    if kind:
        raise BadImageError(f"it is {kind}, and would look washed out; convert it to BT.709, as docs/videos.md shows")


def _turn_of(frame: av.VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get(SideData.DISPLAYMATRIX)) is None:
        return None
    values = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
    # The matrix may also scale, and its zeros may be rounded.
    a, b, c, d = np.where(np.abs(values) > 0.02 * np.abs(values).max(), np.sign(values), 0).astype(int).tolist()
    if not values.any():
        return None
    if (a, b, c, d) not in _TURN_OF_MATRIX:
        raise BadImageError(f"it is to be shown turned by {frame.rotation}°, and only right angles are supported")
    return _TURN_OF_MATRIX[a, b, c, d]
