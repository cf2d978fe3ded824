"""What an image's values are. It travels from the converter through the loader to the exported model.

There are two kinds, `Rgb8` and `Bands`, and `PixelFormat.of` alone chooses between them. Code that needs torch or numba
cannot live here, so it looks up its implementation by the format's class.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from statistics import median
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from fastload.beton import layout, packing
from fastload.errors import UsageError, suggestion
from fastload.terminal import warn
from fastload.wording import option

MOST_BANDS = 64
COLOURS = ("red", "green", "blue")
Range = tuple[float, float]

_SENTINEL_2_BANDS = 13
# Data of two types may be on one scale, as CT scans with and without a fractional slope are. Deviations that differ by
# more than this factor show that it is not.
_MOST_DEVIATION_RATIO = 4
_FAR_IN_DEVIATIONS = 10


class PixelFormat(BaseModel):
    """Ranges, means and deviations are in the stored values' units."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    bands: tuple[str, ...] = Field(default=COLOURS, min_length=1, max_length=MOST_BANDS)
    element: packing.Element = "uint8"
    # Native data has one of each for every band. A range is what counts as black and as white; it clips nothing.
    ranges: tuple[Range, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    # Where deeper images were brought to 8 bits, this has the range that became 0 to 255, for each kind of them.
    scaled: dict[str, Range] = {}

    image_modes: ClassVar[tuple[int, ...]]  # A beton stores such images in these of `layout`'s modes.
    full_scale: ClassVar[int]  # Values are divided by this before a recipe's or a model's mean and std apply.
    convert_option: ClassVar[str]  # `convert --pixels` stores such data with this value.

    @staticmethod
    def of(**fields: Any) -> "PixelFormat":
        """Without fields it gives plain 8-bit RGB. Raises ValueError if they are impossible."""
        has_colours = fields.get("bands", COLOURS) in (COLOURS, list(COLOURS))
        return Rgb8(**fields) if has_colours and fields.get("element", "uint8") == "uint8" else Bands(**fields)

    @model_validator(mode="after")
    def _every_band_is_described(self) -> Self:
        if {len(self.ranges), len(self.mean), len(self.std)} != {len(self.bands) if self.is_native else 0}:
            raise ValueError("each band needs a range, a mean and a deviation")
        if any(low >= high for low, high in (*self.ranges, *self.scaled.values())):
            raise ValueError("a range must rise")
        return self

    @property
    def is_native(self) -> bool:
        """Whether the values were stored without loss, and measured."""
        return bool(self.mean)

    @property
    def recipe_bands(self) -> tuple[str, ...]:
        """The `bands` of a recipe that takes exactly these."""
        return self.bands

    @abstractmethod
    def only(self, names: Sequence[str]) -> "PixelFormat":
        """Those bands, in that order. No names mean all."""

    @abstractmethod
    def encode(self, values: NDArray[Any], no_data: float, may_compress: bool) -> tuple[int, bytes]:
        """Gives the mode and the bytes that store (height, width, bands) without loss."""

    @abstractmethod
    def is_like(self, other: "PixelFormat") -> bool:
        """Whether both have the same bands on the same scale."""

    def can_store(self, element: np.dtype[Any]) -> bool:
        """Whether `encode` takes values of that type."""
        return True

    def is_far_from(self, values: NDArray[Any], is_present: NDArray[np.bool_]) -> bool:
        """Whether most of (height, width, bands) lies far outside the data, as when it was scaled otherwise."""
        return False

    def warn_if_far_from(self, other: "PixelFormat", name: object, other_name: object) -> None:
        """Warns if the data's statistics are far from the model's.

        Data of one type may differ this much for good reasons, as desert and sea do, so it is not refused.
        """

    def require_fit_for(self, wanted: "PixelFormat", model: object, data: object) -> None:
        """Refuses data of this format for a model that wants another. Bands are matched by name."""
        if type(self) is not type(wanted):
            fix = f"Convert the data with {option('pixels', wanted.convert_option)}."
            if len(wanted.bands) > len(self.bands):
                fix = f"Give it images that have those bands, converted with {option('pixels', wanted.convert_option)}."
        elif lacking := [band for band in wanted.bands if band not in self.bands]:
            fix = (
                f"It lacks {', '.join(lacking)}. If it has them under other names, convert it with "
                f"{option('band_names')}."
            )
        elif not (chosen := self.only(wanted.recipe_bands)).is_like(wanted):
            fix = "Its values are on another scale. Convert it from values in the model's units."
        else:
            return chosen.warn_if_far_from(wanted, data, model)
        raise UsageError(f"{model} takes {wanted}, and {data} holds {self}. {fix}")

    def adapts_to(self, data: "PixelFormat") -> bool:
        """Whether a model of this format takes such data only through a mix of its bands, as models of RGB can."""
        return False

    def table(self) -> list[str]:
        """Describes the bands in lines for a terminal."""
        lines = [f"pixels       {self}" + (", native" if self.is_native else "")]
        lines += [f"  {kind} images: {low:g} to {high:g} became 0 to 255" for kind, (low, high) in self.scaled.items()]
        for name, (low, high), mean, std in zip(self.bands, self.ranges, self.mean, self.std, strict=False):
            lines.append(f"  {name:10} range {low:g} to {high:g}, mean {mean:.5g}, deviation {std:.5g}")
        return lines

    def places_of(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self.bands:
                raise UsageError(f"The data is {self}, and has no band {name!r}. {suggestion(name, self.bands)}")
        return [self.bands.index(name) for name in names]


class Rgb8(PixelFormat):
    """Such pixels lie in FFCV's own image field, and are rendered as bytes, even if they are native."""

    image_modes, full_scale, convert_option = (layout.JPEG, layout.RAW), 255, "rgb8"

    def __str__(self) -> str:
        return "8-bit RGB"

    @property
    def recipe_bands(self) -> tuple[str, ...]:
        return ()

    def only(self, names: Sequence[str]) -> Self:
        if names:
            raise UsageError(
                f"The data is {self}, and the crops ask for the native bands {', '.join(names)}. Use data that has "
                "those, or leave the setting 'bands' out."
            )
        return self

    def encode(self, values: NDArray[Any], no_data: float, may_compress: bool) -> tuple[int, bytes]:
        return layout.RAW, values.tobytes()

    def is_like(self, other: PixelFormat) -> bool:
        return isinstance(other, Rgb8)

    def can_store(self, element: np.dtype[Any]) -> bool:
        return element == np.uint8

    def adapts_to(self, data: PixelFormat) -> bool:
        return not self.is_like(data)


class Bands(PixelFormat):
    """Any other bands or type. Each sample is packed in its own type, and rendered as floats."""

    mean: tuple[float, ...] = Field(min_length=1)  # Such data is always native.

    image_modes, full_scale, convert_option = (layout.PACKED,), 1, "native"

    def __str__(self) -> str:
        return f"{len(self.bands)} band{'s' if len(self.bands) > 1 else ''} of {self.element} ({', '.join(self.bands)})"

    def only(self, names: Sequence[str]) -> Self:
        places = self.places_of(names or self.bands)
        chosen: dict[str, Any] = {
            name: tuple(getattr(self, name)[at] for at in places) for name in ("bands", "ranges", "mean", "std")
        }
        if (chosen["bands"], self.element) == (COLOURS, "uint8"):
            chosen["element"] = "uint16"  # These stay in their own units, so once saved they must not pass for RGB.
        return self.model_copy(update=chosen)

    def encode(self, values: NDArray[Any], no_data: float, may_compress: bool) -> tuple[int, bytes]:
        return layout.PACKED, packing.pack(values, no_data, may_compress)

    def is_like(self, other: PixelFormat) -> bool:
        has_same_bands = isinstance(other, Bands) and self.bands == other.bands
        return has_same_bands and (self.element == other.element or self._deviates_like(other))

    def is_far_from(self, values: NDArray[Any], is_present: NDArray[np.bool_]) -> bool:
        distances = np.abs((values - np.array(self.mean)) / np.array(self.std))[is_present]
        return bool(distances.size and np.median(distances) > _FAR_IN_DEVIATIONS)

    def warn_if_far_from(self, other: PixelFormat, name: object, other_name: object) -> None:
        shifts = [abs(ours - theirs) / std for ours, theirs, std in zip(self.mean, other.mean, other.std, strict=True)]
        if median(shifts) > _FAR_IN_DEVIATIONS or not self._deviates_like(other):
            warn(
                f"The values of {name} differ greatly from those that {other_name} is normalised for: the mean of "
                f"{self.bands[0]} is {self.mean[0]:.4g} and not {other.mean[0]:.4g}, and its deviation "
                f"{self.std[0]:.4g} and not {other.std[0]:.4g}. Check that both are on one scale."
            )

    def _deviates_like(self, other: PixelFormat) -> bool:
        ratio = median(ours / theirs for ours, theirs in zip(self.std, other.std, strict=True))
        return 1 / _MOST_DEVIATION_RATIO < ratio < _MOST_DEVIATION_RATIO


RGB = Rgb8()


def numbered_bands(count: int) -> tuple[str, ...]:
    """The names of bands that their files do not name."""
    return tuple(str(number) for number in range(1, count + 1))


def rgb_among(bands: Sequence[str]) -> tuple[int, int, int] | None:
    """The places of the bands to show as red, green and blue, as far as their names tell."""
    names = [re.sub(r"^b0", "b", name.lower()) for name in bands]
    for red, green, blue in (COLOURS, ("r", "g", "b"), ("b4", "b3", "b2")):  # Sentinel-2 and Landsat 8 use the last.
        if {red, green, blue} <= set(names):
            return names.index(red), names.index(green), names.index(blue)
    if tuple(bands) == numbered_bands(_SENTINEL_2_BANDS):
        return 3, 2, 1
    return {1: (0, 0, 0), 3: (0, 1, 2)}.get(len(bands))
