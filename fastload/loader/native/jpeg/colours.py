"""From planes of luma and chroma to rows of RGB, rounded as libjpeg does."""

import numpy as np

from fastload.jit import kernel, routine
from fastload.loader.native import simd
from fastload.loader.native.memory import copy_bytes, pointer, record

RING_ROWS = 32  # A plane holds this many rows, two of the tallest units. Row y lies at y modulo that.
# The three planes lie one after the other, followed by three spare rows. All sizes are after shrinking. Chroma has
# half the columns if `wide` is 1, and half the rows if `tall` is 1. Only the box from `left` to `bottom` is needed.
PLANES = np.dtype(
    [(name, "i8") for name in ("start", "pitch", "is_grey", "wide", "tall", "width", "height", "pixels")]
    + [(name, "i8") for name in ("left", "top", "right", "bottom")]
)


@routine
def convert_rows(address: int, first: int, end: int) -> int:
    planes = record(address, 0, PLANES)
    pitch, left, count = planes["pitch"], planes["left"], planes["right"] - planes["left"]
    plane_bytes = RING_ROWS * pitch
    spare = planes["start"] + 3 * plane_bytes
    for y in range(first, end):
        luma = planes["start"] + y % RING_ROWS * pitch + left
        blue, red = luma + plane_bytes, luma + 2 * plane_bytes
        if planes["wide"]:
            near = far = y >> planes["tall"]
            if planes["tall"] and 0 < y < (planes["height"] - 1 | 1):
                far += 1 if y & 1 else -1
            for chroma in range(2):
                plane = planes["start"] + (1 + chroma) * plane_bytes
                rows = plane + near % RING_ROWS * pitch, plane + far % RING_ROWS * pitch
                _widen(spare + chroma * pitch, rows[0], rows[1], left, count, planes["width"], planes["tall"])
            blue, red = spare, spare + pitch
        target = planes["pixels"] + 3 * (y * planes["width"] + left)
        _to_rgb(target, luma, blue, red, count, planes["is_grey"], spare + 2 * pitch)
    return 0


@kernel
def _widen(target: int, near: int, far: int, left: int, count: int, width: int, tall: int) -> None:
    """Doubles a row of chroma. The nearer sample weighs 3/4 and the farther 1/4, both across and down."""
    last = (width - 1) // 2
    for row in range(2):
        samples = pointer(far if row else near, np.uint8)
        samples[-1], samples[last + 1] = samples[0], samples[last]
    for x in range(left // 2, (left + count + 1) // 2, simd.BYTES):
        centre = simd.lightly_weighted_pair(simd.load(near + x), simd.load(far + x), 9 | 3 << 8)
        before = simd.lightly_weighted_pair(simd.load(near + x - 1), simd.load(far + x - 1), 3 | 1 << 8)
        after = simd.lightly_weighted_pair(simd.load(near + x + 1), simd.load(far + x + 1), 3 | 1 << 8)
        # The two pixels round in turn down and up, so that neither way is favoured.
        even, odd = centre + before + (8 if tall else 4), centre + after + (7 if tall else 8)
        simd.store_interleaved(target + 2 * x - left, (simd.narrow(even >> 4), simd.narrow(odd >> 4)))


@kernel
def _to_rgb(target: int, luma: int, blue: int, red: int, count: int, is_grey: int, spare: int) -> None:
    """Writes exactly `count` pixels. JFIF's factors are in 16-bit fixed point, less what does not fit in an int16."""
    for x in range(0, count, simd.BYTES):
        reds = greens = blues = simd.load(luma + x)
        if not is_grey:
            y, cb, cr = simd.widen(reds), simd.widen(simd.load(blue + x)) - 128, simd.widen(simd.load(red + x)) - 128
            reds = simd.narrow(y + cr + (simd.high_product(cr * 2, 26345) + 1 >> 1))
            blues = simd.narrow(y + cb * 2 + (simd.high_product(cb * 2, -14942) + 1 >> 1))
            fraction = simd.weighted_pair(cb, cr, -22554 & 0xFFFF | 18734 << 16) + 32768 >> 16
            greens = simd.narrow(y - cr + simd.to_shorts(fraction))
        simd.store_interleaved(target + 3 * x if x + simd.BYTES <= count else spare, (reds, greens, blues))
    copy_bytes(target + 3 * (count & -simd.BYTES), spare, 3 * (count % simd.BYTES))
