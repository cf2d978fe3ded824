"""Pillow's antialiased bicubic and bilinear resize, in floats.

As for bytes, only rows are ever mixed. A strip of as many output rows as a vector has lanes is filtered vertically,
transposed, filtered "vertically" again and transposed back.
"""

import math

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.augment.plan import GEOMETRY
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, OUTPUT
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int
from fastload.loader.native.resize import round_up
from fastload.loader.native.simd import BYTES, LANES

_WEIGHTS = 8  # An output's entry in a filter table is its first tap and their count as int32, and then its weights.


def scratch_bytes(longest_side: int, height: int, width: int) -> int:
    size = max(height, width)
    table = 4 * (4 * longest_side + 12 * size) + 64
    return 2 * table + 2 * BYTES * (longest_side + 3 * LANES) + BYTES * (size + LANES)


@inlined
def mix_rows(target: int, source: int, tap_pitch: int, weights: int, taps: int, count: int) -> None:
    """target[x] = Σ weight[tap] × source[tap][x], for `count` floats rounded up to whole vectors."""
    factors = pointer(weights, np.float32)
    for x in range(0, 4 * count, BYTES):
        total = simd.load_floats(source + x) * factors[0]
        for tap in range(1, taps):
            total = total + simd.load_floats(source + x + tap * tap_pitch) * factors[tap]
        simd.store(target + x, total)


@inlined
def _weight(x: float, bilinear: int) -> float:
    if bilinear:
        return 1 - x if x < 1 else 0.0
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0.0


@kernel
def _axis_filter(table: int, start: float, end: float, resized: float, offset: float, size: int, bilinear: int) -> int:
    """Fills an entry for each output, and returns their pitch. Taps stay inside [start, end)."""
    scale = (np.float64(end) - start) / resized
    stretch = scale if scale > 1 else 1.0
    pitch = _WEIGHTS + 4 * (math.ceil(4 * stretch) + 2)
    for output in range(size):
        centre, entry = start + (np.float64(offset) + output + 0.5) * scale, table + output * pitch
        first = min(max(to_int(centre + 0.5 - 2 * stretch), math.floor(start)), math.ceil(end) - 1)
        taps = max(min(to_int(centre + 0.5 + 2 * stretch), math.ceil(end)) - first, 1)
        pointer(entry, np.int32)[0], pointer(entry, np.int32)[1] = first, taps
        weights, total = pointer(entry + _WEIGHTS, np.float32), 0.0
        for tap in range(taps):
            weights[tap] = _weight(abs(first + tap + 0.5 - centre) / stretch, bilinear)
            total += weights[tap]
        for tap in range(taps):
            weights[tap] /= total
    return pitch


@routine
def resize(canvas_address: int, crop_address: int, pixels: int, image_width: int, image_height: int) -> int:
    """Fills the canvas's planes, and writes up to a strip and a vector of junk after each. It reads a vector more."""
    canvas, crop = record(canvas_address, 0, CANVAS), record(crop_address, 0, GEOMETRY)
    width, height, rows = to_int(crop["width"]), to_int(crop["height"]), canvas["scratch"]
    row_pitch = _axis_filter(
        rows, crop["top"], crop["bottom"], crop["resized_height"], crop["offset_y"], height, crop["bilinear"]
    )
    columns = rows + height * row_pitch
    column_pitch = _axis_filter(
        columns, crop["left"], crop["right"], crop["resized_width"], crop["offset_x"], width, crop["bilinear"]
    )
    left, last = to_int(pointer(columns, np.int32)[0]), pointer(columns + (width - 1) * column_pitch, np.int32)
    span = last[0] + last[1] - left
    # The pitch is an odd multiple of 64, so that rows fall in different cache sets.
    strip, strip_pitch = round_up(columns + width * column_pitch, 64), round_up(4 * span, 64) | 64
    transposed = strip + LANES * strip_pitch
    filtered = transposed + LANES * strip_pitch

    for band in range(record(canvas["output"], 0, OUTPUT)["bands"]):
        source = pixels + 4 * (band * image_width * image_height + left)
        plane = canvas["planes"] + band * canvas["plane_pitch"]
        for top in range(0, height, LANES):
            strip_rows = min(LANES, height - top)
            for row in range(strip_rows):
                entry = rows + (height - 1 - top - row if crop["flip_y"] else top + row) * row_pitch
                first, taps = pointer(entry, np.int32)[0], to_int(pointer(entry, np.int32)[1])
                first_row = source + 4 * first * image_width
                mix_rows(strip + row * strip_pitch, first_row, 4 * image_width, entry + _WEIGHTS, taps, span)
            for x in range(0, span, LANES):
                simd.transpose_floats(transposed + x * BYTES, BYTES, strip + 4 * x, strip_pitch)
            for x in range(width):
                entry = columns + (width - 1 - x if crop["flip_x"] else x) * column_pitch
                first, taps = pointer(entry, np.int32)[0], to_int(pointer(entry, np.int32)[1])
                mix_rows(filtered + x * BYTES, transposed + (first - left) * BYTES, BYTES, entry + _WEIGHTS, taps, 1)
            if crop["transpose"]:  # The columns are the canvas's rows already.
                for x in range(width):
                    if strip_rows == LANES:
                        simd.store(plane + 4 * (x * height + top), simd.load(filtered + x * BYTES))
                    else:
                        copy_bytes(plane + 4 * (x * height + top), filtered + x * BYTES, 4 * strip_rows)
                continue
            # The rightmost tile spills into the next row's start, which must be written after it.
            for x in range(round_up(width, LANES) - LANES, -1, -LANES):
                simd.transpose_floats(plane + 4 * (top * width + x), 4 * width, filtered + x * BYTES, BYTES)
    return 0
