"""The Triton kernels for native images, whose planes are float32 from start to end. They follow those for bytes."""

import triton
import triton.language as tl

from fastload.loader.augment import plan
from fastload.loader.gpu.kernels import (
    FIRST_STEP,
    STEP_COLUMNS,
    TILE,
    VARYING,
    axis,
    crop_at,
    is_bilinear,
    load_float,
    noise_level,
    tap_weights,
    tile_at,
    tile_places,
)
from fastload.loader.gpu.steps import BLOCK, blur, copy, warped

_BRIGHTNESS, _CONTRAST, _SATURATION = map(tl.constexpr, (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION))
_SOLARIZE, _BLUR, _WARP = map(tl.constexpr, (plan.SOLARIZE, plan.BLUR, plan.WARP))
_BAND_JITTER, _BAND_DROP = map(tl.constexpr, (plan.BAND_JITTER, plan.BAND_DROP))


@triton.jit(do_not_specialize=VARYING)
def resize(
    staged: tl.tensor,
    crops: tl.tensor,
    pictures: tl.tensor,
    bands: tl.constexpr,
    batch: int,
    first_crop: int,
    crops_per_sample: int,
    steps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Grid: (pictures × bands, the view's crops, tiles). A picture is its address, width, height and batch row."""
    picture, band = pictures + 4 * (tl.program_id(0) // bands), tl.program_id(0) % bands
    pitch, row = tl.load(picture + 1), tl.load(picture + 3)
    plane = tl.load(picture).to(tl.pointer_type(tl.float32)) + band * pitch * tl.load(picture + 2)
    crop = crop_at(crops, row * crops_per_sample + first_crop + tl.program_id(1), steps)
    ys, xs = tile_at(crop, tl.program_id(2))
    x_centres, x_stretch, left, right = axis(crop, xs, 1)
    y_centres, y_stretch, top, bottom = axis(crop + 1, ys, 1)
    bilinear = is_bilinear(crop)

    # The tensor cores' own formats would keep only ten bits, so the products are in full precision.
    total, x_sums = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE,), tl.float32)
    for x in range(left, right, TILE):
        columns = x + tl.arange(0, TILE)
        mixed, y_sums = tl.zeros_like(total), tl.zeros_like(x_sums)
        for y in range(top, bottom, TILE):
            rows = y + tl.arange(0, TILE)
            y_weights = tap_weights(
                rows[None, :] + 0.5 - y_centres[:, None], y_stretch, rows[None, :] < bottom, bilinear
            )
            y_sums += tl.sum(y_weights, 1)
            inside = (rows[:, None] < bottom) & (columns[None, :] < right)
            levels = tl.load(plane + rows[:, None] * pitch + columns[None, :], inside, 0.0)
            mixed = tl.dot(y_weights, levels, mixed, input_precision="ieee")
        x_weights = tap_weights(
            columns[:, None] + 0.5 - x_centres[None, :], x_stretch, columns[:, None] < right, bilinear
        )
        x_sums += tl.sum(x_weights, 0)
        total = tl.dot(mixed / y_sums[:, None], x_weights, total, input_precision="ieee")
    places, visible = tile_places(crop, ys, xs, width)
    target = staged + ((tl.program_id(1) * batch + row) * bands + band) * (height * width)
    tl.store(target + places, total / x_sums[None, :], visible)


@triton.jit(do_not_specialize=VARYING)
def apply_steps(
    staged: tl.tensor,
    spares: tl.tensor,
    crops: tl.tensor,
    means: tl.tensor,
    kinds: tl.constexpr,
    bands: tl.constexpr,
    batch: int,
    first_crop: int,
    crops_per_sample: int,
    steps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Grid: (crops,). Each crop has one spare plane. `means` has each band's mean as a level."""
    number = tl.program_id(0).to(tl.int64)
    crop = crop_at(crops, number % batch * crops_per_sample + first_crop + number // batch, steps)
    planes, spare = staged + number * (bands * height * width), spares + number * (height * width)
    for place in range(steps):
        step = crop + FIRST_STEP + STEP_COLUMNS * place
        kind = tl.load(step)
        if kind == _SATURATION:
            _blend_with_grey(planes, load_float(step + 1), bands, height * width)
        elif kind != 0:
            for band in range(bands):
                plane = planes + band * (height * width)
                _change_levels(plane, kind, step + 1, band, bands, height * width)
                # Each outer test is settled when the kernel is compiled.
                if kinds[_BLUR]:  # noqa: SIM102
                    if kind == _BLUR:
                        blur(spare, plane, load_float(step + 1), True, 1, height, width)
                        blur(plane, spare, load_float(step + 1), False, 1, height, width)
                if kinds[_WARP]:  # noqa: SIM102
                    if kind == _WARP:
                        copy(spare, plane, height * width)
                        _warp(plane, spare, step + 1, tl.load(means + band), height, width)
        tl.debug_barrier()


@triton.jit
def _mean(plane: tl.tensor, count: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        totals += tl.load(plane + places, places < count, 0.0)
    return tl.sum(totals) / count


@triton.jit
def _change_levels(
    plane: tl.tensor, kind: tl.tensor, values: tl.tensor, band: tl.tensor, bands: tl.constexpr, count: tl.constexpr
) -> None:
    """The steps that change each value of one band by itself."""
    amount = load_float(values)
    brightness, contrast = tl.where(kind == _BRIGHTNESS, amount, 1.0), tl.where(kind == _CONTRAST, amount, 1.0)
    if kind == _BAND_JITTER:
        first = kind * 0 + 2 * band
        brightness = 1 + load_float(values + 1) * (noise_level(amount.to(tl.int32), first) / 127.5 - 1)
        contrast = 1 + load_float(values + 2) * (noise_level(amount.to(tl.int32), first + 1) / 127.5 - 1)
    if bands > 1:
        brightness = tl.where((kind == _BAND_DROP) & (amount.to(tl.int32) % bands == band), 0.0, brightness)
    addend = 0.0 * amount
    if contrast != 1:
        addend = brightness * (1 - contrast) * _mean(plane, count)
        tl.debug_barrier()
    if (brightness != 1) | (contrast != 1) | (kind == _SOLARIZE):
        for start in range(0, count, BLOCK):
            places = start + tl.arange(0, BLOCK)
            levels = tl.load(plane + places, places < count, 0.0) * (brightness * contrast) + addend
            levels = tl.where((kind == _SOLARIZE) & (levels >= amount / 255), 1 - levels, levels)
            tl.store(plane + places, levels, places < count)


@triton.jit
def _blend_with_grey(planes: tl.tensor, factor: tl.tensor, bands: tl.constexpr, count: tl.constexpr) -> None:
    for start in range(0, count, BLOCK):
        places, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for band in range(bands):
            total += tl.load(planes + band * count + places, places < count, 0.0)
        for band in range(bands):
            levels = tl.load(planes + band * count + places, places < count, 0.0)
            tl.store(planes + band * count + places, levels * factor + total * ((1 - factor) / bands), places < count)


@triton.jit
def _warp(
    target: tl.tensor, source: tl.tensor, matrix: tl.tensor, fill: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> None:
    for start in range(0, height * width, BLOCK):
        places = start + tl.arange(0, BLOCK)
        total, inside = warped(source, matrix, places, 1, height, width)
        tl.store(target + places, tl.where(inside, total, fill), places < height * width)
    tl.debug_barrier()
