"""The Triton kernel that carries out a plan's steps, in place on the canvas.

One program takes one whole crop through all its steps, so that any list of steps costs one launch. A barrier follows
each pass over the pixels, which lets the next read what other threads wrote. Only the recipe's kinds are compiled.
"""

import math

import triton
import triton.language as tl

from fastload.loader.augment import plan
from fastload.loader.gpu.bands import change_bands
from fastload.loader.gpu.kernels import FIRST_STEP, STEP_COLUMNS, VARYING, clamp, crop_at, load_float
from fastload.loader.gpu.kernels import STEP_BLOCK as BLOCK

WARPS = 16
_BRIGHTNESS, _CONTRAST, _SATURATION = map(tl.constexpr, (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION))
_HUE, _STAINS, _SOLARIZE = map(tl.constexpr, (plan.HUE, plan.STAINS, plan.SOLARIZE))
_POSTERIZE, _AUTOCONTRAST, _EQUALIZE = map(tl.constexpr, (plan.POSTERIZE, plan.AUTOCONTRAST, plan.EQUALIZE))
_BLUR, _SHARPNESS, _WARP, _RADIUS = map(tl.constexpr, (plan.BLUR, plan.SHARPNESS, plan.WARP, plan.BLUR_RADIUS))
# These matrices are flat, since Triton 3.6 cannot index nested tuples.
_TO_STAINS, _TO_DENSITY = (tl.constexpr(sum(rows, ())) for rows in (plan.STAINS_OF_DENSITY, plan.DENSITY_OF_STAINS))
_DARKEST, _LOG_DARKEST = tl.constexpr(plan.DARKEST), tl.constexpr(math.log(plan.DARKEST))


@triton.jit(do_not_specialize=VARYING)
def apply_steps(
    canvas: tl.tensor,
    spares: tl.tensor,
    crops: tl.tensor,
    mean_levels: tl.tensor,
    kinds: tl.constexpr,
    bands: tl.constexpr,
    interleaved: tl.constexpr,
    batch: int,
    first_crop: int,
    crops_per_sample: int,
    steps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Grid: (crops,). `kinds` says which steps can occur.

    Each crop has `interleaved` spare planes of 256 levels or more, so filters take that many bands at a time.
    """
    number = tl.program_id(0).to(tl.int64)
    crop = crop_at(crops, number % batch * crops_per_sample + first_crop + number // batch, steps)
    count: tl.constexpr = height * width
    planes, spare = canvas + number * (bands * count), spares + number * interleaved * tl.maximum(count, 256)
    for place in range(steps):
        step = crop + FIRST_STEP + STEP_COLUMNS * place
        kind = tl.load(step)
        if canvas.dtype.element_ty != tl.uint8:
            change_bands(planes, kind, step + 1, bands, count)
        elif (kind > 0) & (kind <= _POSTERIZE):
            _change_pixels(planes, kind, step + 1, kinds, count)
        # Each outer test is settled when the kernel is compiled.
        if kinds[_AUTOCONTRAST] or kinds[_EQUALIZE]:  # noqa: SIM102
            if (kind == _AUTOCONTRAST) | (kind == _EQUALIZE):
                _spread_levels(planes, spare, kind == _EQUALIZE, count)
        if kinds[_BLUR]:  # noqa: SIM102
            if kind == _BLUR:
                for band in range(0, bands, interleaved):
                    _blur(spare, planes + band * count, load_float(step + 1), True, interleaved, height, width)
                    _blur(planes + band * count, spare, load_float(step + 1), False, interleaved, height, width)
        if kinds[_SHARPNESS]:  # noqa: SIM102
            if kind == _SHARPNESS:
                _copy(spare, planes, 3 * count)
                _sharpen(planes, spare, load_float(step + 1), height, width)
        if kinds[_WARP]:  # noqa: SIM102
            if kind == _WARP:
                for band in range(0, bands, interleaved):
                    _copy(spare, planes + band * count, interleaved * count)
                    _warp(planes + band * count, spare, step + 1, mean_levels + band, interleaved, height, width)
        tl.debug_barrier()


@triton.jit
def _load(address: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.load(address, visible, 0).to(tl.float32)


@triton.jit
def _copy(target: tl.tensor, source: tl.tensor, count: tl.constexpr) -> None:
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places, places < count), places < count)
    tl.debug_barrier()


@triton.jit
def _grey(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return tl.floor(0.299 * red + 0.587 * green + 0.114 * blue + 0.5)


@triton.jit
def _blend(x: tl.tensor, other: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.floor(clamp(other + factor * (x - other), 255.0))


@triton.jit
def _shift_hue(red: tl.tensor, green: tl.tensor, blue: tl.tensor, shift: tl.tensor) -> tl.tuple:
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    sixths = tl.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = tl.where(red == value, green - blue + tl.where(green < blue, 6 * chroma, 0.0), sixths)
    # A GPU divides approximately; the small addend keeps whole quotients whole.
    hue = (((sixths * 42.5 / tl.maximum(chroma, 1.0) + 1e-4).to(tl.int32) + shift) & 255) * (6 / 255)
    chroma = value * tl.floor(chroma * 255 / tl.maximum(value, 1.0) + 1e-4) / 255
    return (
        tl.floor(value + 0.5 - chroma * clamp(2 - tl.abs(hue - 3), 1.0)),
        tl.floor(value + 0.5 - chroma * clamp(tl.abs(hue - 2) - 1, 1.0)),
        tl.floor(value + 0.5 - chroma * clamp(tl.abs(hue - 4) - 1, 1.0)),
    )


@triton.jit
def _mix(first: tl.tensor, second: tl.tensor, third: tl.tensor, matrix: tl.constexpr, row: tl.constexpr) -> tl.tensor:
    return first * matrix[3 * row] + second * matrix[3 * row + 1] + third * matrix[3 * row + 2]


@triton.jit
def _shift_stains(red: tl.tensor, green: tl.tensor, blue: tl.tensor, values: tl.tensor) -> tl.tuple:
    red = tl.log(tl.maximum(red / 255, _DARKEST)) / _LOG_DARKEST
    green = tl.log(tl.maximum(green / 255, _DARKEST)) / _LOG_DARKEST
    blue = tl.log(tl.maximum(blue / 255, _DARKEST)) / _LOG_DARKEST
    first = tl.maximum(_mix(red, green, blue, _TO_STAINS, 0), 0.0) * load_float(values + 3) + load_float(values)
    second = tl.maximum(_mix(red, green, blue, _TO_STAINS, 1), 0.0) * load_float(values + 4) + load_float(values + 1)
    third = tl.maximum(_mix(red, green, blue, _TO_STAINS, 2), 0.0) * load_float(values + 5) + load_float(values + 2)
    return (
        tl.floor(255 * clamp(tl.exp(_mix(first, second, third, _TO_DENSITY, 0) * _LOG_DARKEST), 1.0) + 0.5),
        tl.floor(255 * clamp(tl.exp(_mix(first, second, third, _TO_DENSITY, 1) * _LOG_DARKEST), 1.0) + 0.5),
        tl.floor(255 * clamp(tl.exp(_mix(first, second, third, _TO_DENSITY, 2) * _LOG_DARKEST), 1.0) + 0.5),
    )


@triton.jit
def _change_level(x: tl.tensor, kind: tl.tensor, amount: tl.tensor) -> tl.tensor:
    posterized = (x.to(tl.int32) & 255 << 8 - tl.minimum(amount.to(tl.int32), 8)).to(tl.float32)
    raised = tl.where(x < 128, x + amount, x)
    return tl.where(
        kind == _SOLARIZE, tl.where(x < amount, x, 255 - x), tl.where(kind == _POSTERIZE, posterized, raised)
    )


@triton.jit
def _mean_grey(planes: tl.tensor, count: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        plane, visible = planes + places, places < count
        grey = _grey(_load(plane, visible), _load(plane + count, visible), _load(plane + 2 * count, visible))
        totals += grey.to(tl.int32)
    return ((tl.sum(totals.to(tl.int64)) + count // 2) // count).to(tl.float32)


@triton.jit
def _change_pixels(
    planes: tl.tensor, kind: tl.tensor, values: tl.tensor, kinds: tl.constexpr, count: tl.constexpr
) -> None:
    amount, level = load_float(values), 0.0
    if kind == _CONTRAST:
        level = _mean_grey(planes, count)
        tl.debug_barrier()
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        plane, visible = planes + places, places < count
        red, green, blue = _load(plane, visible), _load(plane + count, visible), _load(plane + 2 * count, visible)
        if kind <= _SATURATION:
            other = tl.where(kind == _SATURATION, _grey(red, green, blue), level)
            red, green, blue = _blend(red, other, amount), _blend(green, other, amount), _blend(blue, other, amount)
        elif kind == _HUE:
            red, green, blue = _shift_hue(red, green, blue, amount.to(tl.int32))
        elif kind != _STAINS:
            red, green = _change_level(red, kind, amount), _change_level(green, kind, amount)
            blue = _change_level(blue, kind, amount)
        elif kinds[_STAINS]:
            red, green, blue = _shift_stains(red, green, blue, values)
        tl.store(plane, red.to(tl.uint8), visible)
        tl.store(plane + count, green.to(tl.uint8), visible)
        tl.store(plane + 2 * count, blue.to(tl.uint8), visible)


@triton.jit
def _spread_levels(planes: tl.tensor, tables: tl.tensor, equalizes: tl.tensor, count: tl.constexpr) -> None:
    levels = tl.arange(0, 256)
    for channel in range(3):
        plane, table, histogram = planes + channel * count, tables + channel * 256, tl.zeros((256,), tl.int32)
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            histogram += tl.histogram(tl.load(plane + places, places < count, 0).to(tl.int32), 256)
        # The places beyond the plane were counted as black.
        histogram -= tl.where(levels == 0, tl.sum(histogram) - count, 0)
        low, high = tl.min(tl.where(histogram > 0, levels, 255)), tl.max(tl.where(histogram > 0, levels, 0))
        per_level = tl.sum(tl.where(levels < high, histogram, 0)) // 255
        equalized = (per_level // 2 + tl.cumsum(histogram, 0) - histogram) // tl.maximum(per_level, 1)
        stretched = tl.maximum(levels - low, 0) * 255 // tl.maximum(high - low, 1)
        new = tl.where(equalizes, tl.where(per_level > 0, equalized, levels), tl.where(high > low, stretched, levels))
        tl.store(table + levels, tl.minimum(new, 255).to(tl.uint8))
        tl.debug_barrier()
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            old = tl.load(plane + places, places < count, 0).to(tl.int32)
            tl.store(plane + places, tl.load(table + old), places < count)


@triton.jit
def _blur(
    target: tl.tensor,
    source: tl.tensor,
    sigma: tl.tensor,
    down: tl.constexpr,
    bands: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Along one axis, with mirrored edges. It takes bytes or floats."""
    side: tl.constexpr = height if down else width
    stride: tl.constexpr = width if down else 1
    for start in range(0, bands * height * width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        along, total, weights = places // stride % side, tl.zeros((BLOCK,), tl.float32), 0.0
        for reach in tl.static_range(-_RADIUS, _RADIUS + 1):
            mirrored = tl.where(along + reach < side, tl.abs(along + reach), 2 * side - 2 - along - reach)
            offset = (tl.minimum(tl.maximum(mirrored, 0), side - 1) - along) * stride
            weight = tl.exp(-0.5 * reach * reach / (sigma * sigma))
            total += weight * _load(source + places + offset, places < bands * height * width)
            weights += weight
        total /= weights
        if target.dtype.element_ty == tl.uint8:
            total += 0.5
        tl.store(target + places, total.to(target.dtype.element_ty), places < bands * height * width)
    tl.debug_barrier()


@triton.jit
def _sharpen(
    target: tl.tensor, source: tl.tensor, factor: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> None:
    for start in range(0, 3 * height * width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        xs, ys = places % width, places // width % height
        inside = (places < 3 * height * width) & (xs > 0) & (xs < width - 1) & (ys > 0) & (ys < height - 1)
        centre = _load(source + places, inside)
        total = 4 * centre
        for tap in tl.static_range(9):
            total += _load(source + places + (tap // 3 - 1) * width + (tap % 3 - 1), inside)
        tl.store(target + places, _blend(centre, tl.floor(total / 13 + 0.5), factor).to(tl.uint8), inside)


@triton.jit
def _tap_weight(distance: tl.tensor) -> tl.tensor:
    """This is the cubic kernel with a = −1."""
    x = tl.abs(distance)
    return tl.where(x < 1, (x - 2) * x * x + 1, ((5 - x) * x - 8) * x + 4)


@triton.jit
def _warp(
    target: tl.tensor,
    source: tl.tensor,
    matrix: tl.tensor,
    mean_level: tl.tensor,
    bands: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """What lies outside the picture gets the step's colour in RGB, and otherwise the band's mean."""
    for start in range(0, bands * height * width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        x, y, channel = places % width + 0.5, places // width % height + 0.5, places // (height * width)
        xs = x * load_float(matrix) + y * load_float(matrix + 1) + load_float(matrix + 2)
        ys = x * load_float(matrix + 3) + y * load_float(matrix + 4) + load_float(matrix + 5)
        inside = (channel < bands) & (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
        first_column, first_row = (xs + 0.5).to(tl.int32) - 2, (ys + 0.5).to(tl.int32) - 2
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in range(16):
            row, column = first_row + tap // 4, first_column + tap % 4
            weight = _tap_weight(row + 0.5 - ys) * _tap_weight(column + 0.5 - xs)
            nearest = tl.minimum(tl.maximum(row, 0), height - 1) * width + tl.minimum(tl.maximum(column, 0), width - 1)
            total += weight * _load(source + channel * (height * width) + nearest, inside)
        if target.dtype.element_ty == tl.uint8:
            fill = load_float(matrix + 6).to(tl.int32) >> 8 * tl.minimum(channel, 2) & 255
            result = tl.where(inside, clamp(total + 1e-3, 255.0).to(tl.int32), fill).to(tl.uint8)
        else:
            result = tl.where(inside, total, tl.load(mean_level))
        tl.store(target + places, result, channel < bands)
    tl.debug_barrier()
