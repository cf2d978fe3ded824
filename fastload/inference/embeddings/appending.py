"""`embed --append`: computing only the vectors that a file lacks. Every row of the file keeps its number."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from fastload.beton.catalog import DIGEST_BYTES
from fastload.beton.layout import ABSENT, PRESENT, UNKNOWN
from fastload.data.classes import join_classes
from fastload.errors import UsageError
from fastload.files import as_unicode
from fastload.inference import vectors
from fastload.inference.embeddings import writing
from fastload.inference.embeddings.description import Description
from fastload.inference.embeddings.reading import EmbeddingFile, find
from fastload.inference.embeddings.writing import Blocks, Table
from fastload.inference.inputs import Digests, Indices, Inputs
from fastload.inference.job import Job
from fastload.inference.vectors import Rows
from fastload.terminal import say, warn
from fastload.wording import counted, examples, option

_COLUMNS = {"embeddings", "patches", "sources", "labels", "digests"}


def append(job: Job, inputs: Inputs, patches: bool, out: Path) -> None:
    old = EmbeddingFile(out, job.folder)
    description = old.description.extended_by(Description.of(job, inputs), out)
    _require_columns(old, patches)
    everything = np.arange(len(inputs))
    digests, old_labels = inputs.digests(everything), np.concatenate(list(old.blocks("labels")))
    classes, earlier_labels, own_labels = _joined_labels(old, old_labels, inputs)
    # Each image's vector is in one of the old rows, or else among the computed ones, which count on from those.
    origins = find(old.digests, digests)
    old_arrays: dict[str, Rows] = {name: old.array(name) for name in old.columns if name in ("embeddings", "patches")}
    computed, skipped = vectors.compute_some(job, inputs, np.flatnonzero(origins < 0), "data", patches=patches)
    vectors.report_skipped(inputs, skipped, len(inputs))
    images = np.setdiff1d(everything, list(skipped), assume_unique=True)
    origins[images[origins[images] < 0]] = len(old) + np.arange(computed["embeddings"].size)

    rows = _old_rows(old, inputs, digests, may_replace=len(description.places) == 1)[images]
    is_added = rows < 0
    is_changed = ~is_added & (old.digests[rows] != digests[images]).any(1)
    added, changed = int(is_added.sum()), int(is_changed.sum())
    rows[is_added] = len(old) + np.arange(added)
    if others := len(old) + added - len(np.unique(rows)):
        say(f"{counted(others, 'row is', 'rows are')} of images that {inputs.name} does not have. Those stay.")

    def updated(earlier: NDArray[Any], own: NDArray[Any]) -> NDArray[Any]:
        """A column with the old rows' values, and each image's own in its row."""
        column = np.concatenate([earlier, own[images[is_added]]])
        column[rows] = own[images]
        return column

    labels = updated(earlier_labels, own_labels)
    if not (added or changed) and classes == old.classes and np.array_equal(labels, old_labels, equal_nan=True):
        say(f"{out} already has all {counted(len(images), 'image')} of {inputs.name}.")
        return

    def names() -> Iterator[str]:
        return chain(_names(old), compress(inputs.sources(), np.isin(everything, images[is_added])))

    step, origin_of_row = writing.rows_per_block(old_arrays), updated(np.arange(len(old)), origins)
    columns = {
        **{name: _gathered(earlier, computed[name], origin_of_row, step) for name, earlier in old_arrays.items()},
        "sources": writing.blocks_of_names(names(), max(map(len, names())), step),
        "labels": writing.blocks_of(labels, step),
        "digests": writing.blocks_of(updated(old.digests, digests), step),
    }
    writing.write(out, Table(len(labels), columns, classes), description, job.folder)
    renewed = f", and renewed {changed:,} whose content had changed" if changed else ""
    say(f"Added {counted(added, 'image')} to {out}{renewed}. It has {counted(len(labels), 'row')}.")


def _require_columns(old: EmbeddingFile, patches: bool) -> None:
    if foreign := sorted(set(old.columns) - _COLUMNS):
        raise UsageError(
            f"Another program has added {examples(foreign)} to {old.path}, and new rows would lack that. Keep it in a "
            f"file of its own, or name another {option('out')}."
        )
    if patches != ("patches" in old.columns):
        has, fix = ("has no", "Leave out") if patches else ("has", "Pass")
        raise UsageError(f"{old.path} {has} features of patches. {fix} {option('patches', True)}.")


def _old_rows(old: EmbeddingFile, inputs: Inputs, digests: Digests, may_replace: bool) -> Indices:
    """Gives each image the row with its name and content, or else -1.

    If all rows were read from the same place as the images, a name with other content is a file that has changed, and
    with `may_replace` it gets that row. Elsewhere it may be another picture, as when two cameras count from 0001.jpg.
    """
    old_names, names = _hashed(_names(old)), _hashed(inputs.sources())
    rows = find(old_names ^ old.digests, names ^ digests)
    unmatched, unclaimed = np.flatnonzero(rows < 0), np.setdiff1d(np.arange(len(old)), rows)
    if not len(unclaimed):
        return rows
    places, firsts = np.unique(find(old_names[unclaimed], names[unmatched]), return_index=True)
    namesakes = unmatched[firsts[places >= 0]]
    if may_replace:
        rows[namesakes] = unclaimed[places[places >= 0]]
    elif len(namesakes):
        warn(
            f"{old.path} has other content under {counted(len(namesakes), 'name')} of {inputs.name}, such as "
            f"{inputs.source(int(namesakes[0]))}. It may come from another folder, so its rows stay beside the new."
        )
    return rows


def _names(file: EmbeddingFile) -> Iterator[str]:
    return (name for block in file.blocks("sources") for name in block.tolist())


def _hashed(names: Iterable[str]) -> Digests:
    """A name that is not UTF-8 is hashed as Parquet spells it."""
    hashes = (xxh3_128_digest(as_unicode(name).encode()) for name in names)
    return np.fromiter(hashes, f"V{DIGEST_BYTES}").view(np.uint8).reshape(-1, DIGEST_BYTES)


def _gathered(earlier: Rows, computed: Rows, origins: Indices, step: int) -> Blocks:
    for wanted in writing.blocks_of(origins, step):
        block, is_earlier = np.empty((len(wanted), *earlier.row_shape), np.float32), wanted < earlier.size
        block[is_earlier] = earlier.take(wanted[is_earlier])
        block[~is_earlier] = computed.take(wanted[~is_earlier] - earlier.size)
        yield block


def _joined_labels(
    old: EmbeddingFile, earlier: NDArray[Any], inputs: Inputs
) -> tuple[list[str], NDArray[Any], NDArray[Any]]:
    """Gives the old classes followed by the new ones, and in their terms the labels of the file and of the images."""
    own = inputs.labels(np.arange(len(inputs)))
    classes, numbers = join_classes(old.classes, inputs.classes)
    sides = [(earlier, range(len(old.classes))), (own, numbers or range(len(inputs.classes)))]
    if classes and all(_are_classes(labels, len(places)) for labels, places in sides):
        has_sets = any(labels.ndim == 2 for labels, _ in sides)
        earlier, own = (_renumbered(labels, places, len(classes), has_sets) for labels, places in sides)
    elif old.classes != list(inputs.classes) or (earlier.dtype, earlier.shape[1:]) != (own.dtype, own.shape[1:]):
        raise UsageError(
            f"The labels of {inputs.name} are of another kind than those in {old.path}, so one column cannot hold "
            f"both. Name another {option('out')}."
        )
    return classes, earlier, own


def _are_classes(labels: NDArray[Any], count: int) -> bool:
    if labels.ndim == 1:
        return labels.dtype.kind == "i" and labels.max() < count
    return labels.dtype == np.int8 and labels.shape[1:] == (count,)


def _renumbered(labels: NDArray[Any], places: Sequence[int], count: int, as_sets: bool) -> NDArray[Any]:
    """`places` has each of the labels' classes among all `count`. In a set, the other classes are unknown."""
    if not as_sets:
        return np.array([*places, -1])[labels.clip(min=-1)]
    if labels.ndim == 1:
        single = labels[:, None]
        labels = np.where(single < 0, UNKNOWN, np.where(single == np.arange(len(places)), PRESENT, ABSENT))
    sets = np.full((len(labels), count), UNKNOWN, np.int8)
    sets[:, list(places)] = labels
    return sets
