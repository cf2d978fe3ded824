"""Picking the tables and lists that may say something about the images, from the other files of a source."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fastload.converters.labels import coco, imagenet
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.names import split_named, splits_mentioned, stem_of, without_split, words
from fastload.converters.labels.tables import MOST_BYTES, Table
from fastload.converters.source import Item

# Hugging Face, Roboflow and Tiny ImageNet define these files as the images' labels.
_STANDARD_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv", "val_annotations.txt")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".json", ".parquet")
_UNREADABLE_SUFFIXES = (".mat", ".xlsx", ".xls", ".ods", ".npy", ".npz", ".pkl")
# COCO's files with these starts have its form, but their categories are missing or are not the images' classes.
_NOT_CLASSES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_NOT_TRUE_LABELS = frozenset({"submission", "prediction", "predictions", "preds", "results", "log", "metrics"})
# Where there are more JSON files, most describe single samples, so only those named like annotations are tried.
_MOST_JSON_FILES = 32


class FoundTable(NamedTuple):
    table: Table
    is_standard: bool  # If true, its format defines it as the images' labels, so it outranks the folders.


def find_tables(listing: Listing, encoding: str | None) -> list[FoundTable]:
    files = [item for item in about_all_images(listing) if item.size <= MOST_BYTES]
    has_few_documents = sum(item.name.endswith(".json") for item in files) <= _MOST_JSON_FILES
    found = []
    for item in files:
        folder, name = posixpath.split(item.name)
        is_telling = is_named_for_labels(name) or is_named_for_splits(name) or bool(splits_mentioned(name))
        is_telling = is_telling or bool(split_named(posixpath.basename(folder)))
        is_standard = name in _STANDARD_NAMES
        is_worth_reading = has_few_documents or is_telling or re.search("annotations|instances", item.name)
        if name.endswith(".json") and is_worth_reading:
            text = listing.read_other(item).decode("latin-1").lstrip("ï»¿")
            is_standard, is_telling = coco.is_coco(text), is_telling or '"train"' in text or '"label' in text
        if is_standard or name.lower().endswith(_TABLE_SUFFIXES + (_LIST_SUFFIXES if is_telling else ())):
            found.append(FoundTable(listing.table(item, encoding), is_standard))
    return found


def lists_beside(listing: Listing, tables: Collection[Table], encoding: str | None) -> list[Table]:
    """The other files of the same type in these tables' folders, whatever their names."""
    kinds = {(table.folder, posixpath.splitext(table.file_name)[1]) for table in tables}
    return [
        listing.table(item, encoding)
        for item in about_all_images(listing)
        if (posixpath.dirname(item.name), posixpath.splitext(item.name)[1]) in kinds and item.size <= MOST_BYTES
    ]


def about_all_images(listing: Listing) -> list[Item]:
    """The files that may be tables or lists. One that has an image's name is only about that image."""
    suffixes = _TABLE_SUFFIXES + _LIST_SUFFIXES + _UNREADABLE_SUFFIXES
    files = [item for item in listing.others if item.name.lower().endswith(suffixes)]
    image_stems = {stem_of(item.name) for item in listing.tree} if files else set()
    return [
        item
        for item in files
        if not (stem_of(item.name) in image_stems or stem_of(stem_of(item.name)) in image_stems)
        and not (name := posixpath.basename(item.name)).startswith(_NOT_CLASSES)
        and name not in imagenet.LABEL_FILES
        and _NOT_TRUE_LABELS.isdisjoint(words(name))
    ]


def tables_of_other_splits(file: Path) -> list[Path]:
    """Finds test.csv beside train.csv."""
    beside = sorted(file.parent.iterdir()) if splits_mentioned(file.name) else []
    others = (path for path in beside if path.name != file.name and splits_mentioned(path.name) and path.is_file())
    return [path for path in others if without_split(path.name) == without_split(file.name)]


def is_named_for_labels(name: str) -> bool:
    return bool(re.search("label|ground_?truth", name, re.IGNORECASE))


def is_named_for_splits(name: str) -> bool:
    """Whether a file's name says that it holds images out. Oxford's Flowers calls that file setid.mat."""
    has_word = {"split", "splits", "partition", "setid"} & set(words(name))
    return bool(has_word or splits_mentioned(name) - {"train"})
