"""Labels that come with the data: Hugging Face's metadata, Tiny ImageNet's table, COCO's JSON and ImageNet's lists."""

import posixpath
import re

from fastload.converters.labels import coco
from fastload.converters.labels.labelling import Matched, Matcher, relabel
from fastload.converters.labels.tables import MOST_BYTES, Table
from fastload.converters.source import Item, Source, in_split_order, split_named
from fastload.converters.sources import imagenet
from fastload.errors import FastloadError

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_TINY_IMAGENET = "val_annotations.txt"
# These files of COCO have the same form, but their categories are missing or are not the images' classes.
_NOT_CLASSES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
# Where there are more JSON files, most describe single samples, so only those named like annotations are tried.
_MOST_JSON_FILES = 32


def find_tables(source: Source, encoding: str | None) -> list[Table]:
    def file_name(item: Item) -> str:
        return posixpath.basename(item.name)

    plain = [item for item in source.others if item.size]
    named = [item for item in plain if file_name(item) in (*_METADATA, _TINY_IMAGENET)]
    documents = [item for item in plain if item.name.endswith(".json") and not file_name(item).startswith(_NOT_CLASSES)]
    if len(documents) > _MOST_JSON_FILES:
        documents = [
            item
            for item in documents
            if re.search(r"annotations|instances|(^|/)(train|val|test)\D*\d{0,4}\.", item.name)
        ]
    documents = [item for item in documents[:_MOST_JSON_FILES] if item.size <= MOST_BYTES]
    named += [item for item in documents if coco.is_coco(source.read_other(item).decode("latin-1").lstrip("ï»¿"))]
    return [Table.within(source, item, encoding) for item in named]


def apply_tables(source: Source, tables: list[Table]) -> None:
    """Nobody named these tables, so one that cannot be used is reported and passed over."""
    matcher, used = Matcher(source), list[Matched]()
    in_folders = sum(item.label is not None for split in source.splits.values() for item in split)
    labels: dict[Item, str] = {}
    for table in tables:
        try:
            matched = matcher.match(table, needs_heading=table.file_name in _METADATA)
        except FastloadError as error:
            source.notes.append(str(error))
            continue
        if any(label and labels.get(item) and labels[item] != label for item, label in matched.labels.items()):
            source.notes.append(f"{table} disagrees with the tables before it. To use it, name it with --labels.")
            continue
        labels |= matched.labels
        used.append(matched)
    if in_folders and (lost := _would_lose_labels(source, labels)):
        source.notes.append(
            f"The class folders label more of {lost} than the tables do. --labels FILE uses a table instead."
        )
        return
    _split_by_tables(source, used)
    relabel(source, used, adds_classes=True)
    _mark_used(source, [matched.table for matched in used])


def apply_imagenets_list(source: Source, outside: list[Table]) -> None:
    """`outside` are lists that lie above the source's folder."""
    if "val" not in source.splits or any(item.label is not None for item in source.splits["val"]):
        return
    inside = (item for item in source.others if posixpath.basename(item.name) in imagenet.LABEL_FILES)
    tables = [*(Table.within(source, item) for item in inside), *outside]
    if tables:
        best = min(tables, key=lambda table: imagenet.LABEL_FILES.index(table.file_name))
        relabel(source, [Matcher(source).match(best)])
        _mark_used(source, [best])
    elif "ILSVRC2012_val_" in source.splits["val"][0].name:
        source.notes.append("The validation images have no labels. Put the devkit beside them, or pass --labels.")


def _would_lose_labels(source: Source, labels: dict[Item, str]) -> str | None:
    """A split of which the tables label less than half, while its folders are several classes."""
    for name, split in source.splits.items():
        has_classes = len({item.label for item in split} - {None}) > 1
        if has_classes and 0 < sum(item in labels for item in split) < len(split) / 2:
            return name
    return None


def _split_by_tables(source: Source, tables: list[Matched]) -> None:
    """iNaturalist keeps all images in one folder, and says in train2018.json and val2018.json which are held out."""
    splits = {matched.table.name: _split_of(matched.table) for matched in tables}
    if len(source.splits) > 1 or len(set(splits.values()) - {None}) < 2:
        return
    # A held-out image stays held out even if a training table lists it too.
    held_out = {
        item: split for m in tables if (split := splits[m.table.name]) not in (None, "train") for item in m.labels
    }
    [items] = source.splits.values()
    moved: dict[str, list[Item]] = {}
    for item in items:
        moved.setdefault(held_out.get(item) or "train", []).append(item)
    source.splits = in_split_order(moved)
    source.label_origins = dict.fromkeys(source.splits, "the folders")


def _split_of(table: Table) -> str | None:
    named = set(filter(None, map(split_named, re.findall("[A-Za-z]+", table.file_name))))
    return named.pop() if len(named) == 1 else None


def _mark_used(source: Source, tables: list[Table]) -> None:
    names = {table.name for table in tables}
    source.others = [item for item in source.others if item.name not in names]
