"""Groups: samples that must never lie on both sides of a split, such as a slide's tiles or a patient's images."""

import hashlib
import re

import numpy as np
from numpy.typing import NDArray

from fastload.beton.reader import Beton

_FIRST_GROUP = 1 << 62  # No sample has an index this high, so a sample without a group can go by its index.
_PLACE = re.compile(r"#[a-z]+=[\d.]+(,[a-z]+=[\d.]+)*$")


def file_of(name: str) -> str:
    """Gives the file that a tile, a frame or a slice was cut from, which its name says. Other names stay."""
    return _PLACE.sub("", name) if "#" in name else name


def stored_groups(beton: Beton) -> list[str | None]:
    """Gives each sample's group. Earlier releases stored none, but a tile's name says its slide."""
    catalog = beton.intact_catalog()
    if catalog and not catalog.has_origins:
        return [None if file_of(name) == name else file_of(name) for name in beton.sources()]
    return (catalog and catalog.groups) or [None] * len(beton)


def group_numbers(beton: Beton) -> NDArray[np.int64]:
    """Numbers the samples' groups by a hash of their names, which is the same in every part. It is -1 without one."""
    groups = stored_groups(beton)
    numbers = {group: -1 if group is None else _number_of(group) for group in set(groups)}
    return np.array([numbers[group] for group in groups], np.int64)


def _number_of(group: str) -> int:
    digest = hashlib.blake2b(group.encode(errors="surrogateescape"), digest_size=8).digest()
    return _FIRST_GROUP + int.from_bytes(digest) % _FIRST_GROUP
