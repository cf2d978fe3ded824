"""The keywords of `convert`, checked once: what the call is to do, and how its images are to be made."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fastload.beton.layout import MAX_SIDE
from fastload.converters.encode.fields import FieldOptions
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.rasters.band_files import parse_pattern
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.encode.rasters.tiling import Tiling
from fastload.converters.encode.videos.options import Sampling
from fastload.converters.labels.exclusions import Exclusion
from fastload.converters.labels.options import CELL_OPTIONS, LayoutOptions
from fastload.converters.masks.options import MaskOptions
from fastload.converters.partition import Partition
from fastload.converters.sources import registry
from fastload.errors import UsageError, require_integer
from fastload.hardware.budget import usable_cores
from fastload.storage.urls import Url, location_of
from fastload.terminal import say
from fastload.wording import option

LAYOUT_KEYWORDS = (
    "labels",
    "labels_encoding",
    "label_columns",
    "multi_label",
    "label_separator",
    "minus_one_means",
    "blank_means",
    "group",
    "split_column",
    "folders",
    "ignore",
    "zip_encoding",
    "masks",
)
TILING_KEYWORDS = ("tile", "mpp", "downsample", "min_foreground")
CUTTING_KEYWORDS = ("every", "min_change", "slices")


@dataclass(frozen=True)
class Task:
    """What concerns only this call."""

    path: Path | None  # It is None for a Python data set.
    name: str
    partition: Partition | None
    append: bool
    overwrite: bool
    on_error: str
    workers: int
    quiet: bool

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        source, part = keywords["source"], keywords["part"]
        path = location_of(source) if isinstance(source, str | os.PathLike) else None
        if isinstance(path, Url):
            raise UsageError(f"The source must be on this machine. Download or mount {path} first.")
        partition = None if part is None else Partition.of(part)
        if keywords["append"] and (partition or keywords["overwrite"]):
            raise UsageError(
                f"{option('append', True)} does not go with "
                f"{option('part') if partition else option('overwrite', True)}. Leave one out."
            )
        return cls(
            path=path,
            name=registry.without_suffix(path.resolve().name) if path else type(source).__name__,
            partition=partition,
            append=keywords["append"],
            overwrite=keywords["overwrite"],
            on_error=keywords["on_error"],
            workers=_whole_number(keywords, "workers", 1024) or max(round(usable_cores()), 1),
            quiet=keywords["quiet"],
        )

    @property
    def skips_unreadable(self) -> bool:
        return self.on_error == "skip-unreadable"

    def tell(self, *lines: str) -> None:
        if not self.quiet:
            say(*lines)


@dataclass(frozen=True)
class Options:
    """What decides the samples, their pixels and their splits."""

    layout: LayoutOptions
    encoding: Encoding  # Its pixel format is chosen later, from the images.
    pixel_options: PixelOptions
    band_pattern: re.Pattern[str] | None
    band_names: tuple[str, ...]
    tiling: Tiling | None
    sampling: Sampling | None
    slices: int | str | None  # The text is "all".
    fields: FieldOptions
    masks: MaskOptions
    val_fraction: float | None
    exclusion: Exclusion | None
    to_remember: dict[str, Any]  # The data set stores these keywords.
    reused: frozenset[str] = frozenset()  # These keywords came from the data set, and not from the user.

    @classmethod
    def of(cls, keywords: Mapping[str, Any], task: Task, has_pixel_format: bool = False) -> Self:
        """`has_pixel_format` says that the images join a data set whose format is already settled."""
        val_fraction, bands, fields = keywords["val_fraction"], keywords["bands"], keywords["fields"]
        if val_fraction is not None and not 0 < val_fraction < 1:
            raise UsageError(f"{option('val_fraction')} must lie between 0 and 1, as in 0.1, not {val_fraction!r}.")
        pixel_options = PixelOptions.of(keywords["pixels"], keywords["range"], keywords["band_names"])
        tiling = Tiling.of(*(keywords[name] for name in TILING_KEYWORDS))
        if task.path and fields is not None:
            raise UsageError(
                "fields goes with a Python data set, whose samples have keys. A path gives images and labels."
            )
        if task.path is None and (bands is not None or tiling):
            raise UsageError("bands and tile go with a path. A data set joins or cuts its own images.")
        if task.path is None and (name := next((n for n in CUTTING_KEYWORDS if keywords[n] is not None), None)):
            raise UsageError(f"{option(name)} goes with a path. A data set gives its own images.")
        masks = MaskOptions.of(keywords, task.path)
        sampling = Sampling.of(keywords["every"], keywords["min_change"])
        misfits = {"tile": tiling, "bands": bands, "masks": masks.place}
        if sampling and (misfit := next(filter(misfits.get, misfits), None)):
            raise UsageError(
                f"{option('every')} does not go with {option(misfit)}. Convert the videos apart, without it."
            )
        # Beside masks, folders are cities or patients more often than classes, so labels are stored only on request.
        wants_labels = not masks.place or any(
            keywords[name] for name in ("labels", "folders", "label_columns", *CELL_OPTIONS)
        )
        options = cls(
            layout=LayoutOptions.of(keywords if wants_labels else {**keywords, "labels": "none"}),
            masks=masks,
            encoding=_encoding(keywords),
            pixel_options=_with_bands_in_mind(pixel_options, bands is not None, has_pixel_format),
            band_pattern=None if bands is None else parse_pattern(bands),
            band_names=pixel_options.band_names,
            tiling=tiling,
            sampling=sampling,
            slices=_slices(keywords),
            fields=FieldOptions.of(fields),
            val_fraction=val_fraction and float(val_fraction),
            exclusion=_exclusion(keywords["exclude"], task),
            to_remember={},
        )
        return replace(options, to_remember=options._as_stored(keywords, task))

    @property
    def cuts_files(self) -> bool:
        return bool(self.tiling or self.sampling or self.slices)

    @property
    def keeps_labels(self) -> bool:
        return bool(self.layout.labels)

    def _as_stored(self, keywords: Mapping[str, Any], task: Task) -> dict[str, Any]:
        """Gives each value one spelling in JSON, so that equal conversions have equal bytes."""
        layout, tiling = self.layout, self.tiling
        values = {
            "max_side": self.encoding.max_side,
            "quality": self.encoding.quality,
            "format": self.encoding.format,
            "pixels": None if keywords["pixels"] == "auto" else keywords["pixels"],
            "bands": keywords["bands"],
            "band_names": list(self.band_names) or None,
            "every": self.sampling and self.sampling.every_s,
            "min_change": self.sampling and self.sampling.least_change,
            "slices": self.slices,
            "val_fraction": self.val_fraction,
            "labels": _table_name(layout.labels, task.path),
            "labels_encoding": layout.labels_encoding,
            "label_columns": list(layout.label_columns) or None,
            "multi_label": layout.multi_label or None,
            "label_separator": layout.label_separator,
            "minus_one_means": layout.minus_one_means,
            "blank_means": layout.blank_means,
            "group": layout.group,
            "split_column": layout.split_column,
            "folders": "/".join(layout.folders) or None,
            "ignore": list(layout.ignore) or None,
            "zip_encoding": layout.zip_encoding,
            "masks": "none" if layout.masks_are_samples else None,
        }
        values |= self.masks.as_stored(task.path)
        if tiling:
            downsample = None if tiling.downsample == 1 else tiling.downsample
            given = tiling.side, tiling.microns_per_pixel, downsample, tiling.least_foreground
            values |= zip(TILING_KEYWORDS, given, strict=True)
        return {name: value for name, value in sorted(values.items()) if value is not None}


def _whole_number(keywords: Mapping[str, Any], name: str, highest: int) -> int | None:
    return None if keywords[name] is None else require_integer(option(name), keywords[name], 1, highest)


def _slices(keywords: Mapping[str, Any]) -> int | str | None:
    if (given := keywords["slices"]) is None:
        return None
    if other := next((name for name in ("bands", "tile", "mask_threshold") if keywords[name] is not None), None):
        raise UsageError(f"{option(other)} does not go with {option('slices')}. Leave one out.")
    if (text := str(given).lower()) != "all" and not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise UsageError(f"{option('slices')} takes a whole number from 1 up, or all, not {given!r}.")
    return text if text == "all" else int(text)


def _encoding(keywords: Mapping[str, Any]) -> Encoding:
    max_side, quality = _whole_number(keywords, "max_side", MAX_SIDE), _whole_number(keywords, "quality", 100)
    if quality and keywords["format"] == "raw":
        raise UsageError(f"{option('quality')} is for JPEGs, and {option('format', 'raw')} stores none. Leave one out.")
    renames_bands = bool(keywords["band_names"]) and keywords["bands"] is None
    return Encoding(max_side, quality, keywords["format"], renames_bands=renames_bands)


def _with_bands_in_mind(given: PixelOptions, joins_files: bool, has_pixel_format: bool) -> PixelOptions:
    if joins_files:  # There the names choose among the files.
        return PixelOptions("native" if given.pixels == "auto" else given.pixels, given.range)
    if given.band_names and given.pixels == "rgb8":
        raise UsageError(
            f"{option('band_names')} names bands that are kept, and {option('pixels', 'rgb8')} keeps none. Leave one "
            "out."
        )
    return replace(given, pixels="native") if given.band_names and not has_pixel_format else given


def _exclusion(table: str | os.PathLike[str] | None, task: Task) -> Exclusion | None:
    if table is None:
        return None
    if task.partition:
        raise UsageError(
            f"{option('exclude')} needs the whole source in view, so it does not go with {option('part')}. Leave one "
            "out."
        )
    return Exclusion(Path(table))


def _table_name(labels: Path | bool, source: Path | None) -> str | None:
    """A table in the source folder has its path there. Any other has "../" and its name, wherever it lies."""
    if isinstance(labels, bool):
        return None if labels else "none"
    table, root = (Path(os.path.abspath(path)) for path in (labels, source or labels))  # noqa: PTH100
    return f"./{table.relative_to(root)}" if root in table.parents else f"../{table.name}"
