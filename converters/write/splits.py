"""Holding out a validation split, and shuffling. Both depend only on names."""

import hashlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from fastload.converters.file_types import is_image_name
from fastload.converters.labels.names import IMAGE_WORDS, split_named, words
from fastload.converters.samples import name_hash
from fastload.converters.source import SPLITS, Item
from fastload.wording import examples

# A folder whose name has only these words tells no sample from another. The sides depend on this set.
_GENERIC_WORDS = IMAGE_WORDS | {"data", "scans", "slices", "dicom", "png", "tif", "tiff"}
# The ends of the paths cannot divide a set if there are fewer than this many, and each stands for that many paths.
_ENOUGH_ENDS, _PATHS_PER_END = 20, 4


def shuffled(items: list[Item]) -> list[Item]:
    """Orders the items by a hash of their names.

    The order is the same on every machine, however its file system lists files.
    """
    keys = np.fromiter((name_hash(item.name) for item in items), np.uint64, len(items))
    return [items[index] for index in np.argsort(keys, kind="stable")]


@dataclass(frozen=True)
class HoldOut:
    """Decides a sample's side from its key, which is its group's path or else its own.

    No other sample and no label has a say, so the side stays as the source grows, and is the same on every machine.
    Only the end of the path counts, so the side also stays when the source is named from further up.
    """

    fraction: float

    def takes(self, key: str) -> bool:
        return self._draw(key) < self.fraction

    def flaw(self, kept: Collection[str], taken: Collection[str]) -> str | None:
        """Says why the split of these distinct keys is unsound, if it is. Keys that end alike share one draw."""
        count = len(kept) + len(taken)
        by_chance = 3 * math.sqrt(count * self.fraction * (1 - self.fraction))
        tolerated = max(by_chance, count * min(self.fraction, 1 - self.fraction) / 2)
        is_lopsided, ends = abs(len(taken) - count * self.fraction) > tolerated, Counter[str]()
        for key in chain(kept, taken):
            ends[_end_of(key)] += 1
            if len(ends) >= _ENOUGH_ENDS and not is_lopsided:
                return None
        if len(ends) == count or not (is_lopsided or count >= _PATHS_PER_END * len(ends)):
            return None
        [(end, alike)] = ends.most_common(1)
        paths = examples(sorted(key for key in chain(kept, taken) if _end_of(key) == end), 2)
        return (
            f"An image's side is drawn from the end of its path, and too many paths end alike: {alike:,} in "
            f"{end.lstrip('/')}, such as {paths}."
        )

    def advice(self, keys: Iterable[str]) -> str:
        """Says which fractions would give each side something."""
        draws = list(map(self._draw, keys))
        least, most = (math.floor(100 * min(draws, default=1)) + 1) / 100, math.floor(100 * max(draws, default=0)) / 100
        if least > most:
            return "Add images, or leave it out."
        return f"Choose a share from {least:g} to {most:g}, or put the validation images into a val folder."

    def _draw(self, key: str) -> float:
        """A number from 0 to 1. It is independent of the hashes that order the samples and deal them out to parts."""
        text = unicodedata.normalize("NFC", _end_of(key))
        digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=6, person=b"val").digest()
        return int.from_bytes(digest) / 2**48


def key_of(item: Item) -> str:
    return item.group or item.name


def reassigned(splits: Mapping[str, list[Item]], side_of: Callable[[Item, str], str]) -> dict[str, list[Item]]:
    """`side_of` is given each item with its present split."""
    result: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for split, items in splits.items():
        for item in items:
            result[side_of(item, split)].append(item)
    return {split: items for split, items in result.items() if items or split in splits}


def _end_of(path: str) -> str:
    """The extension does not count, so an image keeps its side when it is saved in another format."""
    above, _, file = path.rpartition("/")
    stem = file.rpartition(".")[0] if is_image_name(file) else file
    return f"{_telling_folders(above)}/{stem}"


@lru_cache(4096)
def _telling_folders(folder: str) -> str:
    """Gives the last folder, and as many above it as it takes to reach a name of its own, as in patient7/images.

    A split's folder ends the search, since what lies above it is only where the source was put.
    """
    telling: list[str] = []
    for name in reversed(folder.split("/")):
        if split_named(name):
            break
        telling.insert(0, name)
        if not (own := words(name)) or not _GENERIC_WORDS.issuperset(own):
            break
    return "/".join(telling)
