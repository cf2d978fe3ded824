"""WebDataset shards: tars in which KEY.jpg has its label in KEY.cls or KEY.json."""

import json
import re
from collections.abc import Callable

from fastload.converters.source import LABEL_KEYS, Item

Read = Callable[[Item], bytes]

_SHARD_NAME = re.compile(r"(^|[-_/])\d{3,}(-of-\d+)?\.t")


def _key(name: str) -> str:
    folder, _, base = name.rpartition("/")
    return f"{folder}/{base.partition('.')[0]}".lstrip("/")


def is_shard(name: str, images: list[Item], sidecars: dict[str, Item], read: Read) -> bool:
    """Numbered archives of loose files are shards even without labels. ImageNet's n01440764.tar is a class."""
    loose = all("/" not in item.name for item in images)
    return any(_label_of(item, sidecars, read) for item in images[:100]) or (
        loose and bool(sidecars or _SHARD_NAME.search(name))
    )


def labelled(shard: str, images: list[Item], sidecars: dict[str, Item], read: Read) -> list[Item]:
    return [item._replace(name=f"{shard}/{item.name}", label=_label_of(item, sidecars, read)) for item in images]


def _label_of(image: Item, sidecars: dict[str, Item], read: Read) -> str | None:
    if sidecar := sidecars.get(f"{_key(image.name)}.cls"):
        return read(sidecar).decode(errors="replace").strip() or None
    try:
        record = json.loads(read(sidecars[f"{_key(image.name)}.json"]))
        return next((str(record[key]) for key in LABEL_KEYS if isinstance(record.get(key), str | int)), None)
    except (KeyError, ValueError, AttributeError, RecursionError):
        return None
