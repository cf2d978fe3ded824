"""The steps that change the levels of native bands, as parts of the kernel in `steps.py`."""

import triton
import triton.language as tl

from fastload.loader.augment import plan
from fastload.loader.gpu.kernels import STEP_BLOCK as BLOCK
from fastload.loader.gpu.kernels import load_float, noise_level

_BRIGHTNESS, _CONTRAST, _SATURATION = map(tl.constexpr, (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION))
_SOLARIZE, _BAND_JITTER, _BAND_DROP = map(tl.constexpr, (plan.SOLARIZE, plan.BAND_JITTER, plan.BAND_DROP))


@triton.jit
def change_bands(
    planes: tl.tensor, kind: tl.tensor, values: tl.tensor, bands: tl.constexpr, count: tl.constexpr
) -> None:
    """It does nothing for a step of another kind."""
    if kind == _SATURATION:
        _blend_with_grey(planes, load_float(values), bands, count)
    elif kind != 0:
        for band in range(bands):
            _change_levels(planes + band * count, kind, values, band, bands, count)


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
