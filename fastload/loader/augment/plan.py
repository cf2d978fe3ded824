"""The plan: every random choice of the augmentation, as a small table that any renderer can carry out.

It has a row for each sample and a column for each crop. A crop is a geometry and a list of steps.
"""

import functools
from typing import Any

import numpy as np

from fastload.jit import inlined

# The box is cut out and resized. Of that, the window of width × height at the offset is kept. It is flipped, and then
# transposed. The box's edges are whole numbers, except in a second picture of another scale. The filter is
# antialiased, and bicubic unless `bilinear` is set.
GEOMETRY = np.dtype(
    [(name, "f4") for name in ("left", "top", "right", "bottom")]
    + [(name, "f4") for name in ("resized_width", "resized_height", "offset_x", "offset_y")]
    + [(name, "i4") for name in ("width", "height", "flip_x", "flip_y", "transpose", "bilinear")]
)
STEP = np.dtype([("kind", "i4"), ("values", "f4", 7)])
GEOMETRY_BYTES, STEP_BYTES = GEOMETRY.itemsize, STEP.itemsize

# These are the kinds of step, with the values that each one takes.
NOTHING = 0
BRIGHTNESS, CONTRAST, SATURATION = 1, 2, 3  # A factor, where 1 changes nothing.
HUE = 4  # A whole shift, where 255 is a full turn.
STAINS = 5  # Three addends and three factors, for haematoxylin, eosin and DAB.
SOLARIZE = 6  # The level from which levels are inverted.
SOLARIZE_ADD = 7  # What is added to the levels below 128.
POSTERIZE = 8  # How many of each level's upper bits are kept. The kinds up to here change each pixel by itself.
AUTOCONTRAST, EQUALIZE = 9, 10  # None.
BLUR = 11  # The Gaussian's deviation.
SHARPNESS = 12  # A factor, where 1 changes nothing.
WARP = 13  # The 2 × 3 matrix from a place in the result to its source, and the colour outside as r + 256 g + 65536 b.
ERASE = 14  # Left, top, right and bottom, and the noise's seed, or 0 for the mean colour. Only erasing may follow it.
# These two are only for native images.
BAND_JITTER = 15  # A seed for `noise_level`, which gives each band its factors, and how far those reach from 1.
BAND_DROP = 16  # A whole number. Its remainder by the number of bands is the band.
KINDS = 17

BLUR_RADIUS = 4
NOISE_LEVELS = 256  # Erasing draws from this many equally likely values of a normal distribution.
NOISE_FACTORS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)

# Ruifrok and Johnston (2001) measured the optical densities of the stains. Each row here gives one colour's density.
DENSITY_OF_STAINS = ((0.65, 0.07, 0.27), (0.70, 0.99, 0.57), (0.29, 0.11, 0.78))
STAINS_OF_DENSITY = tuple(map(tuple, np.linalg.inv(DENSITY_OF_STAINS).tolist()))
DARKEST = 1e-6  # Black counts as this share of white, so that its logarithm is finite.


@functools.cache
def crop_type(steps: int) -> np.dtype[Any]:
    return np.dtype([*GEOMETRY.descr, ("steps", STEP, (steps,))])


@inlined
def noise_level(seed: int, place: int) -> int:
    """A hash in 32 bits, which a GPU computes as quickly."""
    bits = (place * NOISE_FACTORS[0] ^ seed * NOISE_FACTORS[1]) & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * NOISE_FACTORS[1] & 0xFFFFFFFF
    return ((bits ^ bits >> 13) * NOISE_FACTORS[2] & 0xFFFFFFFF) >> 24
