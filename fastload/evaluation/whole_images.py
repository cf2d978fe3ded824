"""A whole image as a segmenter reads it: normalised and resized a strip at a time, so that it stays in its own type."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastload.beton import layout, packing
from fastload.beton.pixels import PixelFormat
from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.image_set import ImageSet

Filter = Literal["bilinear", "bicubic"]

_ROWS_AT_ONCE = 256
_RADIUS = {"bilinear": 1, "bicubic": 2}


@dataclass(frozen=True, eq=False)
class WholeImage:
    values: NDArray[Any]  # These are (height, width, bands), in the stored values' units.
    pixels: PixelFormat  # This is the format of `values`.
    view: Recipe  # Only its `bands`, `mean` and `std` count.
    no_data: float = math.nan

    @classmethod
    def stored(cls, images: ImageSet, index: int, view: Recipe) -> Self:
        located = images.locate(np.array([index]))
        values, no_data = images.image.value(located, 0), math.nan
        if located.samples[images.image.field]["mode"][0] == layout.PACKED:
            head = images.image.stored_bytes(located, 0)
            assert head is not None  # `value` has just checked these bytes.
            no_data = float(np.frombuffer(head, packing.HEAD, 1)["no_data"][0])
        return cls(values, images.pixels, view, no_data)

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def rows(self, rows: range, device: torch.device) -> Tensor:
        """(bands, rows, width). A missing value becomes its band's mean, as in the loader."""
        values = self._chosen(rows)
        mean, std = (np.array(each, np.float32) * self.pixels.full_scale for each in (self.view.mean, self.view.std))
        normalised = (np.where(self._is_present(values), values, mean).astype(np.float32) - mean) / std
        return torch.from_numpy(normalised).to(device).movedim(2, 0)

    def is_blank(self, rows: range) -> NDArray[np.bool_]:
        """(rows, width): where none of the model's bands has a value."""
        return np.logical_not(self._is_present(self._chosen(rows)).any(2))

    def _chosen(self, rows: range) -> NDArray[Any]:
        values = self.values[rows.start : rows.stop]
        return values[..., self.pixels.places_of(self.view.bands)] if self.view.bands else values

    def _is_present(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        is_present = values != self.no_data
        is_float = values.dtype.kind == "f"
        return is_present & (np.abs(values, dtype=float) < packing.LARGEST_VALUE) if is_float else is_present


def source_rows(rows: range, height: int, new_height: int, mode: Filter) -> range:
    """The rows of a picture on which those `rows` of its resized copy depend."""
    if height == new_height:
        return rows
    step = height / new_height
    reach = _RADIUS[mode] * max(step, 1)
    first, last = (rows.start + 0.5) * step - reach, (rows.stop - 0.5) * step + reach
    return range(max(math.floor(first), 0), min(math.ceil(last), height))


def resized_rows(
    read: Callable[[range], Tensor], rows: range, size: tuple[int, int], new_size: tuple[int, int], mode: Filter
) -> Tensor:
    """Some rows of what `F.interpolate` with antialiasing makes of a picture, of which `read` gives any rows."""
    if size == new_size:
        return read(rows)
    needed, step = source_rows(rows, size[0], new_size[0], mode), size[0] / new_size[0]
    centres, new_centres = (torch.arange(each.start, each.stop, dtype=torch.float64) + 0.5 for each in (needed, rows))
    distances = (new_centres[:, None] * step - centres).abs() / max(step, 1)
    weights = (1 - distances).clamp(min=0) if mode == "bilinear" else _cubic(distances)
    weights = weights / weights.sum(1, keepdim=True)
    result: Any = 0
    for start in range(0, len(needed), _ROWS_AT_ONCE):
        chunk = read(needed[start : start + _ROWS_AT_ONCE])
        result = result + weights[:, start : start + _ROWS_AT_ONCE].to(chunk) @ chunk
    return F.interpolate(result[None], (len(rows), new_size[1]), mode=mode, antialias=True)[0]


def _cubic(distances: Tensor) -> Tensor:
    """Keys' kernel with a = −0.5, which Pillow and the loader use too."""
    near, far = (1.5 * distances - 2.5) * distances**2 + 1, -0.5 * (distances - 1) * (distances - 2) ** 2
    return torch.where(distances < 1, near, far * (distances < 2))
