"""Using a model of RGB on other bands."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastload.beton.pixels import PixelFormat, rgb_among
from fastload.errors import UsageError


def rgb_places(pixels: PixelFormat, chosen: Sequence[str] = ()) -> Sequence[int] | None:
    """`chosen` is the setting data.rgb_bands. Without it, the bands' names decide."""
    if len(chosen) not in (0, 3):
        raise UsageError(f"data.rgb_bands takes three names, for red, green and blue, not {list(chosen)}.")
    return pixels.places_of(chosen) if chosen else rgb_among(pixels.bands)


def rgb_mix(pixels: PixelFormat, chosen: Sequence[str] = ()) -> Tensor:
    """(3, bands): how much of each normalised band is in red, green and blue. Failing those, all are the mean band."""
    count, places = len(pixels.bands), rgb_places(pixels, chosen)
    return torch.full((3, count), 1 / count) if places is None else torch.eye(count)[list(places)]


def describe_mix(pixels: PixelFormat, chosen: Sequence[str] = ()) -> str:
    places = rgb_places(pixels, chosen)
    if places is None:
        return "the mean of all bands as grey, since none are known as red, green and blue; data.rgb_bands names them"
    names = [pixels.bands[place] for place in places]
    return f"the band {names[0]} as grey" if len(set(names)) == 1 else f"the bands {', '.join(names)} as RGB"
