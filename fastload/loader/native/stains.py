"""Stain jitter, in place: to haematoxylin, eosin and DAB and back, as scikit-image converts."""

from typing import Any

import numpy as np

from fastload.jit import inlined, routine
from fastload.loader.augment.plan import DARKEST, DENSITY_OF_STAINS, STAINS_OF_DENSITY, STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, planes_of
from fastload.loader.native.memory import record

# A level's optical density is 0 for white and 1 for black.
_DENSITIES = (np.log(np.maximum(np.arange(256) / 255, DARKEST)) / np.log(DARKEST)).astype(np.float32)
_HALVINGS = float(-np.log2(DARKEST))


@routine
def shift_stains(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), values = planes_of(canvas), step["values"]
    for x in range(planes, planes + count, simd.LANES):
        red, green, blue = _density(x), _density(x + plane_pitch), _density(x + 2 * plane_pitch)
        first = simd.maximum(_mix(red, green, blue, STAINS_OF_DENSITY[0]), 0) * values[3] + values[0]
        second = simd.maximum(_mix(red, green, blue, STAINS_OF_DENSITY[1]), 0) * values[4] + values[1]
        third = simd.maximum(_mix(red, green, blue, STAINS_OF_DENSITY[2]), 0) * values[5] + values[2]
        simd.store_as_bytes(x, _level(_mix(first, second, third, DENSITY_OF_STAINS[0])))
        simd.store_as_bytes(x + plane_pitch, _level(_mix(first, second, third, DENSITY_OF_STAINS[1])))
        simd.store_as_bytes(x + 2 * plane_pitch, _level(_mix(first, second, third, DENSITY_OF_STAINS[2])))
    return 0


@inlined
def _density(address: int) -> Any:
    return simd.as_floats(simd.gather(_DENSITIES.ctypes.data, simd.load_widened(address) * 4))


@inlined
def _mix(first: Any, second: Any, third: Any, weights: Any) -> Any:
    return first * weights[0] + second * weights[1] + third * weights[2]


@inlined
def _level(density: Any) -> Any:
    """255 × 2^−halvings. The whole halvings make a float's exponent, and Taylor's series gives the rest."""
    halvings = simd.minimum(simd.maximum(density * _HALVINGS, 0), 16)
    whole = simd.to_ints(halvings + 0.5)
    x = (simd.to_floats(whole) - halvings) * np.log(2)
    rest = (((x * (1 / 24) + 1 / 6) * x + 0.5) * x + 1) * x + 1
    return simd.to_ints(simd.as_floats(127 - whole << 23) * rest * 255 + 0.5)
