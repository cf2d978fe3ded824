"""WebDataset's samples: the members KEY.FIELD with one KEY belong together, as one image and perhaps a label."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastload.converters.file_types import is_image_name
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.names import declared_split, split_among
from fastload.converters.labels.options import COLUMN_OPTIONS, LayoutOptions
from fastload.converters.labels.tables import as_cell
from fastload.converters.source import LABEL_KEYS, Details, Item
from fastload.converters.sources.archive_reader import Member
from fastload.errors import FastloadError, UsageError
from fastload.files import NotUnicodeError, decoded
from fastload.wording import examples, option

Read = Callable[[Item], bytes]

_SHARD_NAME = re.compile(r"(^|[-_/])\d{3,}(-of-\d+)?\.t")
# img2dataset writes each shard to a numbered folder, and starts each key with that number.
_IMG2DATASET_FILE = re.compile(r"(.*/)?(\d{5,})/\2\d+\.\w+")
_LABEL_FIELD = re.compile(r"(.*\.)?(cls2?|class|label)(\.txt)?")
_WORD = re.compile(r"[A-Za-z][\w-]*")
_MAIN_IMAGE_NAMES = ("", "image", "img", "input", "rgb")
_MASK_NAME = re.compile("seg|mask|depth|label|target|output|normal")
_MOST_LABEL_BYTES = 1 << 20


class Shard(NamedTuple):
    images: list[Item]
    used_fields: set[str]  # The labels were read from these fields.
    unused_fields: Counter[str]

    def described_in(self, details: Details) -> Details:
        origin = f"the field {examples(map(repr, sorted(self.used_fields)))}"
        return replace(
            details, label_origin=origin, used_options=COLUMN_OPTIONS if self.used_fields else ["split_column", "group"]
        )


def is_shard(name: str, images: list[Item], others: list[Item], shard: Shard) -> bool:
    """Numbered archives of loose files are shards even without labels. ImageNet's n01440764.tar is a class."""
    if shard.used_fields:
        return True
    keys = {item.name.partition(".")[0] for item in images}
    has_records = any(item.name.endswith(".json") and item.name.partition(".")[0] in keys for item in others)
    return all("/" not in item.name for item in images) and (has_records or bool(_SHARD_NAME.search(name)))


def as_img2dataset_folders(listing: Listing, options: LayoutOptions) -> Listing | None:
    """img2dataset may write each shard as a numbered folder, which may then be archived. None for any other tree."""
    are_files = listing.tree and (listing.details.folder or listing.details.is_archive)
    if options.folders or not (are_files and all(_IMG2DATASET_FILE.fullmatch(item.name) for item in listing.tree)):
        return None
    members = [*(Member(item, True) for item in listing.tree), *(Member(item, False) for item in listing.others)]
    shard = group(members, listing.read_other, options, lambda _: True)
    return replace(
        listing,
        layout="img2dataset's numbered folders",
        details=shard.described_in(listing.details),
        items=[item._replace(split=split_among(posixpath.dirname(item.name), (), item.split)) for item in shard.images],
        is_tree=False,
        others=[item for item in listing.others if posixpath.splitext(item.name)[1][1:] not in shard.used_fields],
    )


def group(
    members: Sequence[Member], read: Read, options: LayoutOptions, has_image_signature: Callable[[Item], bool]
) -> Shard:
    found = Shard([], set(), Counter())
    for sample in _samples(members):
        fields = {field: member.item for field, member in sample.items()}
        maybe = [field for field, member in sample.items() if member.may_be_image]
        images = [field for field in maybe if is_image_name(fields[field].name)]
        images = images or [field for field in maybe if has_image_signature(fields[field])]
        if images:
            image = fields.pop(min(images, key=_distance_from_main_image))
            label_field, label, split = _label_and_split(fields, read, options)
            found.images.append(image._replace(label=label, split=split, group=_group(fields, read, options)))
            if label_field:
                found.used_fields.add(label_field)
                del fields[label_field]
        found.unused_fields.update(fields.keys())
    return found


def _samples(members: Sequence[Member]) -> list[dict[str, Member]]:
    """Gives each sample's members by their fields.

    Only neighbours need different keys, so a key may recur. Where it does so without repeating a field, as when all
    images come before all labels, its members are one sample.
    """
    parts = _keys_and_fields(member.item.name for member in members)
    runs, last_key = defaultdict[str, list[dict[str, Member]]](list), None
    for member in members:
        key, field = parts[member.item.name]
        if key != last_key or field in runs[key][-1]:
            runs[key].append({})
        runs[key][-1][field], last_key = member, key
    samples = []
    for own in runs.values():
        joined = {field: member for run in own for field, member in run.items()}
        samples += [joined] if len(joined) == sum(map(len, own)) else own
    return samples


def _keys_and_fields(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """WebDataset ends a key at its first dot, but keys such as scan_2.0 are common, and so are fields such as seg.png.

    A word before the extension belongs to the field if the same field recurs, or if the rest is another member's key.
    """
    parts = {name: _split_at_dot(name) for name in names}
    stems = {stem for stem, _ in parts.values()}
    labelled_stems = {stem for stem, extension in parts.values() if extension == "cls"}
    labelled_images = {stem for name, (stem, _) in parts.items() if stem in labelled_stems and is_image_name(name)}
    recurring = Counter((_split_at_dot(stem)[1], extension) for stem, extension in parts.values())
    for name, (stem, extension) in parts.items():
        key, word = _split_at_dot(stem)
        is_named_field = _WORD.fullmatch(word) and (key in stems or recurring[word, extension] > 1)
        if is_named_field and (stem not in labelled_images or key in stems):
            parts[name] = key, f"{word}.{extension}"
    return parts


def _split_at_dot(name: str) -> tuple[str, str]:
    """Splits a path at the last dot of the file's own name."""
    start, dot, end = name.rpartition(".")
    return (start, end) if dot and "/" not in end else (name, "")


def _distance_from_main_image(field: str) -> tuple[bool, bool, bool, str]:
    word, _, extension = field.lower().rpartition(".")
    return word not in _MAIN_IMAGE_NAMES, bool(_MASK_NAME.search(word)), extension not in ("jpg", "jpeg"), field


def _label_and_split(
    fields: dict[str, Item], read: Read, options: LayoutOptions
) -> tuple[str | None, str | None, str | None]:
    """Gives the field that has the label, the label, and the split that the sample's record names."""
    small = sorted((name for name, item in fields.items() if item.size <= _MOST_LABEL_BYTES), key=lambda f: (len(f), f))
    records = {field: _record(read(fields[field])) for field in small if field.endswith("json")}
    split_key = options.split_column or "split"
    written = next((as_cell(record[split_key]) for record in records.values() if split_key in record), "")
    if (split := declared_split(written) if written else None) is None and written:
        raise FastloadError(
            f"{fields[min(records)].name} gives the {split_key} {written[:40]!r}, which is none of train, val and "
            f"test. To do without that key, pass {option('split_column', 'none')}."
        )
    for field in small:
        if field in options.label_columns or (not options.label_columns and _LABEL_FIELD.fullmatch(field)):
            return field, _text(fields[field], read, options) or None, split
    for field, record in records.items():
        if len(options.label_columns) > 1 and not record.keys().isdisjoint(options.label_columns):
            raise UsageError(f"{option('label_columns')} names one key of {fields[field].name}. It may hold a list.")
        for key in options.label_columns or LABEL_KEYS:
            if isinstance(record.get(key), str | int | list) and (label := as_cell(record[key])):
                return field, label, split
    return None, None, split


def _group(fields: dict[str, Item], read: Read, options: LayoutOptions) -> str | None:
    """--group may name a field, or a key of the sample's record."""
    if options.group is None:
        return None
    if options.group in fields:
        return read(fields[options.group]).decode(errors="surrogateescape").strip()
    records = (_record(read(item)) for field, item in fields.items() if field.endswith("json"))
    return next((as_cell(record[options.group]) for record in records if options.group in record), None)


def _text(item: Item, read: Read, options: LayoutOptions) -> str:
    try:
        return decoded(read(item), options.labels_encoding, option("labels_encoding")).strip() if options.labels else ""
    except NotUnicodeError as error:
        raise FastloadError(f"Cannot use the label in {item.name}: {error}") from None


def _record(content: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError, RecursionError):
        return {}
