"""A mask's pixel as one whole number, its *value*, whether the file holds an index, a grey or a colour.

A grey colour has the value of its level, so it does not matter whether a program saved greys in one channel or three.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.mask_format import Colour
from fastload.converters.errors import BadImageError
from fastload.wording import counted

FIRST_COLOUR = 1 << 24  # Any other colour is this plus 0xRRGGBB.
TRANSPARENT, NOT_A_NUMBER = 2 * FIRST_COLOUR, 2 * FIRST_COLOUR + 1
_WORDS = {"transparent": TRANSPARENT, "nan": NOT_A_NUMBER}

Values = NDArray[np.integer[Any]]


def of_pixels(pixels: NDArray[Any]) -> Values:
    """From (height, width), or with grey or RGB and any alpha after those, to (height, width)."""
    if pixels.ndim == 2 or pixels.shape[2] == 1:
        return _whole_numbers(pixels.reshape(pixels.shape[:2]))
    if pixels.dtype != np.uint8 or pixels.shape[2] > 4:
        raise BadImageError(
            f"it has {counted(pixels.shape[2], 'band')} of {pixels.dtype}; save it as one band of classes"
        )
    values = pixels[..., 0].astype(np.int32)
    if pixels.shape[2] >= 3:
        red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
        values = np.where((red == green) & (red == blue), red, FIRST_COLOUR | red << 16 | green << 8 | blue)
    if pixels.shape[2] != 3:
        alpha = pixels[..., -1]
        if ((alpha != 0) & (alpha != 255)).any():
            raise BadImageError("it is partly transparent, so its classes blend; save it without smoothing")
        values[alpha == 0] = TRANSPARENT
    return values


def of_colour(colour: Colour) -> int:
    return int(of_pixels(np.array([[colour]], np.uint8))[0, 0])


def is_colour(value: int) -> bool:
    return FIRST_COLOUR <= value <= TRANSPARENT


def as_colour(value: int) -> Colour:
    """`value` must be that of a colour or a grey."""
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if is_colour(value) else (value, value, value)


def spelled(value: int, is_grey_a_colour: bool = False) -> str:
    if word := next((word for word, own in _WORDS.items() if own == value), None):
        return word
    is_hexadecimal = is_colour(value) or (is_grey_a_colour and 0 <= value <= 255)
    return f"#{bytes(as_colour(value)).hex()}" if is_hexadecimal else str(value)


def parsed(text: str) -> int | None:
    """Reverses `spelled`. It gives None for any other text."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
        return of_colour((red, green, blue))
    return int(found[1]) if (found := re.fullmatch(r"([-+]?\d{1,7})(\.0*)?", text)) else _WORDS.get(text.lower())


def resized(values: NDArray[Any], width: int, height: int) -> NDArray[Any]:
    """Each new pixel gets the value under its middle."""
    if values.shape[:2] == (height, width):
        return values
    sides = zip(values.shape[:2], (height, width), strict=True)
    return values[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides))]


def runs_of(values: Values) -> tuple[Values, NDArray[np.intp]]:
    """Gives the value and the length of each run. Masks are flat, so working on runs is far cheaper than on pixels."""
    flat = values.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=len(flat))


def _whole_numbers(plane: NDArray[Any]) -> Values:
    if plane.dtype == np.bool_:  # Programs that shrink PNGs save those of 0 and 255 with one bit.
        return np.where(plane, np.uint8(255), np.uint8(0))
    if plane.dtype.kind in "iu" and plane.itemsize <= 2:
        return plane
    # Wide types mark what is missing by NaN, or by a number near their limits.
    is_number = np.abs(plane.astype(np.float64)) < FIRST_COLOUR
    values = np.where(is_number, plane, 0).astype(np.int32)
    if (is_number & (values != plane)).any():
        raise BadImageError("it holds fractions, and a class is a whole number")
    return np.where(is_number, values, np.int32(NOT_A_NUMBER))
