"""WebDataset's samples: the members KEY.FIELD with one KEY belong together, as one image and perhaps a label."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastload.converters.source import LABEL_KEYS, Item, is_image_name

Read = Callable[[Item], bytes]

_SHARD_NAME = re.compile(r"(^|[-_/])\d{3,}(-of-\d+)?\.t")
# img2dataset writes each shard to a numbered folder, and starts each key with that number.
_IMG2DATASET_FILE = re.compile(r"(.*/)?(\d{5,})/\2\d+\.\w+")
_LABEL_FIELD = re.compile(r"(.*\.)?(cls2?|class|label)(\.txt)?")
_WORD = re.compile(r"[A-Za-z][\w-]*")
_MAIN_IMAGE_NAMES = ("", "image", "img", "input", "rgb")
_MASK_NAME = re.compile("seg|mask|depth|label|target|output|normal")
_MOST_LABEL_BYTES, _PROBED_SAMPLES = 1 << 20, 100


class Samples(NamedTuple):
    images: list[Item]
    used_fields: set[str]  # The labels were read from these fields.
    unused_fields: Counter[str]


def is_shard(name: str, images: list[Item], others: list[Item], samples: Samples) -> bool:
    """Numbered archives of loose files are shards even without labels. ImageNet's n01440764.tar is a class."""
    if samples.used_fields or not images:
        return bool(samples.used_fields)
    keys = {item.name.partition(".")[0] for item in images}
    has_records = any(item.name.endswith(".json") and item.name.partition(".")[0] in keys for item in others)
    return all("/" not in item.name for item in images) and (has_records or bool(_SHARD_NAME.search(name)))


def is_img2dataset_folder(images: list[Item]) -> bool:
    return all(_IMG2DATASET_FILE.fullmatch(item.name) for item in images)


def group(
    candidates: list[Item], others: list[Item], read: Read, has_image_signature: Callable[[Item], bool]
) -> Samples:
    """`candidates` may be images, and `others` are not."""
    members = {item.name: item for item in (*candidates, *others)}
    samples: dict[str, dict[str, Item]] = defaultdict(dict)
    for name, (key, field) in _keys_and_fields(members).items():
        samples[key][field] = members[name]
    possible = {item.name for item in candidates}
    reads_records = _records_have_labels(list(samples.values()), read)
    found = Samples([], set(), Counter())
    for fields in samples.values():
        maybe = {field: item for field, item in fields.items() if item.name in possible}
        images = [field for field, item in maybe.items() if is_image_name(item.name)]
        images = images or [field for field, item in maybe.items() if has_image_signature(item)]
        if images:
            image = fields.pop(min(images, key=_distance_from_main_image))
            label_field, label = _label(fields, read, reads_records)
            found.images.append(image._replace(label=label))
            if label_field:
                found.used_fields.add(label_field)
                del fields[label_field]
        found.unused_fields.update(fields.keys())
    return found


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


def _label(fields: dict[str, Item], read: Read, reads_records: bool) -> tuple[str | None, str | None]:
    """The field that has the label, and the label."""
    small = sorted(
        (field for field, item in fields.items() if item.size <= _MOST_LABEL_BYTES), key=lambda f: (len(f), f)
    )
    for field in filter(_LABEL_FIELD.fullmatch, small):
        return field, read(fields[field]).decode("utf-8-sig", "replace").strip() or None
    for field in small if reads_records else ():
        if field.endswith("json") and (label := _label_in_record(read(fields[field]))) is not None:
            return field, label
    return None, None


def _records_have_labels(samples: list[dict[str, Item]], read: Read) -> bool:
    """Most JSON records hold only a caption and an address, and reading millions of those would take long."""
    probed = samples[:: len(samples) // _PROBED_SAMPLES + 1]
    records = ({field: item for field, item in fields.items() if field.endswith("json")} for fields in probed)
    return any(_label(fields, read, reads_records=True)[0] for fields in records)


def _label_in_record(content: bytes) -> str | None:
    try:
        record = json.loads(content)
        return next((str(record[key]) for key in LABEL_KEYS if isinstance(record.get(key), str | int)), None)
    except (ValueError, AttributeError, RecursionError):
        return None
