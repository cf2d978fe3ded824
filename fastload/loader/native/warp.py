"""Rotating, shearing and shifting a crop in place, as Pillow's bicubic affine transform does."""

from typing import Any

import numpy as np

from fastload.jit import inlined, routine
from fastload.loader.augment.plan import STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int


@routine
def warp(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    width, height, matrix = canvas["width"], canvas["height"], step["values"]
    planes, plane_pitch, fill = canvas["planes"], canvas["plane_pitch"], to_int(matrix[6])
    # The source is a copy with its edges repeated twice, so that all 4 × 4 taps of a pixel exist.
    padded, pitch = canvas["scratch"], width + 4
    padded_pitch = pitch * (height + 4)
    for channel in range(3):
        for y in range(-2, height + 2):
            row = padded + channel * padded_pitch + (y + 2) * pitch
            nearest = 0 if y < 0 else y if y < height else height - 1
            copy_bytes(row + 2, planes + channel * plane_pitch + nearest * width, width)
            levels = pointer(row, np.uint8)
            levels[0] = levels[1] = levels[2]
            levels[width + 2] = levels[width + 3] = levels[width + 1]
    for y in range(height):
        for x in range(0, width, simd.LANES):
            centres = simd.to_floats(simd.element_numbers() + x) + 0.5
            xs = centres * matrix[0] + (matrix[1] * (y + 0.5) + matrix[2])
            ys = centres * matrix[3] + (matrix[4] * (y + 0.5) + matrix[5])
            # Both are negative only inside the picture.
            before_start = simd.maximum(xs * -1, ys * -1) - 1e-30
            is_inside = simd.maximum(before_start, simd.maximum(xs - width, ys - height)) < 0
            xs, ys = simd.where(is_inside, xs + 0.5, 0), simd.where(is_inside, ys + 0.5, 0)
            columns, rows = simd.to_ints(xs), simd.to_ints(ys)
            across, down = tap_weights(xs - simd.to_floats(columns)), tap_weights(ys - simd.to_floats(rows))
            corners = rows * pitch + columns
            for channel in range(3):
                source = padded + channel * padded_pitch
                total = _mix(source, corners, across) * down[0] + _mix(source + pitch, corners, across) * down[1]
                total = total + _mix(source + 2 * pitch, corners, across) * down[2]
                total = total + _mix(source + 3 * pitch, corners, across) * down[3]
                # Pillow rounds down. The small addend keeps a flat area at its level.
                result = simd.where(is_inside, simd.to_ints(total + 1e-3), fill >> 8 * channel & 255)
                simd.store_as_bytes(planes + channel * plane_pitch + y * width + x, result)
    return 0


@inlined
def tap_weights(t: Any) -> tuple[Any, Any, Any, Any]:
    """Weighs the four taps around a place that lies `t` beyond the second. This is the cubic kernel with a = −1."""
    rest = 1 - t
    first, last = rest * rest * t * -1, t * t * rest * -1
    return first, rest - first, t - last, last


@inlined
def _mix(address: int, offsets: Any, weights: Any) -> Any:
    taps = simd.gather(address, offsets)
    front = simd.to_floats(taps & 255) * weights[0] + simd.to_floats(taps >> 8 & 255) * weights[1]
    return front + simd.to_floats(taps >> 16 & 255) * weights[2] + simd.to_floats(taps >> 24 & 255) * weights[3]
