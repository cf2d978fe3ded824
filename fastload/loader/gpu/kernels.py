"""Triton kernels for a whole ragged batch of one crop size. A program makes one tile of one crop.

Resizing and blurring are products with banded weight matrices that are built in registers, so they run on the tensor
cores and need no intermediate image. Contrast needs a crop's mean grey, which splits the colour work in two.
Crops are numbered view-major. Pixels between the kernels are bytes, rounded as in the numba renderer.
"""

import triton
import triton.language as tl

from fastload.loader import plan

TILE = tl.constexpr(32)
COLOUR_BLOCK = tl.constexpr(1024)
_COLUMNS = tl.constexpr(plan.CROP.itemsize // 4)


def _column(name: str) -> tl.constexpr:
    assert plan.CROP.fields is not None
    return tl.constexpr(plan.CROP.fields[name][1] // 4)


# In a crop's record, each of these four columns is followed by its vertical counterpart, and brightness is followed by
# contrast and saturation.
_START, _LENGTH, _RESIZED, _OFFSET = map(_column, ("left", "width", "resized_width", "offset_x"))
_FLIP, _JITTER, _FACTORS, _HUE_SHIFT = map(_column, ("flip", "jitter", "brightness", "hue_shift"))
_GREY, _SIGMA, _SOLARIZE = map(_column, ("grey", "sigma", "solarize"))
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = map(
    tl.constexpr, (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION, plan.HUE)
)


@triton.jit
def _clamp(x: tl.tensor, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0), high)


@triton.jit
def _grey(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return tl.floor(0.299 * red + 0.587 * green + 0.114 * blue + 0.5)


@triton.jit
def _blend(x: tl.tensor, other: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.floor(_clamp(other + factor * (x - other), 255.0))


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
        tl.floor(value + 0.5 - chroma * _clamp(2 - tl.abs(hue - 3), 1.0)),
        tl.floor(value + 0.5 - chroma * _clamp(tl.abs(hue - 2) - 1, 1.0)),
        tl.floor(value + 0.5 - chroma * _clamp(tl.abs(hue - 4) - 1, 1.0)),
    )


@triton.jit
def _jitter(
    red: tl.tensor, green: tl.tensor, blue: tl.tensor, crop: tl.tensor, mean: tl.tensor, late: tl.constexpr
) -> tl.tuple:
    """The operations before contrast or, if `late`, contrast and those after it."""
    contrasts = 0
    for place in range(4):
        operation = tl.load(crop + _JITTER + place)
        contrasts += (operation == _CONTRAST).to(tl.int32)
        if (contrasts == late) & (operation != 0):
            if operation == _HUE:
                red, green, blue = _shift_hue(red, green, blue, tl.load(crop + _HUE_SHIFT))
            else:
                factor = tl.load(crop + _FACTORS + operation - _BRIGHTNESS).to(tl.float32, bitcast=True)
                other = tl.where(
                    operation == _SATURATION, _grey(red, green, blue), tl.where(operation == _CONTRAST, mean, 0.0)
                )
                red, green, blue = _blend(red, other, factor), _blend(green, other, factor), _blend(blue, other, factor)
    return red, green, blue


@triton.jit
def _axis(crop: tl.tensor, outputs: tl.tensor, shrink: tl.tensor) -> tl.tuple:
    """The outputs' centres in the source, the filter's stretch, and the source range that they draw on."""
    start, length = tl.load(crop + _START) / shrink, tl.load(crop + _LENGTH) / shrink
    scale = length / tl.load(crop + _RESIZED)
    centres = start + (outputs + tl.load(crop + _OFFSET) + 0.5) * scale
    stretch = tl.maximum(scale, 1.0)
    # These bounds keep every load inside the image, so they are computed exactly, in integers.
    whole = shrink.to(tl.int32)
    low, high = tl.load(crop + _START) // whole, tl.cdiv(tl.load(crop + _START) + tl.load(crop + _LENGTH), whole)
    first = tl.maximum((tl.min(centres) - 2 * stretch).to(tl.int32), low)
    return centres, stretch, first, tl.minimum((tl.max(centres) + 2 * stretch).to(tl.int32) + 1, high)


@triton.jit
def _cubic(distance: tl.tensor, stretch: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.abs(distance / stretch)
    weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return tl.where(inside & (x < 2), weight, 0.0).to(tl.float16)


@triton.jit
def _mix_columns(total: tl.tensor, rows: tl.tensor, row_sums: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.dot(_clamp(rows / row_sums[:, None], 255.0).to(tl.float16), weights, total)


@triton.jit(do_not_specialize=["batch", "first_view", "views"])
def resize(
    staged: tl.tensor,
    grey_sums: tl.tensor,
    crops: tl.tensor,
    pictures: tl.tensor,
    batch: int,
    first_view: int,
    views: int,
    size: tl.constexpr,
) -> None:
    """Grid: (pictures, views of this size, tiles). A picture is its address, row pitch, shrink and batch row."""
    picture = pictures + 4 * tl.program_id(0)
    pixels, pitch = tl.load(picture).to(tl.pointer_type(tl.uint8)), tl.load(picture + 1)
    shrink, row = tl.load(picture + 2).to(tl.float32), tl.load(picture + 3)
    crop = crops + (row * views + first_view + tl.program_id(1)) * _COLUMNS
    in_tile, tiles = tl.arange(0, TILE), tl.cdiv(size, TILE)
    ys, xs = tl.program_id(2) // tiles * TILE + in_tile, tl.program_id(2) % tiles * TILE + in_tile
    unflipped = tl.where(tl.load(crop + _FLIP) != 0, size - 1 - tl.minimum(xs, size - 1), tl.minimum(xs, size - 1))
    x_centres, x_stretch, left, right = _axis(crop, unflipped, shrink)
    y_centres, y_stretch, top, bottom = _axis(crop + 1, tl.minimum(ys, size - 1), shrink)

    red, green, blue = (
        tl.zeros((TILE, TILE), tl.float32),
        tl.zeros((TILE, TILE), tl.float32),
        tl.zeros((TILE, TILE), tl.float32),
    )
    x_sums = tl.zeros((TILE,), tl.float32)
    for x in range(left, right, TILE):
        columns = x + in_tile
        reds, greens, blues = tl.zeros_like(red), tl.zeros_like(red), tl.zeros_like(red)
        y_sums = tl.zeros((TILE,), tl.float32)
        for y in range(top, bottom, TILE):
            rows = y + in_tile
            y_weights = _cubic(rows[None, :] + 0.5 - y_centres[:, None], y_stretch, rows[None, :] < bottom)
            y_sums += tl.sum(y_weights.to(tl.float32), 1)
            source = pixels + rows[:, None] * pitch + 3 * columns[None, :]
            inside = (rows[:, None] < bottom) & (columns[None, :] < right)
            reds = tl.dot(y_weights, tl.load(source, inside, 0).to(tl.float16), reds)
            greens = tl.dot(y_weights, tl.load(source + 1, inside, 0).to(tl.float16), greens)
            blues = tl.dot(y_weights, tl.load(source + 2, inside, 0).to(tl.float16), blues)
        x_weights = _cubic(columns[:, None] + 0.5 - x_centres[None, :], x_stretch, columns[:, None] < right)
        x_sums += tl.sum(x_weights.to(tl.float32), 0)
        red = _mix_columns(red, reds, y_sums, x_weights)
        green = _mix_columns(green, greens, y_sums, x_weights)
        blue = _mix_columns(blue, blues, y_sums, x_weights)
    red = tl.floor(_clamp(red / x_sums[None, :] + 0.5, 255.0))
    green = tl.floor(_clamp(green / x_sums[None, :] + 0.5, 255.0))
    blue = tl.floor(_clamp(blue / x_sums[None, :] + 0.5, 255.0))

    red, green, blue = _jitter(red, green, blue, crop, 0.0, 0)
    number, visible = tl.program_id(1) * batch + row, (ys[:, None] < size) & (xs[None, :] < size)
    # The sum is in integers, so that the order of the tiles cannot change it.
    tl.atomic_add(grey_sums + number, tl.sum(tl.where(visible, _grey(red, green, blue), 0.0)).to(tl.int64))
    target = staged + number * (3 * size * size) + ys[:, None] * size + xs[None, :]
    tl.store(target, red.to(tl.uint8), visible)
    tl.store(target + size * size, green.to(tl.uint8), visible)
    tl.store(target + 2 * size * size, blue.to(tl.uint8), visible)


@triton.jit(do_not_specialize=["batch", "first_view", "views"])
def recolour(
    staged: tl.tensor,
    grey_sums: tl.tensor,
    crops: tl.tensor,
    batch: int,
    first_view: int,
    views: int,
    size: tl.constexpr,
) -> None:
    """In place. Grid: (crops, blocks of pixels)."""
    number = tl.program_id(0).to(tl.int64)
    crop = crops + (number % batch * views + first_view + number // batch) * _COLUMNS
    places = tl.program_id(1) * COLOUR_BLOCK + tl.arange(0, COLOUR_BLOCK)
    plane, visible = staged + number * (3 * size * size) + places, places < size * size
    red = tl.load(plane, visible, 0).to(tl.float32)
    green = tl.load(plane + size * size, visible, 0).to(tl.float32)
    blue = tl.load(plane + 2 * size * size, visible, 0).to(tl.float32)
    mean = ((tl.load(grey_sums + number) + size * size // 2) // (size * size)).to(tl.float32)
    red, green, blue = _jitter(red, green, blue, crop, mean, 1)
    if tl.load(crop + _GREY) != 0:
        red = _grey(red, green, blue)
        green, blue = red, red
    tl.store(plane, red.to(tl.uint8), visible)
    tl.store(plane + size * size, green.to(tl.uint8), visible)
    tl.store(plane + 2 * size * size, blue.to(tl.uint8), visible)


@triton.jit
def _gaussian(distance: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(distance) <= 4, tl.exp(-0.5 * distance * distance / (sigma * sigma)), 0.0).to(tl.float16)


@triton.jit
def _reflected(places: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.where(places < size, tl.abs(places), 2 * size - 2 - places), 0), size - 1)


@triton.jit(do_not_specialize=["batch", "first_view", "views"])
def finish(
    output: tl.tensor,
    staged: tl.tensor,
    normalisation: tl.tensor,
    crops: tl.tensor,
    batch: int,
    first_view: int,
    views: int,
    size: tl.constexpr,
) -> None:
    """Blur, solarise, and byte × scale + bias. Grid: (crops, channels, tiles)."""
    number, channel = tl.program_id(0).to(tl.int64), tl.program_id(1)
    crop = crops + (number % batch * views + first_view + number // batch) * _COLUMNS
    plane, in_tile, tiles = (3 * number + channel) * (size * size), tl.arange(0, TILE), tl.cdiv(size, TILE)
    top, left = tl.program_id(2) // tiles * TILE, tl.program_id(2) % tiles * TILE
    places = plane + (top + in_tile[:, None]) * size + left + in_tile[None, :]
    visible = (top + in_tile[:, None] < size) & (left + in_tile[None, :] < size)
    sigma = tl.load(crop + _SIGMA).to(tl.float32, bitcast=True)
    if sigma > 0:
        around = tl.arange(0, 2 * TILE) - 4
        source = (
            staged + plane + _reflected(top + around, size)[:, None] * size + _reflected(left + around, size)[None, :]
        )
        tile = tl.load(source, (around[:, None] < TILE + 4) & (around[None, :] < TILE + 4), 0).to(tl.float16)
        total = tl.sum(_gaussian(around, sigma).to(tl.float32))
        rows = tl.dot(_gaussian(around[None, :] - in_tile[:, None], sigma), tile) / total
        levels = tl.floor(
            tl.dot(rows.to(tl.float16), _gaussian(around[:, None] - in_tile[None, :], sigma)) / total + 0.5
        )
    else:
        levels = tl.load(staged + places, visible, 0).to(tl.float32)
    if tl.load(crop + _SOLARIZE) != 0:
        levels = tl.minimum(levels, 255 - levels)
    values = levels * tl.load(normalisation + channel) + tl.load(normalisation + 3 + channel)
    tl.store(output + places, values.to(output.dtype.element_ty), visible)
