"""Which images vote and which are asked about. Where the data has no validation split, a fraction is held out."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fastload.beton.reader import Beton
from fastload.converters.write.shared_folders import in_shared_folders, is_grouped_by_file, question
from fastload.converters.write.splits import HoldOut
from fastload.data.data_set import DataSet
from fastload.data.finding import SPLITS, open_bank_and_queries, open_data, open_split, validation_beside
from fastload.data.groups import stored_groups
from fastload.errors import FastloadError
from fastload.evaluation.features import Chosen, choose
from fastload.loader.io.image_set import ImageSet
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.wording import option

_HELD_OUT_FRACTION = 0.2
_MOST_CANDIDATES = 250_000  # The fraction is taken from at most this many images, which gives 50,000 queries.


def open_splits(data: Location, cache: Cache) -> tuple[Chosen, Chosen]:
    """The training images and the queries. If the queries were held out, both are of the same ImageSet."""
    bank, queries = open_bank_and_queries(data, cache)
    sets = [ImageSet(bank), *([] if queries is None else [ImageSet(queries.numbered_after(bank.classes))])]
    for images in sets:
        if images.is_multi_label:
            raise FastloadError(
                f"An image of {images.data} may have several classes, and k-NN is for one. Train a head on the "
                f"backbone, with {option('adapt', 'head')}, and evaluate that."
            )
        if not images.class_count:
            raise FastloadError(
                f"{images.data} has no class labels. Convert class folders, or pass {option('labels')} to convert."
            )
    return _held_out(sets[0]) if queries is None else (choose(sets[0]), choose(sets[1]))


def open_queries(data: Location, cache: Cache) -> DataSet:
    """The val or test split, or else all of the data."""
    whole = open_data(data, cache, _only_held_out_split(data, cache))
    split = validation_beside(whole.sources[0], cache)
    return whole if split is None else DataSet([split])


def _only_held_out_split(data: Location, cache: Cache) -> str | None:
    """A folder that was converted for testing may have no train split."""
    if not data.is_dir():
        return None
    found = next((split for split in SPLITS if open_split(data, split, cache)), "train")
    return None if found == "train" else found


def first_parts(data: DataSet) -> list[str]:
    """For each source, a fingerprint that neither appending nor selecting changes."""
    return [source.beton_fingerprints[0] for source in data.sources]


def has_any_of(data: DataSet, source_fingerprints: Collection[str]) -> bool:
    """Whether one of its sources is one of those, or has grown or was selected from it."""
    own = (each for source in data.sources for each in (*source.fingerprints, *source.beton_fingerprints))
    return any(each in source_fingerprints for each in own)


def thinned(train: Chosen, most: int | None) -> Chosen:
    """A fair sample of at most `most` of the images."""
    images, indices = train
    if most is None or most >= len(indices):
        return train
    if len(indices) == len(images):
        return choose(images, most)
    return Chosen(images, np.sort(np.random.default_rng(0).choice(indices, most, replace=False)))


def _held_out(images: ImageSet) -> tuple[Chosen, Chosen]:
    """The fraction is that which `convert --val-fraction` would take, so a group stays whole."""
    data, candidates = images.data, choose(images, _MOST_CANDIDATES).labelled().indices
    groups, keys = zip(*_groups_and_keys(data, candidates), strict=True) if len(candidates) else ((), ())
    if has_groups := any(groups):
        _require_clear_groups(images, candidates)
    rule = HoldOut(_HELD_OUT_FRACTION)
    is_held_out = np.array(list(map(rule.takes, keys)), bool)
    if flaw := rule.flaw(set(compress(keys, ~is_held_out)), set(compress(keys, is_held_out))):
        raise FastloadError(
            f"{data} has no val or test split, and none can be held out. {flaw} Convert it with a val/ folder."
        )
    if is_held_out.all() or not is_held_out.any():
        raise FastloadError(
            f"{data} has no val or test split, and too few labelled {'slides or groups' if has_groups else 'images'} "
            "to hold some out. Convert it with a val/ folder."
        )
    voters, queries = np.sort(candidates[~is_held_out]), np.sort(candidates[is_held_out])
    # An image beyond the candidates votes too, unless it might belong to a group that is held out.
    others = voters if has_groups else np.delete(np.arange(len(images)), queries)
    return Chosen(images, others), Chosen(images, queries)


def _require_clear_groups(images: ImageSet, indices: NDArray[np.int64]) -> None:
    """Asks what `convert --val-fraction` would have asked."""
    groups_in, has_given_groups, files = lru_cache(1)(stored_groups), lru_cache(1)(_has_given_groups), set()
    for index, label in zip(indices.tolist(), images.labels(indices).tolist(), strict=True):
        beton, place = images.data.find(index)
        group = groups_in(beton)[place]
        if group and not has_given_groups(beton) and is_grouped_by_file(beton.source(place) or "", group):
            files.add((group, label))
    if shared := in_shared_folders(files):
        raise FastloadError(
            f"{images.data} has no val or test split, and holding one out {question(shared, 'convert it again with')}"
        )


def _has_given_groups(beton: Beton) -> bool:
    catalog = beton.intact_catalog()
    provenance = catalog.provenance() if catalog else None
    return provenance is not None and "group" in provenance.options


def _groups_and_keys(data: DataSet, indices: NDArray[np.int64]) -> Iterator[tuple[str | None, str]]:
    """The key decides a sample's side. FFCV's files store no paths, so their samples are named by their numbers."""
    groups_in = lru_cache(1)(stored_groups)  # The indices rise, so each beton comes up once.
    for index in indices.tolist():
        beton, place = data.find(index)
        group = groups_in(beton)[place]
        yield group, group or beton.source(place) or str(place)
