"""What a converted folder holds, read without a loader."""

from fastload.data.finding import SPLITS, open_split
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of


def samples_in(out, split="train"):
    """Each sample by its path. The list is sorted, and is None if there is no such split."""
    if (source := open_split(location_of(out), split, Cache(limit_gb=0))) is None:
        return None
    betons = [part.whole() for part in source.parts]
    pairs = [(name, beton[place]) for beton in betons for place, name in enumerate(beton.sources())]
    return sorted(pairs, key=lambda pair: pair[0])


def names_in(out):
    """The sorted paths of each split."""
    found = {split: samples_in(out, split) for split in SPLITS}
    return {split: [name for name, _ in samples] for split, samples in found.items() if samples}
