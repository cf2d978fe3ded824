"""Blurring and sharpening, in place. They use five rows before and after each plane."""

import math

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.augment.plan import BLUR_RADIUS, STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, planes_of
from fastload.loader.native.colours import blend
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int
from fastload.loader.native.resize import round_up

_THIRTEENTH = round(2**16 / 13)
_WEIGHT_BITS = 17  # No tap beside the centre weighs a half, so each fits 16 bits.


@kernel
def _gaussian_weights(address: int, sigma: float) -> int:
    """Writes a uint16 for each distance, of which the centre's is halved. Returns the radius, without idle taps."""
    total = 1.0
    for tap in range(1, BLUR_RADIUS + 1):
        total += 2 * math.exp(-0.5 * tap * tap / (sigma * sigma))
    weights = pointer(address, np.uint16)
    radius, half_centre = 0, 1 << _WEIGHT_BITS - 1
    for tap in range(BLUR_RADIUS, 0, -1):
        weight = to_int(math.exp(-0.5 * tap * tap / (sigma * sigma)) / total * (1 << _WEIGHT_BITS) + 0.5)
        if weight >= 4:  # A lighter one would add less than a hundredth of a level.
            radius = radius or tap
            weights[tap] = weight
            half_centre -= weight
    weights[0] = half_centre
    return radius


@inlined
def _blur_row(target: int, source: int, tap_pitch: int, weights: int, radius: int, length: int) -> None:
    """Opposite taps share a product. Sums have seven fractional bits, and `length` is rounded up to whole vectors."""
    for x in range(0, length, simd.BYTES):
        # The start rounds the result, and allows for the products, which are rounded down.
        sums = simd.widen(simd.element_numbers() * 0) + (64 + radius // 2)
        for tap in range(BLUR_RADIUS + 1):
            if tap <= radius:
                before, after = simd.load(source + x - tap * tap_pitch), simd.load(source + x + tap * tap_pitch)
                both = simd.lightly_weighted_pair(before, after, 64 | 64 << 8)
                sums = sums + simd.unsigned_high_product(both, pointer(weights, np.uint16)[tap])
        simd.store(target + x, simd.narrow(sums >> 7))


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
            _blur_row(lines + y * line_pitch, plane + y * width, width, weights, radius, width)
        for y in range(height):
            line = pointer(lines + y * line_pitch, np.uint8)
            for reach in range(1, radius + 1):
                mirrored = reach if reach < width else width - 1
                line[-reach], line[width - 1 + reach] = line[mirrored], line[width - 1 - mirrored]
        for y in range(height):
            _blur_row(plane + y * width, lines + y * line_pitch, 1, weights, radius, width)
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
