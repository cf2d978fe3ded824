"""`--bands`: joining one file for each band into a sample."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastload.beton.pixels import MOST_BANDS
from fastload.converters.encode.rasters.resampling import Resampled
from fastload.converters.errors import BadImageError
from fastload.converters.raster import Raster, Scene, require_within_limits
from fastload.converters.source import Item
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.wording import counted, examples, option

_PLACEHOLDER, _SEPARATORS = "{band}", "_-. "
_EXAMPLES = "'{band}.tif' or '*_{band}.png'"


class BandFiles(NamedTuple):
    """The key of a joined sample's Item."""

    files: tuple[tuple[str, Item], ...]  # Each band's name comes with its file.
    problem: str = ""


def parse_pattern(text: str) -> re.Pattern[str]:
    """It is the end of a path with {band} and any * or ?, or else a regular expression."""
    if text.count(_PLACEHOLDER) > 1 or not text:
        raise UsageError(
            f"{option('bands')} takes a file's name with one {_PLACEHOLDER} in it, as in {_EXAMPLES}, not {text!r}."
        )
    if _PLACEHOLDER in text:
        # A leading * takes as much as it can, so that '*_{band}.tif' finds what follows the last underscore.
        before, after = (
            re.escape(part).replace(r"\*", "[^/]*").replace(r"\?", "[^/]") for part in text.split(_PLACEHOLDER)
        )
        return re.compile(f"(?:^|/){before}(?P<band>[^/]+?){after}$", re.IGNORECASE)
    try:
        return re.compile(text)
    except re.error as error:
        raise UsageError(
            f"{option('bands', text)} has no {_PLACEHOLDER}, and is no regular expression ({error}). Try {_EXAMPLES}."
        ) from None


def join(files: list[Item], pattern: re.Pattern[str], wanted: Sequence[str]) -> tuple[list[Item], list[Item], str]:
    """Gives the samples, the unused files and a note for the user.

    `wanted` chooses and orders the bands. By default they are those that at least half of the samples have.
    """
    by_sample: dict[str, list[tuple[str, Item]]] = defaultdict(list)
    unused = []
    for item in files:
        if (span := _band_in(item.name, pattern)) is None:
            unused.append(item)
        else:
            by_sample[_sample_name(item.name, *span)].append((item.name[slice(*span)], item))
    if not by_sample:
        raise FastloadError(
            f"{option('bands')} fits none of the files, such as {examples(item.name for item in files[:2])}. Put "
            f"{_PLACEHOLDER} where their names have the band, as in {_EXAMPLES}. To choose among the bands, add "
            f"{option('band_names')}."
        )
    counts = Counter(band for found in by_sample.values() for band in dict(found))
    bands = _chosen_bands(counts, len(by_sample), wanted)
    samples = [_sample(name, found, bands) for name, found in by_sample.items()]
    unused += [item for found in by_sample.values() for band, item in found if band not in bands]
    note = f"Joined files into {counted(len(samples), 'sample')} of the bands {', '.join(bands)}."
    if others := sorted(counts.keys() - set(bands), key=_in_natural_order):
        note += f" Left out, as {'not named' if wanted else 'most samples lack them'}: {examples(others, 8)}."
    return samples, unused, note


class JoinedScene:
    """The files of one sample, read as one image. All bands have the resolution of the finest."""

    def __init__(self, scenes: Sequence[tuple[str, Scene]]) -> None:
        finest_name, finest = max(scenes, key=lambda pair: pair[1].width * pair[1].height)
        self.width, self.height = finest.width, finest.height
        for name, scene in scenes:
            # A coarser band's sides may have been rounded.
            if abs(scene.width * self.height - scene.height * self.width) > self.width + self.height:
                raise BadImageError(
                    f"its band {name} is {scene.width}×{scene.height} and {finest_name} is {self.width}×{self.height}, "
                    "so they do not show the same area"
                )
        self._scenes = [(name, Resampled(scene, self.width, self.height)) for name, scene in scenes]

    def rows(self, top: int, bottom: int) -> Raster:
        require_within_limits(self.width, bottom - top, len(self._scenes), 2)
        rasters, names = [scene.rows(top, bottom) for _, scene in self._scenes], list[str]()
        for (name, _), raster in zip(self._scenes, rasters, strict=True):
            names += [name] if len(raster.bands) == 1 else [f"{name}.{own}" for own in raster.bands]
        require_within_limits(self.width, bottom - top, len(names))
        values = np.dstack([raster.values for raster in rasters])
        no_data = next((raster.no_data for raster in rasters if not np.isnan(raster.no_data)), np.nan)
        deepest = max(rasters, key=lambda raster: (not raster.is_shallow, raster.values.itemsize))
        left_out = sum(raster.pages_left_out for raster in rasters)
        joined = Raster.of(values, tuple(names), no_data=no_data, pages_left_out=left_out)
        if not np.isnan(no_data):  # A sample has one such value, though its files may each have their own.
            joined = joined.missing_at(~np.dstack([raster.is_present() for raster in rasters]))
        return replace(joined, kind=deepest.kind, full_range=deepest.full_range)


def _band_in(path: str, pattern: re.Pattern[str]) -> tuple[int, int] | None:
    """Finds the band's name in a path.

    The last match counts, since a folder's name may hold the same letters as the file's.
    """
    matches = list(pattern.finditer(path))
    span = matches[-1].span(pattern.groupindex.get("band", min(pattern.groups, 1))) if matches else (0, 0)
    return span if span[0] < span[1] else None


def _sample_name(path: str, start: int, stop: int) -> str:
    """The path without the band. A folder that is itself the sample gives its name, and so is no class."""
    before, after = path[:start], path[stop:]
    if not before or before.endswith("/"):
        rest = before + (after if posixpath.splitext(f"_{after}")[0] == "_" else after.lstrip(f"{_SEPARATORS}/"))
    else:
        rest = (before.rstrip(_SEPARATORS) if after[:1] in f"{_SEPARATORS}/" else before) + after
    folder, file_name = posixpath.split(rest)
    stem = posixpath.splitext(f"_{file_name}")[0].strip(_SEPARATORS)
    # What remains of "B4.tif" may be "B", if the pattern takes only the number for the band.
    is_folders_own = stem == posixpath.basename(folder) or re.fullmatch(r"|b|band|ch|channel", stem, re.IGNORECASE)
    return (folder or f"bands{posixpath.splitext(path)[1]}") if is_folders_own and "/" not in after else rest


def _chosen_bands(counts: Counter[str], samples: int, wanted: Sequence[str]) -> list[str]:
    for band in wanted:
        if band not in counts:
            raise UsageError(
                f"{option('band_names')} has {band!r}, and {option('bands')} finds no such file. "
                f"{suggestion(band, counts)}"
            )
    bands = list(wanted) or sorted((band for band in counts if 2 * counts[band] >= samples), key=_in_natural_order)
    if not 0 < len(bands) <= MOST_BANDS:
        raise UsageError(
            f"{option('bands')} finds {counted(len(counts), 'band')} in {counted(samples, 'sample')}, such as "
            f"{examples(counts)}, and there must be 1 to {MOST_BANDS} that most samples have. Let {_PLACEHOLDER} "
            f"stand for the band alone, or choose some with {option('band_names')}."
        )
    return bands


def _sample(name: str, found: list[tuple[str, Item]], bands: list[str]) -> Item:
    files, counts = dict(found), Counter(band for band, _ in found)
    if lacking := [band for band in bands if band not in files]:
        return Item(name, None, 0, BandFiles((), f"it lacks {counted(len(lacking), 'band')}: {', '.join(lacking)}"))
    if twice := [item.name for band, item in found if band in bands and counts[band] > 1]:
        return Item(name, None, 0, BandFiles((), f"several of its files are the same band: {examples(twice)}"))
    return Item(name, None, sum(files[band].size for band in bands), BandFiles(tuple((b, files[b]) for b in bands)))


def _in_natural_order(band: str) -> list[Any]:
    """Sorts bands by the numbers in their names, as in B8, B8A, B9, B10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", band.lower()))]
