"""Which images vote and which are asked about. Where the data has no validation split, a share is held out."""

import numpy as np

from fastload.converters.encode.rasters.tiling import slide_of
from fastload.converters.source import Item
from fastload.converters.write.splits import hold_out, hold_out_groups, shuffled
from fastload.data.finding import open_bank_and_queries
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.features import Chosen, choose
from fastload.loader.image_set import ImageSet
from fastload.storage.cache import Cache
from fastload.storage.urls import Location

_HELD_OUT_SHARE = 0.2
_MOST_CANDIDATES = 250_000  # The share is taken from at most this many images, which gives 50,000 queries.


def open_splits(data: Location, cache: Cache) -> tuple[Chosen, Chosen]:
    """The training images and the queries. If the queries were held out, both are of the same ImageSet."""
    bank, queries = open_bank_and_queries(data, cache)
    sets = [ImageSet(bank), *([] if queries is None else [ImageSet(queries.numbered_after(bank.classes))])]
    for images in sets:
        if not images.has_class_labels():
            raise FastloadError(
                f"{images.data} has no class labels. Convert class folders, or pass --labels to convert."
            )
    return _held_out(sets[0]) if queries is None else (choose(sets[0]), choose(sets[1]))


def thinned(train: Chosen, most: int | None) -> Chosen:
    """A fair sample of at most `most` of the images."""
    images, indices = train
    if most is None or most >= len(indices):
        return train
    if len(indices) == len(images):
        return choose(images, most)
    return Chosen(images, np.sort(np.random.default_rng(0).choice(indices, most, replace=False)))


def _held_out(images: ImageSet) -> tuple[Chosen, Chosen]:
    """The share is that which `convert --val-fraction` would take: of every class, and by whole slides."""
    data, candidates = images.data, choose(images, _MOST_CANDIDATES).labelled().indices
    labelled = zip(candidates.tolist(), images.labels(candidates).tolist(), strict=True)
    items = shuffled([Item(data.source(index) or str(index), label, 0, index) for index, label in labelled])
    splits, has_tiles = {"train": items}, any(slide_of(item.name) != item.name for item in items)
    try:
        if has_tiles:
            hold_out_groups(splits, _HELD_OUT_SHARE, False, slide_of)
        else:
            hold_out(splits, _HELD_OUT_SHARE)
    except UsageError:
        raise FastloadError(
            f"{data} has no val or test split, and too few labelled {'slides' if has_tiles else 'images'} to hold "
            "some out. Convert it with a val/ folder."
        ) from None
    voters, queries = (np.sort([item.key for item in splits[name]]) for name in ("train", "val"))
    # An image beyond the candidates votes too, unless it might be a tile of a slide that is held out.
    others = voters if has_tiles else np.delete(np.arange(len(images)), queries)
    return Chosen(images, others), Chosen(images, queries)
