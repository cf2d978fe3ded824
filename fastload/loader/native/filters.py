"""Blurring and sharpening, in place. They use five rows before and after each plane."""

import math

import numpy as np

from fastload.jit import kernel, routine
from fastload.loader.augment.plan import BLUR_RADIUS, STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, planes_of
from fastload.loader.native.colours import blend
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int
from fastload.loader.native.resize import WEIGHT_BITS, filter_row, round_up

_THIRTEENTH = round(2**16 / 13)


@kernel
def _gaussian_weights(address: int, sigma: float) -> int:
    """Writes 2 × radius + 2 int16 weights and returns the radius, which leaves out weights that round to 0."""
    total = 1.0
    for tap in range(1, BLUR_RADIUS + 1):
        total += 2 * math.exp(-0.5 * tap * tap / (sigma * sigma))
    weights = pointer(address, np.int16)
    radius, centre = 0, 1 << WEIGHT_BITS
    for tap in range(BLUR_RADIUS, 0, -1):
        weight = to_int(math.exp(-0.5 * tap * tap / (sigma * sigma)) / total * (1 << WEIGHT_BITS) + 0.5)
        if weight:
            radius = radius or tap
            weights[radius - tap] = weights[radius + tap] = weight
            centre -= 2 * weight
    weights[radius], weights[2 * radius + 1] = centre, 0
    return radius


@routine
def blur(canvas_address: int, step_address: int) -> int:
    """The edges are mirrored."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    width, height, weights = canvas["width"], canvas["height"], canvas["scratch"]
    radius = _gaussian_weights(weights, step["values"][0])
    lines, line_pitch = weights + 64, round_up(width, simd.BYTES) + simd.BYTES
    for channel in range(3 if radius else 0):
        plane = canvas["planes"] + channel * canvas["plane_pitch"]
        for reach in range(1, radius + 1):
            mirrored = reach if reach < height else height - 1
            copy_bytes(plane - reach * width, plane + mirrored * width, width)
            copy_bytes(plane + (height - 1 + reach) * width, plane + (height - 1 - mirrored) * width, width)
        for y in range(height):
            filter_row(lines + y * line_pitch, plane + (y - radius) * width, width, weights, 4, radius + 1, width)
        for y in range(height):
            line = pointer(lines + y * line_pitch, np.uint8)
            for reach in range(1, radius + 1):
                mirrored = reach if reach < width else width - 1
                line[-reach], line[width - 1 + reach] = line[mirrored], line[width - 1 - mirrored]
        for y in range(height):
            filter_row(plane + y * width, lines + y * line_pitch - radius, 1, weights, 4, radius + 1, width)
    return 0


@routine
def sharpen(canvas_address: int, step_address: int) -> int:
    """Blends with Pillow's smoothed picture, where a pixel weighs 5 and each neighbour 1. The border stays as it is."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), width, result = planes_of(canvas), canvas["width"], canvas["scratch"]
    for channel in range(3):
        plane = planes + channel * plane_pitch
        for x in range(0, count, simd.BYTES):
            centre = simd.load(plane + x)
            sums = simd.weighted_pair(centre, centre, 5 * _THIRTEENTH) + (1 << 15)
            for offset in (1, width - 1, width, width + 1):
                opposite = simd.load(plane + x - offset), simd.load(plane + x + offset)
                sums = sums + simd.weighted_pair(opposite[0], opposite[1], _THIRTEENTH | _THIRTEENTH << 16)
            simd.store(result + x, blend(centre, simd.narrow(sums >> 16), step["values"][0]))
        for y in range(1, canvas["height"] - 1 if width > 2 else 0):
            copy_bytes(plane + y * width + 1, result + y * width + 1, width - 2)
    return 0
