"""An image's values as its own field's library reads them, and the limits on its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.beton import layout, packing
from fastload.beton.pixels import COLOURS, MOST_BANDS, Range, numbered_bands
from fastload.converters.errors import BadImageError
from fastload.wording import counted, option

ALPHA, EIGHT_BITS = "alpha", "8-bit"
CALIBRATED = "calibrated"  # This is the kind of values that a scale and an offset have brought into their unit.
_MOST_DECODED_BYTES = 4 << 30
_TURNS = Image.Transpose
SWAPS_SIDES = (_TURNS.TRANSPOSE, _TURNS.ROTATE_90, _TURNS.ROTATE_270, _TURNS.TRANSVERSE)
# For each orientation of EXIF and TIFF, this turn brings the image upright.
UPRIGHT = {
    2: _TURNS.FLIP_LEFT_RIGHT,
    3: _TURNS.ROTATE_180,
    4: _TURNS.FLIP_TOP_BOTTOM,
    5: _TURNS.TRANSPOSE,
    6: _TURNS.ROTATE_270,
    7: _TURNS.TRANSVERSE,
    8: _TURNS.ROTATE_90,
}


@dataclass(frozen=True)
class Raster:
    """Higher values are brighter, and the first row is the top one."""

    values: NDArray[Any]  # (height, width, bands)
    bands: tuple[str, ...]
    kind: str  # Such as "12-bit". Images of one kind are taken to be on one scale.
    full_range: Range | None  # This is from black to white, where the type says so.
    no_data: float = math.nan
    pages_left_out: int = 0
    profile: bytes | None = None  # This is an ICC colour profile.
    is_premultiplied: bool = False

    @classmethod
    def of(cls, values: NDArray[Any], bands: tuple[str, ...] = (), bits: int = 0, **others: Any) -> Self:
        """`bits` is given where the values use fewer than their type has."""
        values = np.atleast_3d(values)
        if values.dtype.kind not in "buif":
            raise BadImageError(f"its values are {values.dtype.name}, and only real numbers can be kept")
        bits = 1 if values.dtype.kind == "b" else bits or 8 * values.itemsize
        values = values.astype(_storable_type(values), copy=False)
        if values.dtype.kind == "f":
            kind, full_range = "float", (0.0, 1.0)
        elif values.dtype.kind == "i":
            kind, full_range = f"signed {bits}-bit", None
        else:
            kind, full_range = f"{bits}-bit", (0.0, 2.0**bits - 1)
        return cls(values, bands or numbered_bands(values.shape[2]), kind, full_range, **others)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def height(self) -> int:
        return self.values.shape[0]

    @property
    def is_shallow(self) -> bool:
        """Whether its values have at most 8 bits, even if marking the missing ones took a wider type."""
        return self.values.itemsize == 1 or self.kind.split()[-1] == EIGHT_BITS

    def rows(self, top: int, bottom: int) -> "Raster":
        return replace(self, values=self.values[top:bottom])

    def missing_at(self, is_missing: NDArray[np.bool_]) -> "Raster":
        """Marks just those values as missing, by a no-data value that none of the others has.

        8-bit RGB is stored without such a value, so there they become black.
        """
        values, is_missing = self.values, np.broadcast_to(is_missing, self.values.shape)
        if not is_missing.any():
            return replace(self, no_data=math.nan) if (values == self.no_data).any() else self
        if values.dtype == np.uint8 and are_colours(self.bands):
            return replace(self, values=np.where(is_missing, np.uint8(0), values), no_data=math.nan)
        element, no_data = _unused_value(values[~is_missing], self.no_data)
        return replace(self, values=np.where(is_missing, np.array(no_data, element), values), no_data=no_data)

    def is_present(self) -> NDArray[np.bool_]:
        """For each value, whether it is data."""
        present = np.ones(self.values.shape, bool) if math.isnan(self.no_data) else self.values != self.no_data
        return present & (np.abs(self.values) < packing.LARGEST_VALUE) if self.values.dtype.kind == "f" else present


class FinishedJpeg(bytes):
    """A JPEG that this conversion has made at the wanted size and quality. It is stored as it is, without a check."""

    width: int
    height: int
    digest: bytes  # This is the hash of what it was made from.

    def __new__(cls, content: bytes, width: int, height: int, digest: bytes) -> Self:
        jpeg = super().__new__(cls, content)
        jpeg.width, jpeg.height, jpeg.digest = width, height, digest
        return jpeg


Content = bytes | Image.Image | NDArray[Any] | Raster  # An array is (height, width) or (height, width, bands).


class Scene(Protocol):
    """An image that can be read a few rows at a time. A Raster is one too."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    def rows(self, top: int, bottom: int) -> Raster: ...


def picture_bands(count: int) -> tuple[str, ...]:
    """Names the bands of an ordinary picture: grey or RGB, with or without alpha.

    Other counts of bands are only numbered.
    """
    return {2: ("1", ALPHA), 3: COLOURS, 4: (*COLOURS, ALPHA)}.get(count) or numbered_bands(count)


def are_colours(bands: Sequence[str]) -> bool:
    return tuple(name.lower() for name in bands) == COLOURS


def turned(values: NDArray[Any], turn: Image.Transpose | None) -> NDArray[Any]:
    if turn in SWAPS_SIDES:
        values = values.swapaxes(0, 1)
    if turn in (_TURNS.FLIP_LEFT_RIGHT, _TURNS.ROTATE_180, _TURNS.ROTATE_270, _TURNS.TRANSVERSE):
        values = values[:, ::-1]
    if turn in (_TURNS.FLIP_TOP_BOTTOM, _TURNS.ROTATE_180, _TURNS.ROTATE_90, _TURNS.TRANSVERSE):
        values = values[::-1]
    return values


def require_within_limits(width: int, height: int, bands: int = 1, item_bytes: int = 1) -> None:
    """Refuses an image that is too large. It is called before decoding, with the sizes from the header."""
    if bands > MOST_BANDS:
        raise BadImageError(f"it has {counted(bands, 'band or page', 'bands or pages')}, and the limit is {MOST_BANDS}")
    if width * height > layout.MAX_PIXELS:
        limit = f"{layout.MAX_PIXELS // 10**6} megapixels"
        raise BadImageError(f"{width}×{height} is above the limit of {limit}; cut it up with {option('tile')}")
    if width * height * bands * item_bytes > _MOST_DECODED_BYTES:
        limit = f"{_MOST_DECODED_BYTES >> 30} GiB decoded"
        raise BadImageError(f"{width}×{height}×{bands} is above the limit of {limit}; cut it up with {option('tile')}")


def _storable_type(values: NDArray[Any]) -> str:
    """Chooses a type that a beton can store, and that holds all the values exactly."""
    name = {"bool": "uint8", "float16": "float32"}.get(values.dtype.name, values.dtype.name)
    if name in packing.ELEMENTS:
        return name
    for narrower in ("float64",) if values.dtype.kind == "f" else ("int32", "uint32"):
        if np.array_equal(values.astype(narrower), values, equal_nan=True):
            return narrower
    raise BadImageError(f"its {name} values do not fit in {narrower}")


def _unused_value(values: NDArray[Any], preferred: float) -> tuple[np.dtype[Any], float]:
    """Finds a value that is not among these, and its type, which is theirs unless they use all that it holds."""
    if not math.isnan(preferred) and not (values == preferred).any():
        return values.dtype, preferred
    if values.dtype.kind == "f":
        return values.dtype, math.nan
    limits = np.iinfo(values.dtype)
    if values.max(initial=limits.min) < limits.max:
        return values.dtype, float(limits.max)
    used = np.concatenate([[limits.min - 1], np.unique(values).astype(np.int64)])
    if (before_gaps := used[:-1][np.diff(used) > 1]).size:
        return values.dtype, float(before_gaps[0] + 1)
    return np.dtype(f"i{2 * values.itemsize}"), float(limits.min - 1)
