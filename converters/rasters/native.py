"""`--pixels native`: fitting a raster to its data set's bands, without loss."""

from dataclasses import replace

import numpy as np

from fastload.beton import layout, packing
from fastload.beton.pixels import COLOURS, MOST_BANDS, PixelFormat, numbered_bands
from fastload.converters.rasters.eight_bits import is_opaque
from fastload.converters.rasters.raster import ALPHA, Raster
from fastload.converters.source import BadImageError


def with_bands(raster: Raster, bands: tuple[str, ...], goes_by_place: bool) -> Raster:
    """In the order of `bands`. With `goes_by_place`, the names that the file gives its bands do not count."""
    places, values = places_in(raster, bands, goes_by_place), raster.values
    if len(raster.bands) in places:
        assert raster.full_range is not None
        values = np.dstack([values, np.full(values.shape[:2], raster.full_range[1], values.dtype)])
    return replace(
        raster, values=values if places == list(range(values.shape[2])) else values[..., places], bands=bands
    )


def places_in(raster: Raster, bands: tuple[str, ...], goes_by_place: bool) -> list[int]:
    """Where the raster has each of `bands`. The place after its last stands for an alpha that hides nothing."""
    names, places = list(raster.bands), list(range(len(raster.bands)))
    if len(names) != len(bands) and ALPHA in names and ALPHA not in bands and is_opaque(raster):
        del places[names.index(ALPHA)], names[names.index(ALPHA)]
    if len(names) == 1 and bands in (COLOURS, (*COLOURS, ALPHA)):  # It is a grey photograph.
        names, places = list(COLOURS), 3 * places
    if (*names, ALPHA) == bands and raster.full_range:
        names, places = list(bands), [*places, len(raster.bands)]
    if len(names) != len(bands):
        raise BadImageError(f"it has {len(names)} band(s), and the data set has {len(bands)}")
    if set(names) == set(bands) and not goes_by_place:
        return [places[names.index(name)] for name in bands]
    if not (goes_by_place or _says_nothing(tuple(names)) or _says_nothing(bands)):
        raise BadImageError(
            f"its bands are {', '.join(names)}, and the data set's are {', '.join(bands)}; if they are the same, name "
            "them with --band-names"
        )
    return places


def require_storable(raster: Raster, pixels: PixelFormat) -> list[str]:
    """Returns remarks, each of which continues "N images ..."."""
    values, element = raster.values, np.dtype(pixels.element)
    if (
        max(values.shape[:2]) > layout.MAX_SIDE
        or values.size > packing.MOST_VALUES
        or values.nbytes > packing.MOST_BYTES
    ):
        raise BadImageError(
            f"{raster.width}×{raster.height}×{len(raster.bands)} is above the limits of {layout.MAX_SIDE:,} px a side, "
            f"{packing.MOST_VALUES // 10**6} million values and {packing.MOST_BYTES >> 30} GiB; cut it up with --tile"
        )
    if (values.itemsize == 1) != (element.itemsize == 1) and raster.kind != "DICOM":
        raise BadImageError(f"its values are {values.dtype.name}, on another scale than the data set's {element.name}")
    if pixels.is_rgb8 and values.dtype != element:
        raise BadImageError(f"its values are {values.dtype.name}, and the data set is 8-bit RGB")
    is_other_scale = (values.dtype.kind == "f") != (element.kind == "f") and raster.kind != "DICOM"
    mixed = f"hold {values.dtype.name} among images of {element.name}. Their values were kept; check their scale"
    return [mixed] if is_other_scale else []


def require_all_pages(raster: Raster) -> None:
    if raster.pages_left_out:
        raise BadImageError(
            f"it has further pages or frames that cannot be bands, of which there may be {MOST_BANDS}; save them as "
            "files of their own, or keep only the first with --pixels rgb8"
        )


def _says_nothing(bands: tuple[str, ...]) -> bool:
    return bands == numbered_bands(len(bands))
