"""What GDAL, OME and ImageJ note in a TIFF about its bands: their names, order, scale and missing values."""

import html
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.converters.file_types import is_image_name

GDAL_NO_DATA, _GDAL_METADATA = 42113, 42112
_STACK_AXES = "TZC"  # This is ImageJ's order, in which the channel changes fastest.
_PLACE_IN_STACK = re.compile(r"[czt]:\d")


def no_data_of(page: Any) -> float:
    """Gives the value that marks missing data, as the type of the image's values holds it."""
    with suppress(ValueError, TypeError), np.errstate(over="ignore", invalid="ignore"):
        declared = float(page.tags.valueof(GDAL_NO_DATA, "nan").replace(",", "."))
        held = float(np.array(declared).astype(page.dtype))
        return held if page.dtype.kind == "f" or held == declared else math.nan
    return math.nan


def calibration_of(page: Any, bands: int) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
    """Gives each band's scale and offset, or None if they change nothing."""
    scales, offsets = (
        np.array([float(found.get(band, usual)) for band in range(bands)])
        for found, usual in ((_gdal_items(page, "scale"), 1), (_gdal_items(page, "offset"), 0))
    )
    return (scales, offsets) if (scales != 1).any() or offsets.any() else None


def page_order(series: Any, pages: int) -> NDArray[np.intp]:
    """Lists the pages by time, then depth, then channel, whatever order the file has them in."""
    sizes = _stack_of(series, pages)
    places = np.arange(pages).reshape(tuple(sizes.values()) or pages)
    return places.transpose([list(sizes).index(axis) for axis in _STACK_AXES if axis in sizes] or [0]).ravel()


def band_names(series: Any, pages: int) -> list[str]:
    """They follow `page_order`, and may be too few. Where a channel recurs in a stack, its names are numbered."""
    page, channels = series.keyframe, _stack_of(series, pages).get("C", 1)
    if not (page.parent.is_ome or (page.parent.is_imagej and channels > 1)):
        return [name for _, name in sorted(_gdal_items(page, "description").items())]
    names = channel_names(series, channels)
    if len(names) == channels < pages and all(names):
        return [f"{name}.{number}" for number in range(1, pages // channels + 1) for name in names]
    return names


def channel_names(series: Any, channels: int, image: int = 0) -> list[str]:
    """They may be too few. `image` is the series' place in the file."""
    if series.parent.is_ome:
        names = re.findall(r'<(?:\w+:)?Channel\b[^>]*?\sName="([^"]*)"', ome_image(series, image))
        return [html.unescape(name).strip() for name in names]
    labels = (series.parent.imagej_metadata or {}).get("Labels", [])
    return _imagej_channels(labels, channels) if channels > 1 else []


def ome_image(series: Any, image: int) -> str:
    """Gives the part of an OME-TIFF's XML that describes one of its images."""
    return "".join(re.split(r"</(?:\w+:)?Image>", series.parent.ome_metadata)[image : image + 1])


def white_of(element: np.dtype[Any], bits: int) -> int:
    """Where white is stored as zero, a value's brightness is this minus the value."""
    return {"u": 2**bits - 1, "i": -1, "f": 1}[element.kind]


def _imagej_channels(labels: list[str], channels: int) -> list[str]:
    """A label may also be a page's place in the stack or the file that it came from, and then it names no channel."""
    names = [label.partition("\n")[0].strip() for label in labels]
    if names != names[:channels] * (len(names) // channels):
        return []
    return [] if any(_PLACE_IN_STACK.match(name) or is_image_name(name) for name in names) else names[:channels]


def _stack_of(series: Any, pages: int) -> dict[str, int]:
    """The sizes of the axes along which the pages lie, slowest first. It is empty if the file does not say."""
    sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis in _STACK_AXES}
    return sizes if math.prod(sizes.values()) == pages else {}


def _gdal_items(page: Any, role: str) -> dict[int, str]:
    """Gives the items of that role by their band."""
    items = re.findall(rf'<Item\b([^>]*\srole="{role}"[^>]*)>([^<]*)<', page.tags.valueof(_GDAL_METADATA, ""))
    bands = (re.search(r'\ssample="(\d+)"', attributes) for attributes, _ in items)
    return {int(band[1]): html.unescape(text).strip() for band, (_, text) in zip(bands, items, strict=True) if band}
