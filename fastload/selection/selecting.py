"""The steps of `fastload select`, in their order. Each drops some of the images that those before it have left."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.arguments import AnyPath
from fastload.converters.labels.exclusions import NameList
from fastload.data.data_set import DataSet
from fastload.data.finding import open_data
from fastload.data.selecting import in_classes, require_room, write_selection
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.devices import allowing_tf32, inference_devices
from fastload.files import make_output_folder, publish
from fastload.inference.embeddings import writing
from fastload.inference.inputs import Indices, Inputs, StoredInputs
from fastload.inference.job import working_folder
from fastload.inference.neighbours import Points
from fastload.inference.vectors import Rows
from fastload.selection import balancing, hierarchy, page
from fastload.selection.duplicates import find_copies
from fastload.selection.embedded import Avoided, Embedder, names_among
from fastload.selection.fates import Fate, Fates
from fastload.selection.resemblance import find_alike
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.terminal import say, warn
from fastload.wording import counted, examples, option

TABLE, PAGE = "selection.csv", "selection.html"
_SIZES_AT_ONCE = 1 << 16


class Criteria(NamedTuple):
    """The options of `select` that say which images to drop."""

    classes: str | Sequence[str] | None
    keep: AnyPath | None
    drop: AnyPath | None
    not_like: Sequence[AnyPath]
    likeness: float
    dedupe: float | None
    balance: int | None

    @property
    def need_vectors(self) -> bool:
        return bool(self.not_like or self.dedupe or self.balance)


def select(
    place: Location,
    out: Path,
    criteria: Criteria,
    model: AnyPath | None,
    vector_file: AnyPath | None,
    overwrite: bool,
    cache: Cache,
) -> None:
    _require_room(out, overwrite)
    if model is not None and Path(model).suffix.lower() in writing.SUFFIXES:
        raise UsageError(f"{model} holds vectors, and is no model. Pass {option('vectors', model)} instead.")
    data = open_data(place, cache)
    if not len(data):
        raise FastloadError(f"{place} holds no images. Name a data set that has some.")
    inputs, fates, avoided = StoredInputs(data, str(place)), Fates(len(data)), list[Avoided]()
    if classes := _class_names(criteria.classes, data):
        fates.drop(np.flatnonzero(~in_classes(data, classes)), Fate.CLASSES)
        _report(fates, option("classes"))
    if criteria.keep is not None:
        fates.drop(np.flatnonzero(~_is_listed(NameList(Path(criteria.keep), "keep"), inputs, place)), Fate.KEEP)
        _report(fates, option("keep", criteria.keep))
    if criteria.drop is not None:
        fates.drop(np.flatnonzero(_is_listed(NameList(Path(criteria.drop), "drop"), inputs, place)), Fate.DROP)
        _report(fates, option("drop", criteria.drop))
    with working_folder(out.resolve(), appends=True) as scratch, ExitStack() as cleanup:
        if criteria.need_vectors:
            cleanup.enter_context(allowing_tf32(False))
            embedder = Embedder(model, out.resolve().parent, scratch, cache, cleanup)
            vectors, avoided = embedder.vectors(data, inputs, vector_file, criteria.not_like)
            _drop_by_vectors(fates, inputs, vectors, avoided, criteria, scratch)
        avoided_names = names_among(avoided, fates.partners[fates.having(Fate.NOT_LIKE)])
        fates.write(scratch / TABLE, inputs, avoided_names)
        page.write(scratch / PAGE, f"Selected from {place}", fates, inputs, avoided, avoided_names)
        make_output_folder(out)
        kept = fates.having(Fate.KEPT)
        counts = write_selection(data, kept, out, classes=classes, overwrite=overwrite)
        for name in (TABLE, PAGE):
            publish(scratch / name, out / name)
    for split, count in counts.items():
        if not count:
            warn(f"the {split} split has no image of those classes, so {out} has no such split.")
    say(f"Kept {len(kept):,} of {counted(len(data), 'image')} in {out}. {out / PAGE} shows which, and why.")


def _require_room(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Name a folder with {option('out')}.")
    require_room(out, overwrite)
    for path in (out / TABLE, out / PAGE):
        if path.exists() and not overwrite:
            raise FastloadError(f"{path} already exists. Pass {option('overwrite', True)} to replace it.")


def _class_names(given: str | Sequence[str] | None, data: DataSet) -> list[str]:
    """A text has names between commas, unless it is itself the name of a class."""
    if isinstance(given, str):
        return [given] if given in data.classes else [name.strip() for name in given.split(",")]
    return [] if given is None else list(given)


def _is_listed(listed: NameList, inputs: Inputs, place: Location) -> NDArray[np.bool_]:
    names = list(inputs.sources())
    found, unknown, where = listed.match(names, place if isinstance(place, Path) else None, str(place))
    if unknown:
        raise FastloadError(
            f"No training image of {place} fits {counted(len(unknown), 'name')} in {where}: "
            f"{examples(map(repr, unknown))}. Correct or delete {'it' if len(unknown) == 1 else 'them'}. Only the "
            "train split is thinned, so in place of an image of another split, name its copy in train."
        )
    return np.fromiter((name in found for name in names), bool)


def _drop_by_vectors(
    fates: Fates, inputs: Inputs, vectors: Rows, avoided: list[Avoided], criteria: Criteria, scratch: Path
) -> None:
    """Images to avoid go before copies, so that no copy is dropped for an original that then goes too."""
    devices, random = inference_devices(), np.random.default_rng(0)

    def left() -> Points:
        return Points(vectors, fates.having(Fate.KEPT))

    if avoided:
        alike = find_alike(left(), [each.vectors for each in avoided], criteria.likeness, devices)
        fates.drop_seconds(alike, Fate.NOT_LIKE)
        _report(fates, f"{option('not_like')} with {option('likeness', criteria.likeness)}")
    if criteria.dedupe:
        copies, is_exact = find_copies(left(), _pixels(inputs, left().indices), criteria.dedupe, devices, scratch)
        fates.drop_seconds(copies, Fate.DEDUPE)
        _report(fates, option("dedupe", criteria.dedupe))
        if not is_exact:
            say("So many images are searched by cells, which may miss a few copies.")
    points = left()
    if criteria.balance and criteria.balance < len(points):
        levels = hierarchy.build(points, random, devices[0], scratch)
        fates.drop(points.indices[~balancing.draw(levels, criteria.balance, random)], Fate.BALANCE)
        fates.set_clusters(points.indices, hierarchy.top_clusters(levels))
        sizes = ", ".join(f"{level.max() + 1:,}" for level in levels)
        _report(fates, f"{option('balance', criteria.balance)}, with levels of {sizes} clusters,")
        return
    if criteria.balance:
        warn(f"{option('balance', criteria.balance)} drops nothing, with only {counted(len(points), 'image')} left.")
    for_the_page = min(hierarchy.level_sizes(len(points))[-1], page.MOST_CLUSTERS)
    fates.set_clusters(points.indices, hierarchy.cluster(points, for_the_page, random, devices[0])[1])


def _pixels(inputs: Inputs, indices: Indices) -> Indices:
    starts = range(0, len(indices), _SIZES_AT_ONCE)
    return np.concatenate([inputs.sizes(indices[start : start + _SIZES_AT_ONCE]).prod(1) for start in starts])


def _report(fates: Fates, step: str) -> None:
    """Says what the latest step has done, and stops if it has left nothing."""
    dropped, left = (len(fates.having(fate)) for fate in (fates.applied[-1], Fate.KEPT))
    if not left:
        raise FastloadError(f"{step} leaves no image, so nothing was selected. Check that option.")
    say(f"{step} drops {counted(dropped, 'image')}, and leaves {left:,}.")
