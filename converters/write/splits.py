"""Holding out a validation split, and shuffling. Both depend only on names."""

import hashlib
from collections.abc import Callable

import numpy as np

from fastload.converters.source import Item
from fastload.errors import UsageError


def name_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest())


def shuffled(items: list[Item]) -> list[Item]:
    """Orders the items by a hash of their names.

    The order is the same on every machine, however its file system lists files.
    """
    keys = np.fromiter((name_hash(item.name) for item in items), np.uint64, len(items))
    return [items[index] for index in np.argsort(keys, kind="stable")]


def hold_out_groups(
    splits: dict[str, list[Item]], fraction: float, may_be_few: bool, group_of: Callable[[str], str]
) -> None:
    """Like `hold_out`, but the share is of whole slides or scenes."""
    groups = {
        name: shuffled(list({(group := group_of(item.name)): Item(group, item.label, 0) for item in items}.values()))
        for name, items in splits.items()
    }
    hold_out(groups, fraction, may_be_few, "slides or scenes")
    held, items = {group.name for group in groups["val"]}, splits["train"]
    splits["train"] = [item for item in items if group_of(item.name) not in held]
    splits["val"] = [item for item in items if group_of(item.name) in held]


def hold_out(splits: dict[str, list[Item]], fraction: float, may_be_few: bool = False, noun: str = "images") -> None:
    """Moves that share of every class from a shuffled train split to val.

    With `may_be_few`, these are only some of a data set's images, and a split may get none of them.
    """
    if "val" in splits or "train" not in splits:
        raise UsageError(
            f"--val-fraction splits a train split, but this source has: {', '.join(splits)}. Leave it out."
        )
    items = splits["train"]
    by_class = sorted(range(len(items)), key=lambda index: str(items[index].label))
    held = {
        index for place, index in enumerate(by_class) if int((place + 1) * fraction + 0.5) > int(place * fraction + 0.5)
    }
    if not may_be_few and not 0 < len(held) < len(items):
        raise UsageError(
            f"--val-fraction {fraction} of {len(items)} {noun} leaves a split empty. Choose another share."
        )
    splits["train"] = [item for index, item in enumerate(items) if index not in held]
    splits["val"] = [items[index] for index in sorted(held)]
