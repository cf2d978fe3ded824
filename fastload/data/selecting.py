"""Writing a selection of a data set's samples."""

import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.layout import PRESENT
from fastload.beton.mask_format import MASK_FIELD
from fastload.data import manifest
from fastload.data.data_set import DataSet, Source
from fastload.data.finding import SPLITS, open_split
from fastload.data.index import Integers
from fastload.data.parts import Part
from fastload.data.selection import KeptSamples, SelectedSplit, Selection, names_of_base
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.storage import folders
from fastload.storage.remote_file import PARALLEL_REQUESTS
from fastload.storage.urls import Location, Url, writable
from fastload.terminal import warn
from fastload.wording import counted, option

_AT_ONCE = 1 << 14  # This many samples' labels or masks are in work at a time.


def write_selection(
    data: DataSet,
    indices: Sequence[int] | NDArray[np.integer[Any]],
    out: Location,
    *,
    split: str = "train",
    classes: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, int]:
    """Makes `out` a data set of those samples of `data`, which is that split of one data set or selection.

    The other splits come along. With `classes`, every split keeps only the images of those. The one file that it writes
    appears whole or not at all. It returns how many images each split has; a split that is left with none is gone.
    """
    [source] = data.sources
    require_room(out, overwrite)
    chosen = np.unique(np.asarray(indices, np.int64))
    if len(chosen) and not 0 <= chosen[0] <= chosen[-1] < len(data):
        raise UsageError(f"{data} has {counted(len(data), 'image')}, so a sample's number must be below that.")
    names = _known_classes(source, classes)
    splits, counts = {}, {}
    for name, own in _all_splits(source, split).items():
        its_data = DataSet([own])
        kept = chosen if name == split else np.arange(len(own))
        if names:
            kept = kept[_has_one_of(its_data, names)[kept]]
        counts[name] = len(kept)
        if len(kept):
            splits[name] = _selected(its_data, kept, names)
        elif name == split:
            raise FastloadError(f"No image of {data} is left, so nothing was written. Select less strictly.")
    base = _folder_or_file(source.base or source, split)
    if isinstance(base, Url) and (base.user or base.query):
        warn(f'the credentials in the URL of {base} are not stored. Add them to "base" in {out / manifest.FILE_NAME}.')
    selection = Selection(base=names_of_base(base, out), splits=splits)
    try:
        folders.store(manifest.encode_selection(selection), out / manifest.FILE_NAME)
    except OSError as error:
        raise FastloadError(
            f"Cannot write to {out}: {error.strerror}. Name another folder with {option('out')}."
        ) from None
    return counts


def require_room(out: Location, overwrite: bool) -> None:
    """A list in a folder of betons would hide them, so even `overwrite` replaces only a selection."""
    if not writable(out, option("out")).is_dir() and (isinstance(out, Url) or out.exists()):
        raise UsageError(f"A selection is a folder, and {out} is a file's name. Name a folder with {option('out')}.")
    names = folders.names_in(out)
    has_list = manifest.FILE_NAME in names
    if any(".beton" in name for name in names) or (has_list and not manifest.is_selection(out)):
        raise FastloadError(f"{out} holds a converted data set. Name another folder with {option('out')}.")
    if has_list and not overwrite:
        raise FastloadError(
            f"{out} already holds a selection. Pass {option('overwrite', True)} to replace it, or name another "
            f"{option('out')}."
        )


def in_classes(data: DataSet, classes: Sequence[str]) -> NDArray[np.bool_]:
    """Says for each sample of one data set whether it has one of those classes."""
    [source] = data.sources
    return _has_one_of(data, _known_classes(source, classes))


def _known_classes(source: Source, wanted: Sequence[str]) -> list[str]:
    """Gives them in the data's own order and spelling."""
    known = source.class_names
    if wanted and not known:
        raise UsageError(f"{source.path} has no class labels. Leave out {option('classes')}.")
    spelt = [unicodedata.normalize("NFC", name) for name in known]
    names = [unicodedata.normalize("NFC", name) for name in wanted]
    for name in names:
        if name not in spelt:
            raise UsageError(f"{source.path} has no class {name!r}. {suggestion(name, known)}")
    return [own for own, name in zip(known, spelt, strict=True) if name in names]


def _has_one_of(data: DataSet, classes: Sequence[str]) -> NDArray[np.bool_]:
    numbers = np.flatnonzero(np.isin(data.sources[0].class_names, classes))
    found = np.zeros(len(data), bool)
    for start in range(0, len(data), _AT_ONCE):
        block = np.arange(start, min(start + _AT_ONCE, len(data)))
        if data.is_multi_label:
            found[block] = (data.label_vectors(block)[:, numbers] == PRESENT).any(1)
            continue
        parts, places = data.locate(block)
        for number, rows, entries in data.entries(parts, places):
            if (label := data.indexes[number].parts[0].label_field) is None:
                raise UsageError(f"{data} has no single field of class labels. Leave out {option('classes')}.")
            found[block[rows]] = np.isin(data.renumbered(entries.rows[label], parts[rows]), numbers)
    return found


def _folder_or_file(source: Source, split: str) -> Location:
    """A beton that is named for its split stands for its folder, which may hold the other splits."""
    return source.path.parent if source.is_lone and source.path.name == f"{split}.beton" else source.path


def _all_splits(source: Source, split: str) -> dict[str, Source]:
    place, cache = _folder_or_file(source, split), source.parts[0].cache
    if source.is_lone and place == source.path:
        return {split: source}
    found = {name: source if name == split else open_split(place, name, cache) for name in SPLITS}
    return {name: own for name, own in found.items() if own is not None}


def _selected(data: DataSet, indices: Integers, classes: Sequence[str]) -> SelectedSplit:
    """It refers to the base, also where `data` is itself a selection."""
    [source] = data.sources
    base, (parts, places) = source.base or source, data.locate(indices)
    by_part = np.split(places, np.searchsorted(parts, np.arange(1, len(base.parts))))
    drops_classes = source.drops_classes or (bool(classes) and list(classes) != source.class_names)
    return SelectedSplit(
        fingerprint=base.fingerprints[-1],
        parts=tuple(
            None if len(own) == len(part) else KeptSamples.of(part, own, _mask_pixels(part, own))
            for part, own in zip(base.parts, by_part, strict=True)
        ),
        classes=tuple(classes if classes and drops_classes else source.classes),
        mask_format=source.mask_format,
        drops_classes=drops_classes,
    )


def _mask_pixels(part: Part, places: Integers) -> list[int]:
    """Counts the pixels of each class in those samples' masks, and last the ignored ones."""
    if not (bins := len(part.facts.mask_pixels)):
        return []
    beton, total = part.whole(), np.zeros(bins, np.int64)

    def count(place: int) -> Integers:
        numbers = beton.value(MASK_FIELD, place).ravel().astype(np.intp)
        return np.bincount(np.minimum(numbers, bins - 1), minlength=bins)

    with ThreadPoolExecutor(PARALLEL_REQUESTS if part.is_remote else None) as threads:
        for start in range(0, len(places), _AT_ONCE):
            total += sum(threads.map(count, places[start : start + _AT_ONCE].tolist()))
    return total.tolist()
