"""Whether 8-bit RGB can hold an image. This is what `--pixels auto` goes by."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.converters.errors import BadImageError
from fastload.converters.raster import ALPHA, Content, Raster, are_colours
from fastload.wording import counted, option

_VALUES_AT_ONCE = 1 << 15  # So many stay in the processor's cache.


class MisfitError(BadImageError):
    """The image is sound, but the data set's pixel format cannot hold all of it."""


class UnforeseenImageError(Exception):
    """A misfit where the user has allowed no loss. It ends the attempt, where any other bad image is skipped."""

    def __init__(self, name: str, reason: str, is_native: bool) -> None:
        super().__init__(f"{name} does not fit the pixel format, since {reason}.")
        leave_out = f"{option('pixels', 'native')} to leave such images out"
        reduce = f"{option('pixels', 'rgb8')} to reduce such images to 8-bit RGB"
        self.name, self.fix = name, leave_out if is_native else reduce


def lost_in_rgb8(content: Content, raster: Raster | None) -> str | None:
    """Says why 8-bit RGB cannot hold it, or gives None. `raster` is what `reading.read` makes of the content."""
    if raster is None:
        return _lost_of_array(np.atleast_3d(content)) if isinstance(content, np.ndarray) else None
    colours = [name for name in raster.bands if name != ALPHA]
    if not raster.is_shallow or raster.full_range is None:
        return f"it is {raster.kind}"
    if raster.pages_left_out:
        return "it has further pages or frames"
    if len(colours) > 1 and not are_colours(colours):
        return f"it has the {counted(len(raster.bands), 'band')} {', '.join(raster.bands)}"
    # GDAL and tifffile mark any fourth band of bytes as alpha. A mask has two levels, and infrared has many.
    if ALPHA in raster.bands and not raster.is_premultiplied:
        place = raster.bands.index(ALPHA)
        alpha = raster.values[..., place][raster.is_present()[..., place]]
        if ((alpha != 0) & (alpha != raster.full_range[1])).any():
            return "it has a further band, which may be data though it is marked as transparency"
    return None


def holds_bytes(array: NDArray[Any]) -> bool:
    """Whether these floats are bytes ÷ 255, as torchvision's ToTensor gives them."""
    rounding = max(1e-3, 255 * float(np.finfo(array.dtype).eps))
    values = array.ravel("K")
    for start in range(0, values.size, _VALUES_AT_ONCE):
        levels = np.multiply(values[start : start + _VALUES_AT_ONCE], 255, dtype=np.float32)
        levels -= np.rint(levels.clip(0, 255))
        if not -rounding <= levels.min() <= levels.max() <= rounding:
            return False
    return True


def _lost_of_array(array: NDArray[Any]) -> str | None:
    if array.dtype.kind == "f" and not holds_bytes(array):
        return f"it is {array.dtype.name}"
    # Nothing says that an array's last band is alpha, as it is in a picture.
    if array.shape[2] == 2 or (array.shape[2] == 4 and array[..., 3].min() < (1 if array.dtype.kind in "bf" else 255)):
        return f"it has {counted(array.shape[2], 'band')}"
    return None
