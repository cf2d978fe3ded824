"""Opening a path: the first source that finds its files lists them, and the plan gives them their meaning."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastload.converters.encode.rasters import band_files
from fastload.converters.file_types import is_nifti_name, is_video_name
from fastload.converters.labels import annotation_files, imagenet, plan
from fastload.converters.labels.listing import Ignored, Listing, summary_of_files
from fastload.converters.labels.tables import Table
from fastload.converters.masks.finding import MaskFinder, MaskSet, held_out_by_masks
from fastload.converters.masks.options import MaskOptions
from fastload.converters.samples import Samples
from fastload.converters.source import Item
from fastload.converters.sources import checks, registry, sidecars, webdataset
from fastload.converters.sources.file_source import Files, Reading
from fastload.errors import FastloadError, UsageError
from fastload.terminal import progress
from fastload.wording import counted, examples, option

_ON_NIFTI = f"Convert them to slices, with {option('slices', 16)} or {option('slices', 'all')}."


def open_source(path: Path, reading: Reading, cleanup: ExitStack) -> Samples:
    listing, root = _listed(path, reading, cleanup)
    return _planned(_with_joined_bands(listing, reading), path, root, reading)


def open_with_masks(path: Path, reading: Reading, options: MaskOptions, cleanup: ExitStack) -> tuple[Samples, MaskSet]:
    """The samples are the images that have a mask."""
    # An image and its mask would fall to different partitions. The plan need not look for masks again.
    reading = reading._replace(partition=None, layout=replace(reading.layout, masks_are_samples=True))
    listing, root = _listed(path, reading, cleanup)
    finder = MaskFinder(path, root, options, reading.layout)
    found = finder.set_aside(listing, lambda place: _listed(place, reading._replace(takes_any_file=False), cleanup)[0])
    listing, masks = finder.paired(_with_joined_bands(found.rest, reading), found)
    samples = held_out_by_masks(_planned(listing, path, root, reading), masks)
    return replace(samples, unpaired=masks.unpaired), masks


def _listed(path: Path, reading: Reading, cleanup: ExitStack) -> tuple[Listing, Path]:
    """Also gives the folder that the files' names count from."""
    if not path.exists():
        raise FastloadError(f"{path} does not exist. Name a folder of images, an archive, or Parquet or NumPy files.")
    root = imagenet.images_folder(path) if path.is_dir() else path.parent
    with progress(None, visible=not reading.quiet, passing=True) as show:
        counter = itertools.count(1)

        def count_one() -> None:
            if (count := next(counter)) % 256 == 0:
                show(0, f"Listing {path}: {counted(count, 'file')} so far")

        # The files of one sample would fall to different partitions.
        reading = reading._replace(partition=None) if reading.band_pattern or reading.layout.has_volumes else reading
        listing = _list(Files(path, root, reading, cleanup, count_one))
        is_partial = listing.details.overlooked or listing.details.all_shards
        if is_partial and plan.needs_all_names(listing, reading.layout, _lists_above(root)):
            reading.tell("Tables or masks must be matched to the images, so this part lists the whole source.")
            listing = _list(Files(path, root, reading._replace(partition=None), cleanup, count_one))
    if path.is_dir() and root != path:
        listing = replace(listing, layout=f"Kaggle's ImageNet, with the images under {root.relative_to(path)}")
        listing = listing.noting("Of the files outside that folder, only a list of validation labels is read.")
    listing = _without_sidecars(listing if reading.layout.has_volumes else _without_nifti(listing))
    if not (listing.items or listing.details.all_shards):
        raise _no_image(path, listing.others, reading)
    return listing.noting(*_on_unused_videos(listing.others, reading)), root


def _lists_above(root: Path) -> list[Table]:
    return [Table.on_disk(file, root) for file in imagenet.labels_above(root)]


def _planned(listing: Listing, path: Path, root: Path, reading: Reading) -> Samples:
    named = _named_table(listing, root, reading)
    is_outer = named and Path(named.name).is_file() and (path.is_file() or named.folder.startswith(".."))
    beside = _beside_outer_table(named, root, reading) if is_outer and named else []
    samples = plan.make_samples(listing, reading.layout, plan.GivenTables(named, beside, _lists_above(root)))
    return replace(samples, read=partial(checks.checked_read, samples.source))


def _list(files: Files) -> Listing:
    source = next((kind(files, paths) for kind in registry.SOURCES if (paths := kind.find(files))), None)
    if source is None:
        raise _no_image(files.path, files.others, files.reading)
    items, others = list(source.samples()), source.other_files()
    checks.check_items(source, items)
    notes = [*(files.folder.notes if files.folder else ()), *source.details.notes, *files.ignored.notes()]
    details = replace(source.details, notes=notes)
    folders = files.folder.folders if files.folder and not details.is_archive else ()
    listing = Listing(source, source.name, details, items, source.is_tree, folders, others, files.read_other)
    return webdataset.as_img2dataset_folders(listing, files.reading.layout) or listing


def _no_image(path: Path, others: Sequence[Item], reading: Reading) -> FastloadError:
    if volumes := [item.name for item in others if is_nifti_name(item.name)]:
        return FastloadError(f"Found no 2-D image in {path}, but volumes: {examples(volumes)}. {_ON_NIFTI}")
    found = f", only other files: {examples(summary_of_files(others), 5)}" if others else ": it has none"
    hint = f" that {option('ignore')} leaves" if reading.layout.ignore else ""
    [advice] = _on_unused_videos(others, reading) or ["Name a folder or an archive of images."]
    return FastloadError(f"Found no image{hint} in {path}{found}. {advice}")


def _on_unused_videos(others: Sequence[Item], reading: Reading) -> list[str]:
    if not (names := [item.name for item in others if is_video_name(item.name)]):
        return []
    advice = f"`fastload convert` with {option('every', 1)} takes a frame a second."
    if reading.takes_videos:
        advice = "Videos are read only as files of their own, apart from archives and shards. Unpack or move them."
    return [f"Left out {counted(len(names), 'video')}: {examples(names)}. {advice}"]


def _without_nifti(listing: Listing) -> Listing:
    if not (volumes := [item for item in listing.tree if is_nifti_name(item.name)]):
        return listing
    images = [item for item in listing.tree if not is_nifti_name(item.name)]
    return replace(listing, items=images, others=[*listing.others, *volumes]).noting(
        f"{counted(len(volumes), 'NIfTI file is', 'NIfTI files are')} left out. {_ON_NIFTI}"
    )


def _without_sidecars(listing: Listing) -> Listing:
    """Some slides keep their pixels in further files, which are no samples, and in a folder, which is no class."""
    owned = sidecars.owned_files([*listing.tree, *listing.others], listing.read_other)
    if not owned:
        return listing
    items, others = ([item for item in files if item.name not in owned] for files in (listing.items, listing.others))
    emptied = {name.rpartition("/")[0] for name in owned} - {item.name.rpartition("/")[0] for item in items}
    folders = [name for name in listing.folders if name not in emptied]
    return replace(listing, items=items, others=others, folders=folders)


def _with_joined_bands(listing: Listing, reading: Reading) -> Listing:
    if reading.band_pattern is None:
        return listing
    if not listing.tree:
        raise UsageError(f"{option('bands')} joins the files of a folder or an archive, and this is {listing.layout}.")
    samples, unused, note = band_files.join(listing.tree, reading.band_pattern, reading.band_names)
    # Folders that are samples or bands are no classes.
    above = {item.name[:end] for item in samples for end, letter in enumerate(item.name) if letter == "/"}
    folders = [name for name in listing.folders if name in above]
    return replace(listing, items=samples, folders=folders, others=[*listing.others, *unused]).noting(note)


def _beside_outer_table(named: Table, root: Path, reading: Reading) -> list[Table]:
    """A search of the source would miss test.csv beside a train.csv that lies outside."""
    ignored, files = Ignored(reading.layout.ignore), annotation_files.tables_of_other_splits(Path(named.name))
    return [Table.on_disk(file, root, named.encoding) for file in files if not ignored(os.path.normpath(file))]


def _named_table(listing: Listing, root: Path, reading: Reading) -> Table | None:
    """The table of --labels is a file on disk, or else one within the source."""
    file, encoding = reading.layout.labels, reading.layout.labels_encoding
    if isinstance(file, bool):
        return None
    if file.is_file():
        return Table.on_disk(file, root, encoding)
    others = listing.others_by_name
    members = [item for name, item in others.items() if f"/{name}".endswith(f"/{file.as_posix()}")]
    if member := others.get(file.as_posix()) or (members[0] if len(members) == 1 else None):
        return listing.table(member, encoding)
    raise FastloadError(
        f"{option('labels', file)} is not a file. Name a table of paths and labels, or pass {option('labels', 'none')}."
    )
