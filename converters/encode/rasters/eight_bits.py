"""`--pixels rgb8`: from a raster to a picture, and what is lost on the way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.beton.pixels import PixelFormat, Range, rgb_among
from fastload.converters.raster import ALPHA, EIGHT_BITS, Raster, are_colours
from fastload.wording import counted, option

ALL_KINDS = "all deep"  # A range that the user gives is stored under this kind.
_KEEP_THEM = f"{option('pixels', 'native')} keeps them all"
_FLATTENED = f"have a band that is marked as transparency, and were flattened on white; {_KEEP_THEM}"
_NEARLY_BLACK = 12  # This is a mean level, of 255.
_ROWS_AT_ONCE = 512


def shown_bands(bands: tuple[str, ...]) -> list[int]:
    """Chooses the bands to show: three for red, green and blue, or one for grey."""
    places = [place for place, name in enumerate(bands) if name != ALPHA] or [0]
    chosen = rgb_among([bands[place] for place in places]) or (0,)
    return [places[number] for number in dict.fromkeys(chosen)]


def as_picture(raster: Raster, pixels: PixelFormat) -> tuple[Image.Image, list[str]]:
    """Missing values become black. Each remark continues "N images ..."."""
    shown, remarks = shown_bands(raster.bands), []
    if left_out := len(set(raster.bands) - {ALPHA}) - len(shown):
        names = ", ".join(raster.bands[place] for place in shown)
        remarks.append(
            f"lost {counted(left_out, 'band or page', 'bands or pages')}, and show only {names}; {_KEEP_THEM}"
        )
    elif len(shown) == 3 and not are_colours(raster.bands[:3]):
        names = ", ".join(raster.bands[place] for place in shown)
        remarks.append(
            f"show their bands or pages {names} as red, green and blue; {option('pixels', 'native')} keeps them apart"
        )
    low, high = _range_for(raster, pixels, shown, remarks)
    is_flattened = ALPHA in raster.bands and not is_opaque(raster)
    levels = np.empty((raster.height, raster.width, len(shown)), np.uint8)
    if raster.kind == EIGHT_BITS and not is_flattened and np.isnan(raster.no_data):
        levels[:] = raster.values if shown == list(range(len(raster.bands))) else raster.values[..., shown]
    else:
        for top in range(0, raster.height, _ROWS_AT_ONCE):
            levels[top : top + _ROWS_AT_ONCE] = _levels(raster.rows(top, top + _ROWS_AT_ONCE), shown, low, high)
    if is_flattened:
        remarks.append(_FLATTENED)
    elif raster.kind != EIGHT_BITS and (look := _how_it_came_out(levels)):
        remarks.append(
            f"came out nearly {look}; try {option('range')}, {option('pixels', 'native')}, or {option('bands')} for "
            "files of channels"
        )
    picture = Image.fromarray(levels[..., 0] if len(shown) == 1 else levels)
    picture.info["icc_profile"] = raster.profile
    return picture, remarks


def is_opaque(raster: Raster) -> bool:
    white = raster.full_range[1] if raster.full_range else np.inf
    return bool((raster.values[..., raster.bands.index(ALPHA)] >= white).all())


def _range_for(raster: Raster, pixels: PixelFormat, shown: list[int], remarks: list[str]) -> Range:
    if raster.kind == EIGHT_BITS:
        return 0, 255
    if found := pixels.scaled.get(raster.kind) or pixels.scaled.get(ALL_KINDS):
        return found
    # The data set has no range for this kind, since no such image was among those that were measured.
    values = raster.values[..., shown][raster.is_present()[..., shown]]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if raster.full_range and raster.full_range[0] <= low and high <= raster.full_range[1]:
        if not raster.is_shallow:
            remarks.append(
                f"are {raster.kind}, and were scaled by their type's whole range; {option('range')} gives another"
            )
        return raster.full_range
    remarks.append(
        f"are {raster.kind}, and were each scaled by their own extremes; {option('range')} gives all one scale"
    )
    return low, high if high > low else low + 1


def _levels(raster: Raster, shown: list[int], low: float, high: float) -> NDArray[Any]:
    values = np.where(raster.is_present()[..., shown], raster.values[..., shown], np.float64(low))
    levels = ((values - low) * (255 / (high - low))).clip(0, 255)
    if ALPHA in raster.bands and raster.full_range:
        alpha = np.nan_to_num(raster.values[..., [raster.bands.index(ALPHA)]] / raster.full_range[1]).clip(0, 1)
        alpha = np.where(raster.is_present()[..., [raster.bands.index(ALPHA)]], alpha, 0)
        levels = ((levels if raster.is_premultiplied else levels * alpha) + 255 * (1 - alpha)).clip(0, 255)
    return np.rint(levels)


def _how_it_came_out(levels: NDArray[np.uint8]) -> str | None:
    """The mean decides, since the median of a sound scan may well be its black background."""
    mean = levels[:: 1 + len(levels) // 512].mean()
    return "black" if mean < _NEARLY_BLACK else "white" if mean > 255 - _NEARLY_BLACK else None
