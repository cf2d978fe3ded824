"""WebDataset shards: tars in which KEY.jpg has its label in KEY.cls or KEY.json."""

import json
import re
from collections.abc import Callable

from fastload.converters.source import Item

_SHARD_NAME = re.compile(r"(^|[-_/])\d{3,}(-of-\d+)?\.t")


def _key(name: str) -> str:
    folder, _, base = name.rpartition("/")
    return f"{folder}/{base.partition('.')[0]}".lstrip("/")


def is_shard(name: str, images: list[Item], sidecars: dict[str, Item]) -> bool:
    """Numbered archives of loose files are shards even without labels. ImageNet's n01440764.tar is a class."""
    loose = all("/" not in item.name for item in images)
    return any(f"{_key(item.name)}.cls" in sidecars for item in images) or (
        loose and bool(sidecars or _SHARD_NAME.search(name))
    )


def labelled(shard: str, images: list[Item], sidecars: dict[str, Item], read: Callable[[Item], bytes]) -> list[Item]:
    def label_of(key: str) -> str | None:
        if sidecar := sidecars.get(f"{key}.cls"):
            return read(sidecar).decode(errors="replace").strip() or None
        try:
            record = json.loads(read(sidecars[f"{key}.json"]))
            return next((str(record[name]) for name in ("label", "cls", "class") if record.get(name) is not None), None)
        except (KeyError, ValueError, AttributeError, RecursionError):
            return None

    return [item._replace(name=f"{shard}/{item.name}", label=label_of(_key(item.name))) for item in images]
