"""What an image's values are. It travels from the converter through the loader to the exported model."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from fastload.errors import UsageError, suggestion
from fastload.terminal import warn

MOST_BANDS = 64
COLOURS = ("red", "green", "blue")
Element = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]
Range = tuple[float, float]

_SENTINEL_2_BANDS = 13
# Data of two types may be on one scale, as CT scans with and without a fractional slope are. Deviations that differ by
# more than this factor show that it is not.
_MOST_DEVIATION_RATIO = 4
FAR_IN_DEVIATIONS = 10


class PixelFormat(BaseModel):
    """The default is plain 8-bit RGB. Ranges, means and deviations are in the stored values' units."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    bands: tuple[str, ...] = Field(default=COLOURS, min_length=1, max_length=MOST_BANDS)
    element: Element = "uint8"
    # Native data has one of each for every band. A range is what counts as black and as white; it clips nothing.
    ranges: tuple[Range, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    # Where deeper images were brought to 8 bits, this has the range that became 0 to 255, for each kind of them.
    scaled: dict[str, Range] = {}

    @model_validator(mode="after")
    def _every_band_is_described(self) -> Self:
        lengths = {len(self.ranges), len(self.mean), len(self.std)}
        if lengths != {len(self.bands)} and not (lengths == {0} and self.is_rgb8):
            raise ValueError("each band needs a range, a mean and a deviation")
        if any(low >= high for low, high in (*self.ranges, *self.scaled.values())):
            raise ValueError("a range must rise")
        return self

    def __str__(self) -> str:
        if self.is_rgb8:
            return "8-bit RGB"
        return f"{len(self.bands)} band{'s' if len(self.bands) > 1 else ''} of {self.element} ({', '.join(self.bands)})"

    @property
    def is_native(self) -> bool:
        return bool(self.mean)

    @property
    def is_rgb8(self) -> bool:
        """Such pixels lie in FFCV's own image field, and are rendered as bytes, even if they are native."""
        return (self.bands, self.element) == (COLOURS, "uint8")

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

    def only(self, names: Sequence[str]) -> "PixelFormat":
        """Those bands, in that order. No names mean all."""
        if names and self.is_rgb8:
            raise UsageError(
                f"The data is {self}, and the crops ask for the native bands {', '.join(names)}. Use data that has "
                "those, or leave the setting 'bands' out."
            )
        places = self.places_of(names or self.bands)
        if places == list(range(len(self.bands))):
            return self
        lists = ("bands", "ranges", "mean", "std")
        chosen = self.model_copy(update={name: tuple(getattr(self, name)[at] for at in places) for name in lists})
        # Three of more bands stay in their own units, so they must not pass for 8-bit RGB.
        return chosen.model_copy(update={"element": "uint16"}) if chosen.is_rgb8 else chosen

    def require_fit_for(self, wanted: "PixelFormat", model: object, data: object) -> None:
        """Refuses data of this format for a model that wants another. Bands are matched by name."""
        if self.is_rgb8 != wanted.is_rgb8:
            fix = f"Convert the data with --pixels {'rgb8' if wanted.is_rgb8 else 'native'}."
        elif self.is_rgb8:
            return
        elif lacking := [band for band in wanted.bands if band not in self.bands]:
            fix = f"It lacks {', '.join(lacking)}. If it has them under other names, convert it with --band-names."
        elif not self.only(wanted.bands).has_scale_of(wanted):
            fix = "Its values are on another scale. Convert it from values in the model's units."
        else:
            return self.only(wanted.bands).warn_if_far_from(wanted, data, model)
        raise UsageError(f"{model} takes {wanted}, and {data} holds {self}. {fix}")

    def warn_if_far_from(self, other: "PixelFormat", name: object, other_name: object) -> None:
        """Warns if the data's statistics are far from the model's.

        Data of one type may differ this much for good reasons, as desert and sea do, so it is not refused.
        """
        if self.is_rgb8:
            return
        shifts = [abs(ours - theirs) / std for ours, theirs, std in zip(self.mean, other.mean, other.std, strict=True)]
        if median(shifts) > FAR_IN_DEVIATIONS or not self._deviates_like(other):
            warn(
                f"The values of {name} differ greatly from those that {other_name} is normalised for: the mean of "
                f"{self.bands[0]} is {self.mean[0]:.4g} and not {other.mean[0]:.4g}, and its deviation "
                f"{self.std[0]:.4g} and not {other.std[0]:.4g}. Check that both are on one scale."
            )

    def has_scale_of(self, other: "PixelFormat") -> bool:
        """Both must have the same bands."""
        if self.is_rgb8 or other.is_rgb8 or self.element == other.element:
            return self.element == other.element
        return self._deviates_like(other)

    def _deviates_like(self, other: "PixelFormat") -> bool:
        ratio = median(ours / theirs for ours, theirs in zip(self.std, other.std, strict=True))
        return 1 / _MOST_DEVIATION_RATIO < ratio < _MOST_DEVIATION_RATIO

    def is_like(self, other: "PixelFormat") -> bool:
        return self.bands == other.bands and self.has_scale_of(other)


RGB = PixelFormat()


def numbered_bands(count: int) -> tuple[str, ...]:
    """The names of bands that their files do not name."""
    return tuple(str(number) for number in range(1, count + 1))


def rgb_among(bands: Sequence[str]) -> tuple[int, int, int] | None:
    """The places of the bands to show as red, green and blue, as far as their names tell."""
    names = [re.sub(r"^b0", "b", name.lower()) for name in bands]
    for red, green, blue in (
        COLOURS,
        ("r", "g", "b"),
        ("b4", "b3", "b2"),
    ):  # The last are Sentinel-2's and Landsat 8's.
        if {red, green, blue} <= set(names):
            return names.index(red), names.index(green), names.index(blue)
    if tuple(bands) == numbered_bands(_SENTINEL_2_BANDS):
        return 3, 2, 1
    return {1: (0, 0, 0), 3: (0, 1, 2)}.get(len(bands))
