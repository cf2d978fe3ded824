"""Which slices of a volume are taken, and how each is turned so that it shows the patient as radiologists expect.

Space is DICOM's: x runs to the patient's left, y to the back, and z to the head. Nothing here depends on the order or
the direction in which a file stores its axes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastload.converters.encode.rasters.resampling import Resampled
from fastload.converters.errors import BadImageError
from fastload.converters.raster import Raster, require_within_limits

MOST_VOLUME_BYTES = 2 << 30
_X, _Y, _Z = range(3)
# For slices across each axis, these axes run down and to the right in the picture.
_DOWN_AND_RIGHT = {_X: (_Z, _Y), _Y: (_Z, _X), _Z: (_Y, _X)}
# Each is a little above a round ratio, so that a header's rounding cannot decide for voxels such as 1 × 1 × 1.5 mm.
_THICK_SLICES, _THIN_SLAB, _NOT_SQUARE = 1.51, 3.03, 1.011
_MOST_STRETCH = 100
_DIGITS = 4  # Formats round directions and spacings differently beyond this many digits.


class Slice(NamedTuple):
    volume: int | None  # It is None if the file or the series has only one volume.
    number: int
    image: Raster | str  # A text says why it cannot be read.


def evenly_spaced(count: int, wanted: int | None) -> list[int]:
    """Gives the middle of each of `wanted` equal parts. If that is None, it gives all."""
    parts = min(wanted or count, count)
    return [(2 * part + 1) * count // (2 * parts) for part in range(parts)]


def chosen_volumes(count: int, depth: int, wanted: int | None) -> list[int]:
    """A film of one plane has no slices to choose among, so its times are chosen in their place."""
    return evenly_spaced(count, wanted if depth == 1 else None)


def with_square_pixels(raster: Raster, pixel_height: float, pixel_width: float) -> Raster:
    """Stretches the coarser direction, so that no detail is lost."""
    stretch = round(max(pixel_height, pixel_width) / min(pixel_height, pixel_width), _DIGITS)
    if stretch < _NOT_SQUARE:
        return raster
    if stretch > _MOST_STRETCH:
        raise BadImageError(f"its header gives pixels of {pixel_width:g} × {pixel_height:g}, which cannot be right")
    width, height = raster.width, raster.height
    width, height = (width, round(height * stretch)) if pixel_height > pixel_width else (round(width * stretch), height)
    require_within_limits(width, height, len(raster.bands), raster.values.itemsize)
    return Resampled(raster, width, height).rows(0, height)


class View(NamedTuple):
    """How to cut an array of three axes. The tuples have an entry for each of those axes."""

    across: int  # Each slice is one index along this axis of the array.
    nearest: tuple[int, ...]  # These are the axes of space that they run along most closely.
    is_backwards: tuple[bool, ...]
    spacings: tuple[float, ...]

    @classmethod
    def of(cls, shape: Sequence[int], steps: NDArray[np.float64]) -> Self:
        """Each row of `steps` leads from a voxel to the next along one axis of the array."""
        spacings = np.linalg.norm(steps, axis=1)
        directions = (steps / spacings[:, None]).round(_DIGITS)

        def closeness(nearest: tuple[int, ...]) -> tuple[float, list[list[float]]]:
            # At exactly 45° the sums are equal, and the directions themselves decide.
            in_space = directions[np.argsort(nearest)]
            forwards = in_space * np.sign(in_space.diagonal())[:, None]
            return round(float(forwards.trace()), _DIGITS), forwards.tolist()

        nearest = max(permutations(range(3)), key=closeness)
        is_backwards = tuple(bool(steps[axis, nearest[axis]] < 0) for axis in range(3))
        across = _axis_to_cut(shape, spacings, nearest.index(_Z))
        return cls(across, nearest, is_backwards, tuple(spacings.tolist()))

    @property
    def plane(self) -> int:
        """This is the axis of space that the slices lie across."""
        return self.nearest[self.across]

    def chosen(self, count: int, wanted: int | None) -> list[tuple[int, int]]:
        """Gives each slice's number, which rises towards the head, the back or the left, and its index in the array."""
        is_backwards = self.is_backwards[self.across]
        return [(number, count - 1 - number if is_backwards else number) for number in evenly_spaced(count, wanted)]

    def upright(self, raster: Raster) -> Raster:
        """`raster` has the array's other two axes, in their order."""
        down, right = (self.nearest.index(axis) for axis in _DOWN_AND_RIGHT[self.plane])
        values = raster.values if down < right else raster.values.swapaxes(0, 1)
        # The head is at the top, so z alone runs against the picture.
        if self.is_backwards[down] != (self.nearest[down] == _Z):
            values = values[::-1]
        if self.is_backwards[right]:
            values = values[:, ::-1]
        return with_square_pixels(replace(raster, values=values), self.spacings[down], self.spacings[right])


def _axis_to_cut(shape: Sequence[int], spacings: NDArray[np.float64], axial: int) -> int:
    """Slices are axial, unless the scan was made for another plane, so that axial ones would be narrow or blurred."""
    if min(shape) == 1:
        return axial if shape[axial] == 1 else list(shape).index(1)
    lengths = spacings * shape
    if np.median(lengths) > _THIN_SLAB * lengths.min():
        return int(lengths.argmin())
    return int(spacings.argmax()) if spacings.max() > _THICK_SLICES * np.median(spacings) else axial


def spans_space(steps: NDArray[np.float64]) -> bool:
    """Whether these are three real directions, and none lies nearly in the plane of the others."""
    return bool(abs(np.linalg.det(steps)) > 0.1 * math.prod(np.linalg.norm(steps, axis=1)))
