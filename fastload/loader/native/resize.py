"""Pillow's antialiased bicubic and bilinear resize, in 14-bit fixed point.

Mixing whole rows vectorises perfectly and mixing columns does not. So each band of 32 output rows is filtered
vertically, transposed, filtered "vertically" again and transposed back, all within the first-level cache or near it.
The second transpose also separates the channels:

    (rows, columns, 3) → (32, columns, 3) → (columns, 3, 32) → (width, 3, 32) → (3, 32, width)
"""

import math
from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.augment.plan import GEOMETRY
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int

BAND = 32
WEIGHT_BITS = 14
_HALF = 1 << WEIGHT_BITS - 1
_COLUMN = 3 * BAND  # One transposed column of pixels takes this many bytes.


@inlined
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def scratch_bytes(longest_side: int, height: int, width: int) -> int:
    """Enough for `resize`, with the tiles' overhang."""
    size = max(height, width)
    weights = 2 * (4 * longest_side + 16 * size) + 32 * 8 * (longest_side // min(height, width) + 8)
    return 2 * (weights + 8 * size + 1024) + 2 * _COLUMN * (longest_side + 64) + _COLUMN * (size + BAND) + 1024


@inlined
def _filter_row(
    target: int, source: int, tap_pitch: int, weights: int, weight_pitch: int, pairs: int, length: int
) -> None:
    """target[x] = Σ weight[tap] × source[tap × tap_pitch + x], for `length` bytes rounded up to 64."""
    for x in range(0, length, 64):
        first = second = simd.filled_sums(simd.element_numbers(), _HALF)
        taps, weight, end = source + x, weights, weights + pairs * weight_pitch
        while True:
            both = pointer(weight, np.int32)[0]
            first = first + simd.weighted_pair(simd.load(taps), simd.load(taps + tap_pitch), both)
            if simd.BYTES == 32:
                second = second + simd.weighted_pair(simd.load(taps + 32), simd.load(taps + 32 + tap_pitch), both)
            taps, weight = taps + 2 * tap_pitch, weight + weight_pitch
            if weight == end:
                break
        simd.store(target + x, simd.narrow(first >> WEIGHT_BITS))
        if simd.BYTES == 32:
            simd.store(target + x + 32, simd.narrow(second >> WEIGHT_BITS))


@inlined
def _filter_column(target: int, source: int, weights: int, weight_pitch: int, pairs: int) -> None:
    """`_filter_row` for one transposed column. The sums of all its 96 bytes would not fit the registers of AVX2."""
    _filter_row(target, source, _COLUMN, weights, weight_pitch, pairs, 64)
    last = simd.filled_sums(simd.eight_numbers(), _HALF)
    taps, weight, end = source + 64, weights, weights + pairs * weight_pitch
    while True:
        both = pointer(weight, np.int32)[0]
        last = last + simd.weighted_pair(simd.load_eight(taps), simd.load_eight(taps + _COLUMN), both)
        taps, weight = taps + 2 * _COLUMN, weight + weight_pitch
        if weight == end:
            break
    simd.store(target + 64, simd.narrow(last >> WEIGHT_BITS))


@inlined
def _weight(distance: Any, bilinear: int) -> Any:
    """The bilinear filter is rare, so it shares the bicubic one's taps, and gives the outer ones no weight."""
    x = simd.magnitude(distance)
    if bilinear:
        return simd.where(x < 1, 1 - x, 0)
    outer = simd.where(x < 2, ((2.5 - x * 0.5) * x - 4) * x + 2, 0)
    return simd.where(x < 1, (x * 1.5 - 2.5) * x * x + 1, outer)


@kernel
def _axis_filter(
    table: int, start: float, end: float, resized: float, offset: float, size: int, bilinear: int
) -> tuple[int, int]:
    """Fills int32 rows of `size` rounded up to 8: first taps, pair counts, then the weights pair by pair.

    Taps stay inside [start, end). Returns the table's row pitch and its end, after which it leaves junk.
    """
    scale = (end - start) / resized
    stretch = scale if scale > 1 else 1.0
    most_pairs = (math.ceil(4 * stretch + 0.05) + 1) // 2  # The 0.05 allows for float32 rounding of the centres.
    pitch = 4 * round_up(size, 8)
    table_end = table + round_up((2 + most_pairs) * pitch, 64)
    for output in range(0, size, 8):
        centres = simd.to_floats(simd.eight_numbers()) * scale + (start + (offset + output + 0.5) * scale)
        firsts = simd.maximum(simd.to_ints(centres + (0.5 - 2 * stretch)), math.floor(start))
        firsts = simd.minimum(firsts, math.ceil(end) - 1)
        ends = simd.minimum(simd.to_ints(centres + (0.5 + 2 * stretch)), math.ceil(end))
        counts = simd.minimum(simd.maximum(ends - firsts, 1), 2 * most_pairs)
        simd.store(table + 4 * output, firsts)
        simd.store(table + pitch + 4 * output, (counts + 1) >> 1)
        distances = (simd.to_floats(firsts) + 0.5 - centres) / stretch
        total = distances * 0
        for tap in range(2 * most_pairs):
            total = total + simd.where(tap < counts, _weight(distances + tap / stretch, bilinear), 0)
            simd.store(table_end + 32 * tap, total)
        # Rounding the running sum keeps the total exact, however many small weights there are.
        unit, given = (1 << WEIGHT_BITS) / total, counts * 0
        for pair in range(most_pairs):
            halfway = simd.to_ints(simd.as_floats(simd.load_eight(table_end + 64 * pair)) * unit + 8192.5) - 8192
            running = simd.to_ints(simd.as_floats(simd.load_eight(table_end + 64 * pair + 32)) * unit + 8192.5) - 8192
            simd.store(table + (2 + pair) * pitch + 4 * output, halfway - given & 0xFFFF | running - halfway << 16)
            given = running
    return pitch, table_end


@routine
def resize(canvas_address: int, crop_address: int, pixels: int, pitch: int, shrink: int) -> int:
    """Fills the canvas's planes, and writes up to 32 rows and 32 bytes of junk after each.

    `pixels` is where (0, 0) of the RGB image, reduced by `shrink`, is or would be. Only the crop's box is needed,
    though one more row and 64 bytes more may be read.
    """
    canvas, crop = record(canvas_address, 0, CANVAS), record(crop_address, 0, GEOMETRY)
    planes, plane_pitch, rows = canvas["planes"], canvas["plane_pitch"], canvas["scratch"]
    width, height = to_int(crop["width"]), to_int(crop["height"])
    flip_x, flip_y, bilinear = crop["flip_x"], crop["flip_y"], crop["bilinear"]
    row_pitch, columns = _axis_filter(
        rows, crop["top"] / shrink, crop["bottom"] / shrink, crop["resized_height"], crop["offset_y"], height, bilinear
    )
    column_pitch, band = _axis_filter(
        columns, crop["left"] / shrink, crop["right"] / shrink, crop["resized_width"], crop["offset_x"], width, bilinear
    )
    first_rows, row_pairs = pointer(rows, np.int32), pointer(rows + row_pitch, np.int32)
    first_columns, column_pairs = pointer(columns, np.int32), pointer(columns + column_pitch, np.int32)
    left = first_columns[0]
    row_bytes = 3 * (first_columns[width - 1] + 2 * column_pairs[width - 1] + 1 - left)
    # The pitch is an odd multiple of 64, so that rows fall in different cache sets.
    band_pitch = round_up(row_bytes, 64) | 64
    transposed = band + BAND * band_pitch
    filtered = transposed + BAND * band_pitch

    for top in range(0, height, BAND):
        band_rows = BAND if top + BAND < height else height - top
        for row in range(band_rows):
            y = height - 1 - top - row if flip_y else top + row
            source, weights = pixels + first_rows[y] * pitch + 3 * left, rows + 2 * row_pitch + 4 * y
            _filter_row(band + row * band_pitch, source, pitch, weights, row_pitch, to_int(row_pairs[y]), row_bytes)
        for x in range(0, row_bytes, 16):
            simd.transpose_tile(transposed + x * BAND, BAND, band + x, band_pitch)
        for x in range(width):
            target = filtered + (width - 1 - x if flip_x else x) * _COLUMN
            source, weights = transposed + (first_columns[x] - left) * _COLUMN, columns + 2 * column_pitch + 4 * x
            _filter_column(target, source, weights, column_pitch, to_int(column_pairs[x]))
        if crop["transpose"]:  # The columns are the canvas's rows already.
            for part in range(3 * width):
                copy_bytes(
                    planes + part % 3 * plane_pitch + part // 3 * height + top, filtered + part * BAND, band_rows
                )
            continue
        # Tiles go from right to left, because the rightmost one spills into the next row's start, which must be written
        # after it.
        for x in range(round_up(width, 32) - 32, -1, -32):
            for part in range(6):
                target = planes + part // 2 * plane_pitch + (top + part % 2 * 16) * width + x
                simd.transpose_tile(target, width, filtered + x * _COLUMN + 16 * part, _COLUMN)
    return 0
