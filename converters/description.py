"""Telling the user how a source was understood. This is written from the final state, so it cannot be out of date."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from fastload.beton.pixels import PixelFormat, Range
from fastload.converters.rasters import slides
from fastload.converters.source import Item, Source, examples
from fastload.terminal import counted

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_BAND_IN_NAME = re.compile(r"(?:^|[/_-])(B\d\d?A?|ch\d\d?|w\d)(?!\d)[^/]*$")


def describe(source: Source, name: object, wants_labels: bool, is_only_some: bool = False) -> list[str]:
    """With `is_only_some`, the splits hold just the images that this conversion takes of the source."""
    splits = "; ".join(_describe_split(source, split) for split in source.splits)
    lines = [f"Read {name} as {source.layout}. {'To convert here: ' if is_only_some else ''}{splits}."]
    fields = [f"the field {field!r} of {count:,} samples" for field, count in sorted(source.unused_fields.items())]
    if unused := [*fields, *kinds(source.others)]:
        # A metadata file needs no hint, because it has already been tried and has a note of its own.
        has_table = any(item.name.endswith(_TABLE_SUFFIXES) and "metadata." not in item.name for item in source.others)
        hint = (
            " If a table has the labels, name it with --labels."
            if has_table and wants_labels and not source.classes
            else ""
        )
        lines.append(f"Left unused: {examples(unused, 8)}.{hint}")
    return lines + _on_labels(source, is_only_some)


def describe_pixels(pixels: PixelFormat, given_range: Range | None) -> list[str]:
    if pixels.is_native:
        unclipped = (
            " --range only sets their black and white; to clip to it, pass --pixels rgb8." if given_range else ""
        )
        return [f"Storing {pixels} without loss.{unclipped}", *pixels.table()[1:]]
    ranges = (f"{kind} images from {low:g}:{high:g}" for kind, (low, high) in pixels.scaled.items())
    advice = "--range chooses another range, and --pixels native keeps their values."
    return [f"Scaling to 8-bit RGB: {', '.join(ranges)}. {advice}"] if pixels.scaled else []


def forgotten_options(source: Source, pixels: PixelFormat) -> Iterator[str]:
    """Hints at --tile or --bands where the files' names suggest that the user has forgotten them."""
    items = [item for split in source.splits.values() for item in split]
    if whole := [item.name for item in items if item.name.lower().endswith(slides.SUFFIXES) and item.size]:
        yield f"{counted(len(whole), 'slide')}, such as {whole[0]}, would be stored whole. --tile 256 cuts slides up."
    if len(pixels.bands) == 1 or pixels.scaled:
        bands = {found and found[1] for found in (_BAND_IN_NAME.search(item.name) for item in items[:1000])}
        if None not in bands and len(bands) > 1:
            yield f"Each file becomes a sample. If {examples(sorted(map(str, bands)))} are bands, --bands joins them."


def kinds(files: list[Item]) -> list[str]:
    """Files by their names where they are few, and otherwise counted by their extensions."""
    by_suffix = defaultdict(list)
    for item in files:
        by_suffix[posixpath.splitext(item.name)[1].lower() or "other"].append(item.name)
    groups = sorted(by_suffix.items(), key=lambda pair: -len(pair[1]))
    return [
        text for suffix, names in groups for text in (names if len(names) <= 2 else [f"{len(names):,} {suffix} files"])
    ]


def _describe_split(source: Source, split: str) -> str:
    items = source.splits[split]
    if split not in source.label_origins or not items:
        return f"{split}: {counted(len(items), 'image')}"
    is_labelled = any(item.label is not None for item in items)
    return f"{split}: {counted(len(items), 'image')}, " + (
        f"labels from {source.label_origins[split]}" if is_labelled else "no labels"
    )


def _on_labels(source: Source, is_only_some: bool) -> list[str]:
    items = [item for split in source.label_origins for item in source.splits[split]]
    labels, lines = {item.label for item in items}, []
    if source.classes and None in labels:
        unlabelled = [item.name for item in items if item.label is None]
        lines.append(f"{len(unlabelled):,} image(s) have no class, and get the label -1: {examples(unlabelled)}.")
    if is_only_some:
        return lines
    if items and (empty := [name for number, name in enumerate(source.classes) if not {name, number} & labels]):
        lines.append(f"Classes without an image, which keep their numbers: {examples(empty)}.")
    if len(source.classes) == 1 and "the folders" in source.label_origins.values():
        lines.append(
            f"There is only one class, {source.classes[0]}. If its folders are the classes, name it as the source."
        )
    return lines
