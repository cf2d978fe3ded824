"""Choosing a data set's pixel format, and measuring its ranges and statistics on a random sample of its images."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastload.beton.pixels import COLOURS, MOST_BANDS, PixelFormat, Range
from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.rasters import native, reading
from fastload.converters.encode.rasters.eight_bits import ALL_KINDS, shown_bands
from fastload.converters.encode.rasters.raster import ALPHA, EIGHT_BITS, Raster
from fastload.converters.source import BadImageError, Item, Labelled, Source
from fastload.converters.write.splits import name_hash
from fastload.errors import UsageError, require_choice
from fastload.terminal import progress, warn

# The survey ends after this many images or values. If the first few are all ordinary pictures, it ends there.
_MOST_IMAGES, _MOST_VALUES, _FIRST_IMAGES, _IMAGES_AT_ONCE = 1024, 1_000_000_000, 256, 16
# Percentiles are of the first number of an image's pixels, and means and deviations of up to the second.
_PIXELS_PER_IMAGE, _MOST_SUMMED_PIXELS = 4096, 1 << 24
_PERCENTILES = 0.5, 99.5
# A range that covers this share of its type's is widened to that, so that well-exposed pictures keep their tones.
_NEARLY_FULL = 0.8
_ROUNDING = 1e-12
_JPEG_NAME = re.compile(r"\.(jpe?g|jfif)$", re.IGNORECASE)


@dataclass(frozen=True)
class PixelWishes:
    """The options `--pixels`, `--range` and `--band-names`."""

    pixels: str = "auto"
    range: Range | None = None
    band_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, pixels: str, given_range: object, band_names: str | Sequence[str] | None) -> Self:
        require_choice("--pixels", pixels, ("auto", "rgb8", "native"))
        listed = band_names.split(",") if isinstance(band_names, str) else band_names or ()
        names = tuple(str(name).strip() for name in listed)
        if not all(names) or len(set(names)) < len(names) or len(names) > MOST_BANDS:
            raise UsageError(
                f"--band-names takes up to {MOST_BANDS} different names, as in B2,B3,B4, not {band_names!r}."
            )
        return cls(pixels, None if given_range is None else _parse_range(given_range), names)


class _Glimpse(NamedTuple):
    """What the survey keeps of an image."""

    raster: Raster  # It has only some of the pixels, in one row.
    pixel_count: int
    moments: NDArray[np.float64]  # For each band: the share of its values that are data, their mean and their variance.
    pillow_reads: bool


def choose(source: Source, wishes: PixelWishes, workers: int, visible: bool) -> PixelFormat:
    """The same source always gives the same result."""
    items = [item for split in source.splits.values() for item in split]
    is_native = wishes.pixels == "native"
    doubtful = items if is_native else [item for item in items if not _JPEG_NAME.search(item.name)]
    chosen = heapq.nsmallest(_MOST_IMAGES, doubtful, key=lambda item: name_hash(item.name))
    seen = list(_glimpses(source, chosen, is_native, workers, visible))
    found = [glimpse for glimpse in seen if glimpse]
    new_share = sum(map(_needs_native, found)) / max(len(seen), 1) * len(doubtful) / max(len(items), 1)
    if found and (is_native or (wishes.pixels == "auto" and new_share > 0.5)):
        return _native_format(found, wishes)
    kinds = sorted({glimpse.raster.kind for glimpse in found} - {EIGHT_BITS})
    scaled = {ALL_KINDS: wishes.range} if wishes.range else {kind: _range_of_kind(found, kind) for kind in kinds}
    # An exported processor takes deep values only if the model has seen nothing else, so 8-bit images are noted too.
    has_8_bits = len(doubtful) < len(items) or any(not each or each.raster.kind == EIGHT_BITS for each in seen)
    return PixelFormat(scaled=scaled | {EIGHT_BITS: (0, 255)} if scaled and has_8_bits else scaled)


def _needs_native(glimpse: _Glimpse) -> bool:
    colours = tuple(name for name in glimpse.raster.bands if name != ALPHA)
    is_rgb8 = glimpse.raster.kind == EIGHT_BITS and colours == COLOURS
    return not (glimpse.pillow_reads or is_rgb8)


def _glimpses(
    source: Source, items: list[Item], is_native: bool, workers: int, visible: bool
) -> Iterator[_Glimpse | None]:
    """Looks at a sample of the images.

    An ordinary picture gives None. Unusable files are passed over, since the conversion will report them.
    """
    values = 0
    with ThreadPoolExecutor(workers) as threads, progress(None, visible=visible, passing=True) as show:
        for start in range(0, len(items), _IMAGES_AT_ONCE):
            if values > _MOST_VALUES or (start >= _FIRST_IMAGES and not values):
                return
            for usable in threads.map(partial(_glimpse, source, is_native), items[start : start + _IMAGES_AT_ONCE]):
                values += sum(glimpse.pixel_count * len(glimpse.raster.bands) for glimpse in usable if glimpse)
                yield from usable
            if values:
                show(0, f"Measuring the pixels: {min(start + _IMAGES_AT_ONCE, len(items)):,} images so far")


def _glimpse(source: Source, is_native: bool, item: Item) -> list[_Glimpse | None]:
    """Empty if the image is unusable."""
    with suppress(BadImageError, OSError, MemoryError):
        content = source.read(item)
        content = content.content if isinstance(content, Labelled) else content
        with reading_errors():
            raster = reading.read_any(content) if is_native else reading.read(content)
        if raster is None:
            return [None]
        count = raster.height * raster.width
        # Pixels that are a constant step apart could all lie in a few columns. Steps of the golden ratio do not.
        places = (np.arange(_PIXELS_PER_IMAGE) * (math.sqrt(5) - 1) / 2 % 1 * count).astype(np.int64)
        rows, columns = np.divmod(np.arange(count) if count <= _PIXELS_PER_IMAGE else places, raster.width)
        some = replace(raster, values=raster.values[rows, columns][None], profile=None)
        return [_Glimpse(some, count, _moments(raster), not is_native and reading.pillow_reads(content))]
    return []


def _moments(raster: Raster) -> NDArray[np.float64]:
    """A further band at the end is the opaque alpha of `native.places_in`."""
    moments, step = [], 1 + raster.width * raster.height // _MOST_SUMMED_PIXELS
    raster = replace(raster, values=raster.values[::step])
    for plane, is_present in zip(
        *(np.moveaxis(each, 2, 0) for each in (raster.values, raster.is_present())), strict=True
    ):
        values = plane[is_present]
        share = values.size / plane.size
        moments.append((share, values.mean(dtype=np.float64), values.var(dtype=np.float64)) if share else (0, 0, 0))
    return np.array([*moments, (1, raster.full_range[1] if raster.full_range else 0, 0)], np.float64)


def _native_format(found: list[_Glimpse], wishes: PixelWishes) -> PixelFormat:
    """The most common bands and depth decide. Every image counts alike, as it does in training."""
    [((bands, is_shallow), _)] = Counter((g.raster.bands, g.raster.values.itemsize == 1) for g in found).most_common(1)
    if wishes.band_names and len(wishes.band_names) != len(bands):
        raise UsageError(
            f"--band-names has {len(wishes.band_names)} name(s), and the images have {len(bands)} band(s). Name each."
        )
    # Other names by place would make different bands of one, if the files have them in several orders.
    reordered = next((g.raster.bands for g in found if g.raster.bands != bands and {*g.raster.bands} == {*bands}), None)
    if reordered and set(wishes.band_names) not in (set(), set(bands)):
        raise UsageError(
            f"The files have their bands in several orders, such as {', '.join(bands)} and {', '.join(reordered)}, so "
            "--band-names cannot rename them. Leave it out, or give it the files' own names."
        )
    _warn_of_several_depths(found)
    rasters, moments = [], []
    for glimpse in (glimpse for glimpse in found if (glimpse.raster.values.itemsize == 1) == is_shallow):
        with suppress(BadImageError):
            moments.append(
                glimpse.moments[native.places_in(glimpse.raster, wishes.band_names or bands, bool(wishes.band_names))]
            )
            rasters.append(native.with_bands(glimpse.raster, wishes.band_names or bands, bool(wishes.band_names)))
    if not rasters:
        raise UsageError(f"The images' bands are {', '.join(bands)}. --band-names must not give one another's name.")
    [(element, _)] = Counter(raster.values.dtype.name for raster in rasters).most_common(1)
    shares, means, variances = np.array(moments).transpose(2, 0, 1)  # Each is (images, bands).
    weights = shares / np.maximum(shares.sum(0), np.finfo(float).tiny)
    mean = (weights * means).sum(0)
    deviation = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    deviation[deviation <= _ROUNDING * np.abs(mean)] = 1  # A band that never changes is only shifted.
    presences = [raster.is_present() for raster in rasters]
    ranges = []
    for band in range(len(bands)):
        parts = [r.values[..., band][present[..., band]] for r, present in zip(rasters, presences, strict=True)]
        ranges.append(wishes.range or _robust_range(np.concatenate(parts).astype(np.float64), None))
    measured: dict[str, Any] = {"element": element, "ranges": ranges, "mean": mean.tolist(), "std": deviation.tolist()}
    return PixelFormat(bands=wishes.band_names or bands, **measured)


def _warn_of_several_depths(found: list[_Glimpse]) -> None:
    kinds = sorted({g.raster.kind for g in found if g.raster.values.itemsize == 2 and "-bit" in g.raster.kind})
    if len({kind.split("-bit")[0].split()[-1] for kind in kinds}) > 1:
        warn(
            f"The images are {', '.join(kinds)}. Their values are kept, so those with fewer bits will look dark and "
            "flat. --pixels rgb8 scales each kind by its own range."
        )


def _range_of_kind(found: list[_Glimpse], kind: str) -> Range:
    """Measures one range for all the bands that are shown, so that their balance stays."""
    rasters, parts = [glimpse.raster for glimpse in found if glimpse.raster.kind == kind], []
    for raster in rasters:
        shown = shown_bands(raster.bands)
        parts.append(raster.values[..., shown][raster.is_present()[..., shown]])
    return _robust_range(np.concatenate(parts).astype(np.float64), rasters[0].full_range)


def _robust_range(values: NDArray[np.float64], full: Range | None) -> Range:
    if not len(values):
        return full or (0.0, 1.0)
    low, high = np.percentile(values, _PERCENTILES, method="nearest").tolist()
    if low == high:  # Nearly all is background, so the few other values are what matters.
        low, high = float(values.min()), float(values.max())
    is_inside = full and full[0] <= low and high <= full[1]
    if full and is_inside and (low == high or high - low >= _NEARLY_FULL * (full[1] - full[0])):
        return full
    return low, high if high > low else low + max(abs(low), 1.0)


def _parse_range(given: object) -> Range:
    with suppress(ValueError, TypeError):
        ends: Any = given.replace("−", "-").split(":") if isinstance(given, str) else given
        low, high = map(float, ends)
        if -math.inf < low < high < math.inf:
            return low, high
    raise UsageError(f"--range takes two rising numbers as LOW:HIGH, as in 0:4095 or -1000:400, not {given!r}.")
