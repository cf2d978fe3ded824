"""What the further fields of a sample need beyond FFCV's types: the bytes of a mask, and a field's scale."""

import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SIDES = struct.Struct("<HH")
Sizes = tuple[NDArray[Any], NDArray[Any]]  # These are the widths and the heights of all samples.


class Mask(NamedTuple):
    """A mask is stored in a bytes field, and the catalog says this of it."""

    element: str  # This is a NumPy type, such as "|u1".
    channels: int
    scale: tuple[float, float] | None = None  # This is what `common_scale` gives.
    most_bytes: int = 0  # No mask is larger once it is unpacked.


def pack_mask(values: NDArray[Any]) -> bytes:
    return _SIDES.pack(*values.shape[:2]) + zlib.compress(values.tobytes(), 3)


def unpack_mask(stored: bytes, mask: Mask) -> NDArray[Any]:
    """(height, width), or with channels after those. Raises ValueError if it is damaged."""
    try:
        values = zlib.decompressobj().decompress(stored[_SIDES.size :], mask.most_bytes + 1)
        shape = _SIDES.unpack_from(stored) + ((mask.channels,) if mask.channels > 1 else ())
    except (zlib.error, struct.error) as error:
        raise ValueError(f"its mask does not unpack ({error})") from None
    return np.frombuffer(bytearray(values), mask.element).reshape(shape)


def common_scale(images: Sizes, field: Sizes) -> tuple[float, float] | None:
    """A field's width and height ÷ the image's, or None if they differ between samples by more than rounding."""
    across, down = (
        _common_ratio(own.astype(float), base.astype(float)) for own, base in zip(field, images, strict=True)
    )
    return (across, down) if across and down else None


def _common_ratio(own: NDArray[Any], base: NDArray[Any]) -> float | None:
    typical = float(np.median(own / base)) if len(own) else 1.0
    whole = float(round(typical)) if typical >= 1 else 1 / round(1 / typical)
    # A small image is often made by dividing the large one's sides and rounding them down.
    return next((ratio for ratio in (whole, typical) if (np.abs(own - ratio * base) < max(ratio, 1)).all()), None)
