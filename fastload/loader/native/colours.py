"""Brightness, contrast, saturation and hue, in place. They round as Pillow and torchvision do.

Each may write up to one vector of junk after a plane.
"""

from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.augment.plan import CONTRAST, STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, planes_of
from fastload.loader.native.memory import pointer, record, to_int
from fastload.loader.native.resize import round_up

_BLEND_BITS = 12  # Factors reach 5, so more fractional bits would overflow 16 bits.


@inlined
def _grey(red: int, plane_pitch: int) -> Any:
    blue = simd.load(red + 2 * plane_pitch)
    sums = simd.weighted_pair(simd.load(red), simd.load(red + plane_pitch), 9798 | 19235 << 16)
    return simd.narrow((sums + simd.weighted_pair(blue, blue, 3735) + (1 << 14)) >> 15)


@kernel
def _mean_grey(planes: int, plane_pitch: int, count: int) -> int:
    elements = simd.element_numbers()
    totals = elements * 0
    for x in range(0, count, simd.BYTES):
        grey = _grey(planes + x, plane_pitch)
        if count - x < simd.BYTES:
            for byte in range(4):
                grey = simd.where(elements * 4 + byte < count - x, grey, grey & ~(255 << 8 * byte))
        pairs = (grey & 0xFF00FF) + ((grey >> 8) & 0xFF00FF)
        totals = totals + (pairs & 0xFFFF) + (pairs >> 16)
    after_planes = planes + round_up(count, simd.BYTES)
    simd.store(after_planes, totals)
    total = 0
    for element in range(simd.LANES):
        total += pointer(after_planes, np.int32)[element]
    return (total + count // 2) // count


@inlined
def blend(pixels: Any, other: Any, factor: float) -> Any:
    """factor × pixels + (1 − factor) × other, rounded down."""
    weight = to_int(factor * (1 << _BLEND_BITS) + 0.5)
    scale = 1 << 16 - _BLEND_BITS
    difference = simd.lightly_weighted_pair(pixels, other, scale | -scale << 8)
    return simd.narrow(simd.widen(other) + simd.high_product(difference, weight))


@routine
def blend_with_level(canvas_address: int, step_address: int) -> int:
    """Brightness blends with black, and contrast with the mean grey."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    planes, plane_pitch, count = planes_of(canvas)
    level = _mean_grey(planes, plane_pitch, count) if step["kind"] == CONTRAST else 0
    levels, factor = simd.element_numbers() * 0 + level * 0x01010101, step["values"][0]
    for channel in range(3):
        plane = planes + channel * plane_pitch
        for x in range(plane, plane + count, simd.BYTES):
            simd.store(x, blend(simd.load(x), levels, factor))
    return 0


@routine
def blend_with_grey(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), factor = planes_of(canvas), step["values"][0]
    for x in range(planes, planes + count, simd.BYTES):
        grey = _grey(x, plane_pitch)
        for channel in range(3):
            simd.store(x + channel * plane_pitch, blend(simd.load(x + channel * plane_pitch), grey, factor))
    return 0


@inlined
def _quotient(dividend: Any, factor: float, divisor: Any) -> Any:
    """dividend × factor ÷ divisor for Shorts, rounded down. A divisor of 0 counts as 1."""
    scaled = simd.to_floats(simd.widen(dividend)) * factor
    return simd.to_shorts(simd.to_ints(scaled / simd.to_floats(simd.widen(simd.maximum(divisor, 1)))))


@inlined
def _distance(hue: Any, sixths: int) -> Any:
    return simd.maximum(hue - 255 * sixths, 255 * sixths - hue)


@inlined
def _channel(value: Any, chroma: Any, share: Any) -> Any:
    """value − chroma × share. The first two have eight fractional bits, and `share` is in 255ths."""
    share = simd.minimum(simd.maximum(share, 0), 255)
    return simd.narrow(value - simd.unsigned_high_product(chroma, share << 8) >> 8 & 255)


@routine
def shift_hue(canvas_address: int, step_address: int) -> int:
    """To HSV with 8-bit hue and saturation, and back. Two short loops are faster than one, as their turns overlap."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), shift = planes_of(canvas), to_int(step["values"][0])
    for x in range(planes, planes + count, simd.BYTES):
        red, green = simd.widen(simd.load(x)), simd.widen(simd.load(x + plane_pitch))
        blue = simd.widen(simd.load(x + 2 * plane_pitch))
        value = simd.maximum(simd.maximum(red, green), blue)
        chroma = value - simd.minimum(simd.minimum(red, green), blue)
        # This is the hue in sixths of a turn, multiplied by the chroma.
        sixths = simd.where(green == value, blue - red + chroma * 2, red - green + chroma * 4)
        sixths = simd.where(red == value, green - blue + simd.where(green < blue, chroma * 6, 0), sixths)
        simd.store(x, simd.narrow(_quotient(sixths, 42.5, chroma)))
        simd.store(x + plane_pitch, simd.narrow(_quotient(chroma, 255, value)))
        simd.store(x + 2 * plane_pitch, simd.narrow(value))
    for x in range(planes, planes + count, simd.BYTES):
        hue = (simd.widen(simd.load(x)) + shift & 255) * 6  # A sixth of a turn is 255.
        value = simd.widen(simd.load(x + 2 * plane_pitch))
        chroma = value * simd.widen(simd.load(x + plane_pitch))
        # Saturation and share are in 255ths, but are divided by 256. The factor (256 / 255)² makes up for both.
        chroma = chroma + simd.unsigned_high_product(chroma, 515)
        value = (value << 8) + 127  # This rounds, and allows for the two products, which were rounded down.
        simd.store(x, _channel(value, chroma, 510 - _distance(hue, 3)))
        simd.store(x + plane_pitch, _channel(value, chroma, _distance(hue, 2) - 255))
        simd.store(x + 2 * plane_pitch, _channel(value, chroma, _distance(hue, 4) - 255))
    return 0
