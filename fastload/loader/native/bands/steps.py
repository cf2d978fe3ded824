"""A plan's steps on planes of levels, in place. Each may write up to one vector of junk after a plane."""

import math
from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.augment import plan
from fastload.loader.augment.plan import BLUR_RADIUS, STEP
from fastload.loader.native import simd
from fastload.loader.native.bands.resize import mix_rows
from fastload.loader.native.canvas import BAND, CANVAS, OUTPUT, planes_of
from fastload.loader.native.memory import copy_bytes, pointer, record, to_int
from fastload.loader.native.resize import round_up
from fastload.loader.native.simd import BYTES, LANES
from fastload.loader.native.warp import tap_weights

_LEAST_WEIGHT = 1e-7  # A smaller one changes no float32.


def scratch_bytes(bands: int, height: int, width: int) -> int:
    """A warp copies all planes, and a blur needs one with margins."""
    return 4 * bands * (height + 1) * (width + 4 * LANES) + 256


@inlined
def _bands_of(canvas: Any) -> int:
    return record(canvas["output"], 0, OUTPUT)["bands"]


@kernel
def _mean(plane: int, count: int, scratch: int) -> float:
    whole, totals, total = count - count % LANES, simd.to_floats(simd.element_numbers() * 0), 0.0
    for x in range(plane, plane + 4 * whole, BYTES):
        totals = totals + simd.load_floats(x)
    simd.store(scratch, totals)
    for lane in range(LANES):
        total += pointer(scratch, np.float32)[lane]
    for place in range(whole, count):
        total += pointer(plane, np.float32)[place]
    return total / count


@routine
def scale_levels(canvas_address: int, step_address: int) -> int:
    """Brightness blends a band with 0, and contrast with its mean in this crop."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), kind, values = planes_of(canvas), step["kind"], step["values"]
    for band in range(_bands_of(canvas)):
        plane = planes + band * plane_pitch
        brightness = values[0] if kind == plan.BRIGHTNESS else 1.0
        contrast = values[0] if kind == plan.CONTRAST else 1.0
        if kind == plan.BAND_JITTER:
            brightness = 1 + values[1] * (plan.noise_level(to_int(values[0]), 2 * band) / 127.5 - 1)
            contrast = 1 + values[2] * (plan.noise_level(to_int(values[0]), 2 * band + 1) / 127.5 - 1)
        mean = 0.0 if contrast == 1 else _mean(plane, count, canvas["scratch"])
        factor, addend = np.float32(brightness * contrast), np.float32(brightness * (1 - contrast) * mean)
        for x in range(plane, plane + 4 * count, BYTES):
            simd.store(x, simd.load_floats(x) * factor + addend)
    return 0


@routine
def blend_with_grey(canvas_address: int, step_address: int) -> int:
    """Grey is the mean over the bands."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), bands, factor = planes_of(canvas), _bands_of(canvas), step["values"][0]
    share = np.float32((1 - factor) / bands)
    for x in range(planes, planes + 4 * count, BYTES):
        total = simd.load_floats(x)
        for band in range(1, bands):
            total = total + simd.load_floats(x + band * plane_pitch)
        for band in range(bands):
            simd.store(x + band * plane_pitch, simd.load_floats(x + band * plane_pitch) * factor + total * share)
    return 0


@routine
def solarize(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), threshold = planes_of(canvas), np.float32(step["values"][0] / 255)
    for band in range(_bands_of(canvas)):
        for x in range(planes + band * plane_pitch, planes + band * plane_pitch + 4 * count, BYTES):
            levels = simd.load_floats(x)
            simd.store(x, simd.where(levels < threshold, levels, 1 - levels))
    return 0


@routine
def drop_band(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), bands = planes_of(canvas), _bands_of(canvas)
    levels = pointer(planes + to_int(step["values"][0]) % bands * plane_pitch, np.float32)
    for place in range(count if bands > 1 else 0):
        levels[place] = 0
    return 0


@kernel
def _gaussian_weights(address: int, sigma: float) -> int:
    """Writes 2 × radius + 1 weights and returns the radius, which leaves out weights that change nothing."""
    total, radius = 1.0, 0
    for reach in range(1, BLUR_RADIUS + 1):
        weight = math.exp(-0.5 * reach * reach / (sigma * sigma))
        total, radius = total + 2 * weight, reach if weight > _LEAST_WEIGHT else radius
    for reach in range(-radius, radius + 1):
        pointer(address, np.float32)[radius + reach] = math.exp(-0.5 * reach * reach / (sigma * sigma)) / total
    return radius


@routine
def blur(canvas_address: int, step_address: int) -> int:
    """The edges are mirrored. It uses BLUR_RADIUS rows before and after each plane."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    width, height, weights = canvas["width"], canvas["height"], canvas["scratch"]
    radius, pitch = _gaussian_weights(weights, step["values"][0]), 4 * width
    lines, line_pitch = weights + 128, round_up(pitch, BYTES) + BYTES
    for band in range(_bands_of(canvas) if radius else 0):
        plane = canvas["planes"] + band * canvas["plane_pitch"]
        for reach in range(1, radius + 1):
            mirrored = min(reach, height - 1)
            copy_bytes(plane - reach * pitch, plane + mirrored * pitch, pitch)
            copy_bytes(plane + (height - 1 + reach) * pitch, plane + (height - 1 - mirrored) * pitch, pitch)
        for y in range(height):
            mix_rows(lines + y * line_pitch, plane + (y - radius) * pitch, pitch, weights, 2 * radius + 1, width)
        for y in range(height):
            line = pointer(lines + y * line_pitch, np.float32)
            for reach in range(1, radius + 1):
                mirrored = min(reach, width - 1)
                line[-reach], line[width - 1 + reach] = line[mirrored], line[width - 1 - mirrored]
        for y in range(height):
            mix_rows(plane + y * pitch, lines + y * line_pitch - 4 * radius, 4, weights, 2 * radius + 1, width)
    return 0


@routine
def warp(canvas_address: int, step_address: int) -> int:
    """As Pillow's bicubic affine transform. What lies outside gets the band's mean."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), bands, matrix = planes_of(canvas), _bands_of(canvas), step["values"]
    width, height, copies = canvas["width"], canvas["height"], canvas["scratch"]
    band_table = record(canvas["output"], 0, OUTPUT)["band_table"]
    for band in range(bands):
        copy_bytes(copies + 4 * band * count, planes + band * plane_pitch, 4 * count)
    for y in range(height):
        for x in range(width):
            from_x = matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2]
            from_y = matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5]
            is_inside = (from_x >= 0) & (from_x < width) & (from_y >= 0) & (from_y < height)
            column, row = math.floor(from_x - 0.5), math.floor(from_y - 0.5)
            across, down = tap_weights(from_x - 0.5 - column), tap_weights(from_y - 0.5 - row)
            for band in range(bands):
                source, total = pointer(copies + 4 * band * count, np.float32), 0.0
                for tap in range(16 if is_inside else 0):
                    nearest = min(max(row - 1 + tap // 4, 0), height - 1) * width
                    nearest += min(max(column - 1 + tap % 4, 0), width - 1)
                    total += down[tap // 4] * across[tap % 4] * source[nearest]
                level = total if is_inside else record(band_table, band, BAND)["mean"]
                pointer(planes + band * plane_pitch, np.float32)[y * width + x] = level
    return 0
