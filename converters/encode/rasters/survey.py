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

from fastload.beton.pixels import MOST_BANDS, RGB, PixelFormat, Range, Rgb8
from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.rasters import lossless, native, reading
from fastload.converters.encode.rasters.eight_bits import ALL_KINDS, shown_bands
from fastload.converters.errors import BadImageError
from fastload.converters.raster import EIGHT_BITS, Raster
from fastload.converters.samples import Samples, name_hash
from fastload.converters.source import Item
from fastload.errors import FastloadError, UsageError
from fastload.terminal import progress, warn
from fastload.wording import counted, examples, option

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
class PixelOptions:
    """The options `--pixels`, `--range` and `--band-names`."""

    pixels: str = "auto"
    range: Range | None = None
    band_names: tuple[str, ...] = ()
    unforeseen: tuple[str, ...] = ()  # These images did not fit an earlier attempt's format.

    @classmethod
    def of(cls, pixels: str, given_range: object, band_names: str | Sequence[str] | None) -> Self:
        listed = band_names.split(",") if isinstance(band_names, str) else band_names or ()
        names = tuple(str(name).strip() for name in listed)
        if not all(names) or len(set(names)) < len(names) or len(names) > MOST_BANDS:
            raise UsageError(
                f"{option('band_names')} takes up to {MOST_BANDS} different names, as in B2,B3,B4, not {band_names!r}."
            )
        return cls(pixels, None if given_range is None else _parse_range(given_range), names)


class _ImageStats(NamedTuple):
    """What the survey keeps of an image."""

    name: str
    raster: Raster  # It has only some of the pixels, in one row.
    pixel_count: int
    moments: NDArray[np.float64]  # For each band: the share of its values that are data, their mean and their variance.
    loss: str | None  # This says why 8-bit RGB cannot hold it.
    is_photograph: bool  # It is an ordinary picture in a format for the eye, such as JPEG or PNG.


def choose(
    samples: Samples, options: PixelOptions, workers: int, visible: bool, wants_pictures: bool = True
) -> PixelFormat:
    """The same source always gives the same result.

    With `auto`, one image that 8-bit RGB cannot hold makes the data set native. The workers find any beyond the sample.
    If the user `wants_pictures`, a few such images among pictures are reduced.
    """
    items = list(samples.items())
    measure_all = partial(_measure_all, samples, workers=workers, visible=visible)
    if options.pixels == "native":
        found = list(filter(None, measure_all(_sample_of(items), is_native=True)))
        return _native_format(found, options) if found else RGB
    doubtful = [item for item in items if not _JPEG_NAME.search(item.name)]
    sample = _sample_of(doubtful)
    if options.pixels == "auto":
        unforeseen = [item for item in items if item.name in options.unforeseen] if options.unforeseen else []
        if not (first := _first_with_loss(samples, [*unforeseen, *sample[:_FIRST_IMAGES]], workers)):
            return RGB
        jpeg = next((item for item in items if _JPEG_NAME.search(item.name)), first)
        chosen = {item.name: item for item in (first, *unforeseen, jpeg, *sample)}
        if not (found := list(filter(None, measure_all(list(chosen.values()), is_native=True)))):
            return RGB
        if not (mixture := _mixture(found, pixels := _native_format(found, options))):
            return pixels
        deep_share = np.mean([bool(stats.loss) for stats in found]) * len(doubtful) / len(items)
        if deep_share > 0.5 or not wants_pictures:
            raise FastloadError(mixture)
    seen = list(measure_all(sample, is_native=False))
    found = [stats for stats in seen if stats]
    kinds = sorted({stats.raster.kind for stats in found} - {EIGHT_BITS})
    scaled = {ALL_KINDS: options.range} if options.range else {kind: _range_of_kind(found, kind) for kind in kinds}
    # An exported processor takes deep values only if the model has seen nothing else, so 8-bit images are noted too.
    has_8_bits = len(doubtful) < len(items) or any(not each or each.raster.kind == EIGHT_BITS for each in seen)
    return Rgb8(scaled=scaled | {EIGHT_BITS: (0, 255)} if scaled and has_8_bits else scaled)


def _sample_of(items: list[Item]) -> list[Item]:
    return heapq.nsmallest(_MOST_IMAGES, items, key=lambda item: name_hash(item.name))


def _first_with_loss(samples: Samples, items: list[Item], workers: int) -> Item | None:
    """Finds the first image that 8-bit RGB cannot hold. Of an ordinary picture, only the header is parsed."""

    def loss_of(item: Item) -> str | None:
        with suppress(BadImageError, OSError, MemoryError):
            content = samples.record(item).image
            with reading_errors():
                return lossless.lost_in_rgb8(content, reading.read(content))
        return None

    # The very first image decides for most scientific data, so no others are decoded beside it.
    batches = [items[:1], *(items[start : start + _IMAGES_AT_ONCE] for start in range(1, len(items), _IMAGES_AT_ONCE))]
    with ThreadPoolExecutor(workers) as threads:
        for batch in batches:
            for item, loss in zip(batch, threads.map(loss_of, batch), strict=True):
                if loss:
                    return item
    return None


def _mixture(found: list[_ImageStats], pixels: PixelFormat) -> str | None:
    """Words why no one format holds all these images, or gives None if `pixels` does.

    Photographs are never made native unasked, since they would take many times their room.
    """
    deep, photographs = [each for each in found if each.loss], [each for each in found if each.is_photograph]
    if deep and photographs:
        return (
            f"8-bit RGB cannot hold {examples(each.name for each in deep)} ({deep[0].loss}), and other images, such "
            f"as {photographs[0].name}, are ordinary pictures. Pass {option('pixels', 'rgb8')} to reduce all to 8-bit "
            f"RGB, or {option('pixels', 'native')} to keep the most common kind exactly and leave out the rest, or "
            "convert them apart."
        )
    misfits = {}
    for stats in found:
        try:
            native.require_all_pages(stats.raster)
            native.require_scale(native.with_bands(stats.raster, pixels.bands, goes_by_place=False), pixels)
        except lossless.MisfitError as error:
            misfits[stats.name] = error
    if not misfits:
        return None
    return (
        f"{pixels}, the most common format, cannot hold {examples(misfits)} ({next(iter(misfits.values()))}). Pass "
        f"{option('pixels', 'native')} to leave such images out, or {option('pixels', 'rgb8')} to reduce all to 8-bit "
        "RGB, or convert them apart."
    )


def _measure_all(
    samples: Samples, items: list[Item], *, is_native: bool, workers: int, visible: bool
) -> Iterator[_ImageStats | None]:
    """Looks at a sample of the images.

    Unless `is_native`, an ordinary picture gives None. Unusable files are passed over, since the conversion will report
    them.
    """
    values = 0
    with ThreadPoolExecutor(workers) as threads, progress(None, visible=visible, passing=True) as show:
        for start in range(0, len(items), _IMAGES_AT_ONCE):
            if values > _MOST_VALUES or (start >= _FIRST_IMAGES and not values):
                return
            for usable in threads.map(partial(_measure, samples, is_native), items[start : start + _IMAGES_AT_ONCE]):
                values += sum(stats.pixel_count * len(stats.raster.bands) for stats in usable if stats)
                yield from usable
            if values:
                show(0, f"Measuring the pixels: {counted(min(start + _IMAGES_AT_ONCE, len(items)), 'image')} so far")


def _measure(samples: Samples, is_native: bool, item: Item) -> list[_ImageStats | None]:
    """Empty if the image is unusable."""
    with suppress(BadImageError, OSError, MemoryError):
        content = samples.record(item).image
        with reading_errors():
            raster = reading.read(content)
            is_tiff = isinstance(content, bytes) and content.startswith(reading.TIFF_SIGNATURES)
            is_photograph = raster is None and not (is_tiff or isinstance(content, np.ndarray))
            loss = lossless.lost_in_rgb8(content, raster)
            raster = reading.read_any(content) if raster is None and is_native else raster
        if raster is None:
            return [None]
        count = raster.height * raster.width
        # Pixels that are a constant step apart could all lie in a few columns. Steps of the golden ratio do not.
        places = (np.arange(_PIXELS_PER_IMAGE) * (math.sqrt(5) - 1) / 2 % 1 * count).astype(np.int64)
        rows, columns = np.divmod(np.arange(count) if count <= _PIXELS_PER_IMAGE else places, raster.width)
        some = replace(raster, values=raster.values[rows, columns][None], profile=None)
        return [_ImageStats(item.name, some, count, _moments(raster), loss, is_photograph)]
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


def _native_format(found: list[_ImageStats], options: PixelOptions) -> PixelFormat:
    """The most common bands and depth decide. Every image counts alike, as it does in training."""
    [((bands, is_shallow), _)] = Counter((g.raster.bands, g.raster.is_shallow) for g in found).most_common(1)
    if options.band_names and len(options.band_names) != len(bands):
        raise UsageError(
            f"{option('band_names')} has {counted(len(options.band_names), 'name')}, and the images have "
            f"{counted(len(bands), 'band')}. Name each."
        )
    # Other names by place would make different bands of one, if the files have them in several orders.
    reordered = next((g.raster.bands for g in found if g.raster.bands != bands and {*g.raster.bands} == {*bands}), None)
    if reordered and set(options.band_names) not in (set(), set(bands)):
        raise UsageError(
            f"The files have their bands in several orders, such as {', '.join(bands)} and {', '.join(reordered)}, so "
            f"{option('band_names')} cannot rename them. Leave it out, or give it the files' own names."
        )
    _warn_of_several_depths(found)
    rasters, moments = [], []
    for stats in (stats for stats in found if stats.raster.is_shallow == is_shallow):
        with suppress(BadImageError):
            moments.append(
                stats.moments[native.places_in(stats.raster, options.band_names or bands, bool(options.band_names))]
            )
            rasters.append(native.with_bands(stats.raster, options.band_names or bands, bool(options.band_names)))
    if not rasters:
        raise UsageError(
            f"The images' bands are {', '.join(bands)}. {option('band_names')} must not give one another's name."
        )
    [(element, _)] = Counter(map(_element_of, rasters)).most_common(1)
    shares, means, variances = np.array(moments).transpose(2, 0, 1)  # Each is (images, bands).
    weights = shares / np.maximum(shares.sum(0), np.finfo(float).tiny)
    mean = (weights * means).sum(0)
    deviation = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    deviation[deviation <= _ROUNDING * np.abs(mean)] = 1  # A band that never changes is only shifted.
    presences = [raster.is_present() for raster in rasters]
    ranges = []
    for band in range(len(bands)):
        parts = [r.values[..., band][present[..., band]] for r, present in zip(rasters, presences, strict=True)]
        ranges.append(options.range or _robust_range(np.concatenate(parts).astype(np.float64), None))
    measured: dict[str, Any] = {"element": element, "ranges": ranges, "mean": mean.tolist(), "std": deviation.tolist()}
    return PixelFormat.of(bands=options.band_names or bands, **measured)


def _element_of(raster: Raster) -> str:
    """Bytes count as such, also where marking the missing ones took a wider type."""
    if raster.is_shallow and raster.values.itemsize > 1:
        return "uint8" if raster.full_range else "int8"
    return raster.values.dtype.name


def _warn_of_several_depths(found: list[_ImageStats]) -> None:
    kinds = sorted(
        {
            g.raster.kind
            for g in found
            if g.raster.values.itemsize == 2 and not g.raster.is_shallow and "-bit" in g.raster.kind
        }
    )
    if len({kind.split("-bit")[0].split()[-1] for kind in kinds}) > 1:
        warn(
            f"The images are {', '.join(kinds)}. Their values are kept, so those with fewer bits will look dark and "
            f"flat. {option('pixels', 'rgb8')} scales each kind by its own range."
        )


def _range_of_kind(found: list[_ImageStats], kind: str) -> Range:
    """Measures one range for all the bands that are shown, so that their balance stays."""
    rasters, parts = [stats.raster for stats in found if stats.raster.kind == kind], []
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
    raise UsageError(
        f"{option('range')} takes two rising numbers as LOW:HIGH, as in 0:4095 or -1000:400, not {given!r}."
    )
