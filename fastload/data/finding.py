"""Opening the data that a user names: a beton, a converted folder, a selection, their URLs, a list, or a mixture."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastload.beton.file import UNFINISHED, open_file, open_named_file, require_finished
from fastload.beton.reader import Beton
from fastload.data import manifest
from fastload.data.data_set import DataSet, Source
from fastload.data.manifest import Manifest
from fastload.data.mixture import Mixture
from fastload.data.parts import Part
from fastload.data.selection import Selection
from fastload.errors import FastloadError, UsageError, require_choice
from fastload.storage import folders
from fastload.storage.cache import Cache
from fastload.storage.replies import AccessDeniedError, EmptyRangeError, MissingObjectError
from fastload.storage.urls import Location, Url, location_of
from fastload.storage.web import BETON_START
from fastload.terminal import warn
from fastload.wording import examples

SPLITS = ("train", "val", "test")
# Of a list of more betons than this, none stays open with its whole index.
_MOST_HELD_BETONS = 8
_PARALLEL_CHECKS = 64


def converted_sets() -> list[Path]:
    marks = ("train.beton", manifest.FILE_NAME, "part-*-of-*.json", UNFINISHED)
    converted = {path.parent for mark in marks for path in Path().glob(f"betons/*/{mark}")}
    return sorted([*converted, *Path().glob("betons/*.beton")])


def only_converted_set() -> Path:
    found = converted_sets()
    if not found:
        raise UsageError("There is no data set under betons/. Run `fastload convert FOLDER` first, or name a beton.")
    if len(found) > 1:
        raise UsageError(f"There are several data sets. Name one of: {', '.join(map(str, found))}.")
    return found[0]


def open_data(data: Any, cache: Cache, split: str | None = None) -> DataSet:
    """`split` chooses among the splits of folders, and is "train" by default."""
    named, weights = (data.sources, data.weights) if isinstance(data, Mixture) else (data, ())
    named = named if isinstance(named, list | tuple) else [named]
    if not named:
        raise UsageError("The list of data sets is empty. Name a beton, a converted folder or a URL.")
    stay_open = len(named) <= _MOST_HELD_BETONS
    sources = [_open_source(name, cache, split, stay_open) for name in named]
    return DataSet(sources, weights)


def read_manifest(folder: Location) -> Manifest | None:
    """None for plain betons and for a selection. If partitions of `convert --part` are missing, it raises."""
    listed = _read_list(folder)
    return None if isinstance(listed, Selection) else listed or _joined_partitions(folder)


def open_split(folder: Location, split: str, cache: Cache, stays_open: bool = True) -> Source | None:
    if not isinstance(listed := _read_list(folder), Selection):
        return _open_stored_split(folder, listed, split, cache, stays_open)
    if split not in listed.splits:
        return None
    return listed.splits[split].applied_to(_open_base(folder, listed, split, cache, stays_open), folder)


def _open_base(folder: Location, selection: Selection, split: str, cache: Cache, stays_open: bool) -> Source:
    """Opens that split as it was when the selection was made, at the first of the named places that has it."""
    problems = []
    for place in selection.places_of_base(folder):
        found = None
        try:
            if place.is_dir() and not isinstance(listed := _read_list(place), Selection):
                found = _open_stored_split(place, listed, split, cache, stays_open)
            elif not place.is_dir() and place.exists():
                found = Source.of(Beton.over(open_file(place, cache)), cache, stays_open)
        except (FastloadError, OSError) as error:
            problems.append(f"  {place} cannot be used: {error}")
            continue
        if found is None:
            problems.append(f"  {place} is missing, or holds no betons of a {split} split.")
        elif (base := found.as_it_was(selection.splits[split].fingerprint)) is None:
            problems.append(f"  {place} has another {split} split than was selected from, as after converting again.")
        else:
            return base
    raise FastloadError(
        f"{folder} is a selection, and the data set that holds its images was not found.",
        *problems,
        f'If that has moved, write its path or URL as "base" at the top of {folder / manifest.FILE_NAME}. If it was '
        "replaced, put the old one back, or run `fastload select` again.",
    )


def _open_stored_split(
    folder: Location, listed: Manifest | None, split: str, cache: Cache, stays_open: bool
) -> Source | None:
    if listed is None and is_there(file := folder / f"{split}.beton"):
        return Source.of(Beton.over(open_file(file, cache)), cache, stays_open)
    listed = listed or _joined_partitions(folder)
    return listed_source(folder, listed, split, cache) if listed and listed.splits.get(split) else None


def is_there(file: Location) -> bool:
    """Whether a file that a converted folder may lack is there. If the server will not say, the user is told."""
    try:
        if not _is_beside_a_shared_link(file):
            return file.exists()
    except AccessDeniedError:
        if file.name in folders.visible_names_in(file.parent):
            raise
    _warn_of_denial(file)
    return False


def _is_beside_a_shared_link(file: Location) -> bool:
    """A file host's link may give its one beton under any name, which would make the train split its own validation."""
    if isinstance(file, Url) and file.query:
        with suppress(AccessDeniedError, MissingObjectError, EmptyRangeError):
            return bytes((file.parent / manifest.FILE_NAME).read_range(0, len(BETON_START))[0]) == BETON_START
    return False


def _read_list(folder: Location) -> Manifest | Selection | None:
    try:
        return manifest.read_any(file := folder / manifest.FILE_NAME)
    except AccessDeniedError:
        # If the train split cannot be read either, it is the credentials that are wrong.
        if file.name in folders.visible_names_in(folder) or not (folder / "train.beton").exists():
            raise
    _warn_of_denial(file)
    return None


def _joined_partitions(folder: Location) -> Manifest | None:
    return manifest.from_partitions(folder) if folders.visible_names_in(folder) else None


@functools.cache
def _warn_of_denial(file: Location) -> None:
    loss = "the parts that it would list" if file.name == manifest.FILE_NAME else "that split"
    if isinstance(file, Url) and file.is_read_only:
        problem = f"the server neither gives {file} nor says that it is missing"
        fix = "use a URL that opens the whole folder; to end this warning, let the server answer 404"
    else:
        problem = f"{file} is denied, and its folder cannot be listed, so nothing shows whether it exists"
        fix = "allow reading it; to end this warning, allow listing, as with s3:ListBucket"
    warn(f"{problem}. Going on without {loss}. If it does exist, {fix}.")


def listed_source(folder: Location, listed: Manifest, split: str, cache: Cache) -> Source:
    fields = tuple(kind.field for kind in listed.fields)
    parts = tuple(Part(folder / facts.file, facts, facts.own_fields(fields), cache) for facts in listed.splits[split])
    with ThreadPoolExecutor(_PARALLEL_CHECKS) as threads:
        sizes = list((threads.map if isinstance(folder, Url) else map)(folders.size_of, [p.path for p in parts]))
    if missing := [part.facts.file for part, size in zip(parts, sizes, strict=True) if size is None]:
        require_finished(folder)
        raise FastloadError(
            f"{folder} lacks {examples(missing)}, which its {manifest.FILE_NAME} lists. Copy what is missing there, or "
            "convert it again."
        )
    for part, size in zip(parts, sizes, strict=True):
        if size != part.facts.size:
            raise part.other_data_error()
    return Source(folder, parts, listed.classes, listed.pixels, listed.mask_format)


def validation_beside(source: Source, cache: Cache) -> Source | None:
    """The validation split of a train split's folder, or failing that its test split."""
    folder = source.path
    if source.is_lone:
        if source.path.name != "train.beton":
            return None
        folder = source.path.parent
    found = open_split(folder, "val", cache)
    return open_split(folder, "test", cache) if found is None else found


def open_bank_and_queries(data: Location, cache: Cache) -> tuple[DataSet, DataSet | None]:
    """The images that vote in a k-NN, and those that it is asked about, if the data has a split for that."""
    names_queries = data.name in ("val.beton", "test.beton")
    bank = open_data(data.parent if names_queries else data, cache)
    queries = open_data(data, cache).sources[0] if names_queries else validation_beside(bank.sources[0], cache)
    return bank, None if queries is None else DataSet([queries])


def data_name(data: Location) -> str:
    """Names the data, for the folder of a run on it."""
    return data.absolute().name if data.is_dir() else beton_name(data)


def beton_name(file: Location) -> str:
    return file.absolute().parent.name if file.stem == "train" else file.stem


def _open_source(name: Any, cache: Cache, split: str | None, stays_open: bool) -> Source:
    if not isinstance(name, Beton | Url | str | os.PathLike):
        raise UsageError(f"Expected a path, a URL, a list of these or a Mixture, not a {type(name).__name__}.")
    location = None if isinstance(name, Beton) else location_of(name)
    if location is not None and location.is_dir():
        source = open_split(location, split or "train", cache, stays_open)
        if source is None:
            raise _no_such_split(location, split)
        return source
    if split is not None and (location is None or location.exists()):
        raise UsageError("split chooses a file of a converted folder. Name the folder, or leave split out.")
    if location is None:
        assert isinstance(name, Beton)
        return Source.of(name, cache)
    return Source.of(Beton.over(open_named_file(location, cache)), cache, stays_open)


def _no_such_split(folder: Location, split: str | None) -> FastloadError:
    require_finished(folder)
    listed = _read_list(folder) or _joined_partitions(folder)
    betons = [name for name in folders.names_in(folder) if name.endswith(".beton")]
    splits = list(listed.splits) if listed else [name.removesuffix(".beton") for name in betons]
    if splits and (split or listed):
        require_choice("split", split or "train", splits)
    inner = sorted(folder.glob("*/train.beton")) if isinstance(folder, Path) else []
    if others := [folder / name for name in betons] or inner:
        return FastloadError(f"{folder} has no train.beton. Name the file to use, such as {others[0]}.")
    if isinstance(folder, Url):
        return FastloadError(f"{folder} holds neither train.beton nor {manifest.FILE_NAME}. Check the URL.")
    return FastloadError(f"{folder} holds no beton file. Convert it first: fastload convert {folder}")
