"""Colour jitter, grey and blur, in place on three dense planes of bytes. They round as Pillow and torchvision do.

Each may write up to 32 bytes of junk after a plane; the blur also uses five rows before and after it.
"""

import math
from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, stage
from fastload.loader import plan
from fastload.loader.native import simd
from fastload.loader.native.memory import copy_bytes, pointer
from fastload.loader.native.resize import WEIGHT_BITS, filter_row, round_up

BLUR_RADIUS = 4
_BLEND_BITS = 12  # Factors reach 5, so more fractional bits would overflow 16 bits.


def scratch_bytes(size: int) -> int:
    return size * (size + 96) + 256


@stage
def apply_effects(planes: int, plane_pitch: int, crop: Any, scratch: int) -> None:
    size = crop["size"]
    count = size * size
    for place in range(4):
        operation = crop["jitter"][place]
        if operation == plan.BRIGHTNESS:
            _blend_with_level(planes, plane_pitch, count, crop["brightness"], 0)
        elif operation == plan.CONTRAST:
            _blend_with_level(planes, plane_pitch, count, crop["contrast"], _mean_grey(planes, plane_pitch, count))
        elif operation == plan.SATURATION:
            _blend_with_grey(planes, plane_pitch, count, crop["saturation"])
        elif operation == plan.HUE:
            _shift_hue(planes, plane_pitch, count, crop["hue_shift"])
    if crop["grey"]:
        for x in range(planes, planes + count, 32):
            simd.store(x, _grey(x, plane_pitch))
    if crop["sigma"] > 0:
        for channel in range(1 if crop["grey"] else 3):
            _blur(planes + channel * plane_pitch, size, crop["sigma"], scratch)


@inlined
def _grey(red: int, plane_pitch: int) -> Any:
    blue = simd.load(red + 2 * plane_pitch)
    sums = simd.weighted_pair(simd.load(red), simd.load(red + plane_pitch), 9798 | 19235 << 16)
    return simd.narrow((sums + simd.weighted_pair(blue, blue, 3735) + (1 << 14)) >> 15)


@kernel
def _mean_grey(planes: int, plane_pitch: int, count: int) -> int:
    elements = simd.element_numbers()
    totals = elements * 0
    for x in range(0, count, 32):
        grey = _grey(planes + x, plane_pitch)
        if count - x < 32:
            for byte in range(4):
                grey = simd.where(elements * 4 + byte < count - x, grey, grey & ~(255 << 8 * byte))
        pairs = (grey & 0xFF00FF) + ((grey >> 8) & 0xFF00FF)
        totals = totals + (pairs & 0xFFFF) + (pairs >> 16)
    after_planes = planes + round_up(count, 32)
    simd.store(after_planes, totals)
    total = 0
    for element in range(8):
        total += pointer(after_planes, np.int32)[element]
    return (total + count // 2) // count


@inlined
def _blend(pixels: Any, other: Any, factor: float) -> Any:
    """factor × pixels + (1 − factor) × other, rounded down."""
    weight = int(factor * (1 << _BLEND_BITS) + 0.5)
    return simd.narrow(simd.weighted_pair(pixels, other, weight | ((1 << _BLEND_BITS) - weight) << 16) >> _BLEND_BITS)


@kernel
def _blend_with_level(planes: int, plane_pitch: int, count: int, factor: float, level: int) -> None:
    levels = simd.element_numbers() * 0 + level * 0x01010101
    for plane in range(planes, planes + 3 * plane_pitch, plane_pitch):
        for x in range(plane, plane + count, 32):
            simd.store(x, _blend(simd.load(x), levels, factor))


@kernel
def _blend_with_grey(planes: int, plane_pitch: int, count: int, factor: float) -> None:
    for x in range(planes, planes + count, 32):
        grey = _grey(x, plane_pitch)
        for channel in range(3):
            simd.store(x + channel * plane_pitch, _blend(simd.load(x + channel * plane_pitch), grey, factor))


@inlined
def _channel(value: Any, chroma: Any, share: Any) -> Any:
    return simd.to_ints(value - chroma * simd.minimum(simd.maximum(share, 0), 1))


@kernel
def _shift_hue(planes: int, plane_pitch: int, count: int, shift: int) -> None:
    """To HSV with 8-bit hue and saturation, and back."""
    for x in range(planes, planes + count, 32):
        reds, greens, blues = simd.load(x), simd.load(x + plane_pitch), simd.load(x + 2 * plane_pitch)
        new_reds = new_greens = new_blues = reds * 0
        for bits in range(0, 32, 8):
            red = simd.to_floats((reds >> bits) & 255)
            green = simd.to_floats((greens >> bits) & 255)
            blue = simd.to_floats((blues >> bits) & 255)
            value = simd.maximum(simd.maximum(red, green), blue)
            chroma = value - simd.minimum(simd.minimum(red, green), blue)
            # This is the hue in sixths of a turn, multiplied by the chroma.
            sixths = simd.where(green == value, blue - red + chroma * 2, red - green + chroma * 4)
            sixths = simd.where(red == value, green - blue + simd.where(green < blue, chroma * 6, 0), sixths)
            hue = simd.to_floats((simd.to_ints(sixths * 42.5 / simd.maximum(chroma, 1)) + shift) & 255) * (6 / 255)
            saturation = simd.to_floats(simd.to_ints(chroma * 255 / simd.maximum(value, 1)))
            chroma = value * saturation * (1 / 255)
            value = value + 0.5
            new_reds = new_reds | (_channel(value, chroma, 2 - simd.magnitude(hue - 3)) << bits)
            new_greens = new_greens | (_channel(value, chroma, simd.magnitude(hue - 2) - 1) << bits)
            new_blues = new_blues | (_channel(value, chroma, simd.magnitude(hue - 4) - 1) << bits)
        simd.store(x, new_reds)
        simd.store(x + plane_pitch, new_greens)
        simd.store(x + 2 * plane_pitch, new_blues)


@kernel
def _gaussian_weights(address: int, sigma: float) -> int:
    """Writes 2 × radius + 2 int16 weights and returns the radius, which leaves out weights that round to 0."""
    total = 1.0
    for tap in range(1, BLUR_RADIUS + 1):
        total += 2 * math.exp(-0.5 * tap * tap / (sigma * sigma))
    weights = pointer(address, np.int16)
    radius, centre = 0, 1 << WEIGHT_BITS
    for tap in range(BLUR_RADIUS, 0, -1):
        weight = int(math.exp(-0.5 * tap * tap / (sigma * sigma)) / total * (1 << WEIGHT_BITS) + 0.5)
        if weight:
            radius = radius or tap
            weights[radius - tap] = weights[radius + tap] = weight
            centre -= 2 * weight
    weights[radius], weights[2 * radius + 1] = centre, 0
    return radius


@kernel
def _blur(plane: int, size: int, sigma: float, scratch: int) -> None:
    radius = _gaussian_weights(scratch, sigma)
    if radius == 0:
        return
    lines, line_pitch = scratch + 64, round_up(size, 32) + 32
    for step in range(1, radius + 1):
        mirrored = step if step < size else size - 1
        copy_bytes(plane - step * size, plane + mirrored * size, size)
        copy_bytes(plane + (size - 1 + step) * size, plane + (size - 1 - mirrored) * size, size)
    for y in range(size):
        filter_row(lines + y * line_pitch, plane + (y - radius) * size, size, scratch, 4, radius + 1, size)
    for y in range(size):
        line = pointer(lines + y * line_pitch, np.uint8)
        for step in range(1, radius + 1):
            mirrored = step if step < size else size - 1
            line[-step], line[size - 1 + step] = line[mirrored], line[size - 1 - mirrored]
    for y in range(size):
        filter_row(plane + y * size, lines + y * line_pitch - radius, 1, scratch, 4, radius + 1, size)
