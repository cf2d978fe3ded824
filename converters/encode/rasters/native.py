"""`--pixels native`: fitting a raster to its data set's bands, without loss."""

from dataclasses import replace

import numpy as np

from fastload.beton import layout, packing
from fastload.beton.pixels import COLOURS, MOST_BANDS, PixelFormat, numbered_bands
from fastload.converters.encode.rasters.eight_bits import is_opaque
from fastload.converters.encode.rasters.lossless import MisfitError
from fastload.converters.errors import BadImageError
from fastload.converters.raster import ALPHA, CALIBRATED, Raster
from fastload.wording import counted, option


def with_bands(raster: Raster, bands: tuple[str, ...], goes_by_place: bool) -> Raster:
    """Puts a raster's bands in the order of `bands`.

    With `goes_by_place`, the file's bands are renamed, but never to each other's names.
    """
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
        raise MisfitError(f"it has {counted(len(names), 'band')}, and the data set has {len(bands)}")
    has_own_names = not _says_nothing(tuple(names)) and tuple(names[:3]) != COLOURS
    if set(names) == set(bands) and (has_own_names or not goes_by_place):
        return [places[names.index(name)] for name in bands]
    if has_own_names and any(name in bands and name != wanted for name, wanted in zip(names, bands, strict=True)):
        raise MisfitError(f"its bands are {', '.join(names)}, and the data set's are {', '.join(bands)}")
    if not (goes_by_place or _says_nothing(tuple(names)) or _says_nothing(bands)):
        raise MisfitError(
            f"its bands are {', '.join(names)}, and the data set's are {', '.join(bands)}; if they are the same, name "
            f"them with {option('band_names')}"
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
            f"{raster.width}×{raster.height}×{len(raster.bands)} is above the limits of {layout.MAX_SIDE:,} px a "
            f"side, {packing.MOST_VALUES // 10**6} million values and {packing.MOST_BYTES >> 30} GiB; cut it up with "
            f"{option('tile')}"
        )
    require_scale(raster, pixels)
    is_other_scale = (values.dtype.kind == "f") != (element.kind == "f") and not raster.kind.endswith("DICOM")
    mixed = f"hold {values.dtype.name} among images of {element.name}. Their values were kept; check their scale"
    far = "have values far outside the data set's usual ones. They were kept; check their scale"
    return [mixed] if is_other_scale else [far] if _lies_far_out(raster, pixels) else []


def require_scale(raster: Raster, pixels: PixelFormat) -> None:
    own, element = raster.values.dtype, np.dtype(pixels.element)
    if raster.is_shallow != (element.itemsize == 1) and not raster.kind.endswith("DICOM"):
        raise MisfitError(f"its values are {own.name}, on another scale than the data set's {element.name}")
    if not pixels.can_store(own):
        raise MisfitError(f"its values are {own.name}, and the data set is 8-bit RGB")
    if raster.kind == CALIBRATED and element.kind != "f":
        raise MisfitError(f"it has a scale or an offset, and the data set's values are plain {element.name}")


def _lies_far_out(raster: Raster, pixels: PixelFormat) -> bool:
    """Whether most of a band's values lie far outside the data set's range, as when they were scaled otherwise."""
    some = replace(raster, values=raster.values[:: 1 + raster.height // 16, :: 1 + raster.width // 16])
    return pixels.is_far_from(some.values, some.is_present())


def require_all_pages(raster: Raster) -> None:
    if raster.pages_left_out:
        raise MisfitError(
            f"its pages or frames cannot be bands, as they differ in size or type, or make more than {MOST_BANDS}; "
            f"make them samples with {option('slices', 'all')}, or keep only the first with {option('pixels', 'rgb8')}"
        )


def _says_nothing(bands: tuple[str, ...]) -> bool:
    return bands == numbered_bands(len(bands))
