"""From `--masks` to each image's mask, and to the table that names the masks' classes."""

import io
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fastload.converters.file_types import is_image_name, is_nifti_name
from fastload.converters.labels.listing import Ignored, Listing
from fastload.converters.labels.masks import MASK_WORDS, find_masks, has_mask_word
from fastload.converters.labels.names import UnclearLayoutError, declared_split, stem_of, without_split, words
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import Table
from fastload.converters.masks import class_tables, coco, pairing
from fastload.converters.masks.class_tables import ClassTable
from fastload.converters.masks.mask_images import MaskImage, open_mask
from fastload.converters.masks.options import MaskOptions, path_within
from fastload.converters.samples import Samples
from fastload.converters.source import SPLITS, Item
from fastload.errors import UsageError
from fastload.wording import counted, examples, option

NO_MASK, NO_IMAGE = "it has no mask", "it is a mask without an image"
OpenBytes = Callable[[str, ExitStack], IO[bytes]]


class MaskSet(NamedTuple):
    """The masks of a source's images, before it is known what their values mean."""

    origin: str
    names: Mapping[str, str]  # Each image's path has that of its mask.
    open: Callable[[str, ExitStack], MaskImage]  # It takes a mask's path.
    table: ClassTable | None
    is_drawn: bool  # If true, the masks are drawn from outlines, so they hold only the table's values.
    splits: Mapping[str, str | None]  # Each image's path has the split that its mask's path names.
    unpaired: Sequence[tuple[str, str]]  # Each pair is the path of an image or a mask, and what it lacks.
    open_bytes: OpenBytes | None = None  # This is for a mask that is a volume. Drawn masks have no files.


class Found(NamedTuple):
    rest: Listing  # This is the source without the masks and what belongs to them.
    # Each mask's name is under the end of its path that tells whose it is.
    names: Mapping[str, str]
    open: Callable[[str, ExitStack], MaskImage]
    table: ClassTable | None
    is_drawn: bool = False
    open_bytes: OpenBytes | None = None


class MaskFinder:
    def __init__(self, source: Path, root: Path, options: MaskOptions, layout: LayoutOptions) -> None:
        assert options.place is not None
        self._source, self._root, self._options, self._layout = source, root, options, layout
        self._place = options.place

    def set_aside(self, listing: Listing, list_files: Callable[[Path], Listing]) -> Found:
        """Takes the masks out of the source's files, so that they become neither samples nor classes."""
        if not listing.is_tree:
            raise UsageError(
                f"{option('masks')} goes with a folder or an archive of image files, and {self._source} was read as "
                f'{listing.layout}. Unpack it, or convert a Python data set whose samples have the key "mask".'
            )
        if self._place.suffix.lower() == ".json":
            return self._from_coco(listing)
        folder = self._folder_in(listing)
        own = listing if folder is not None else list_files(self._place)
        # The files of an outer folder go by their whole paths, and those of the source as its images do.
        start = "" if own is listing else f"{own.details.folder or self._place}/"
        inside = f"{folder}/" if folder else ""
        files = [item for item in own.tree if item.name.startswith(inside)]
        is_shared = own is listing and len(files) == len(listing.tree)
        files = _among_images(files, len(inside)) if is_shared else files
        masks = {start + item.name: item for item in _of_one_kind(files)}
        if not masks:
            raise UsageError(
                f"Found no mask in {self._place}. Name a folder of masks, or COCO's JSON. Beside the images, masks "
                "need names such as 17_mask.png, or a folder such as masks/."
            )
        tables = [own.table(i, self._layout.labels_encoding) for i in own.others] if own is not listing else []
        tables = [table._replace(name=start + table.name) for table in tables]
        table, used = self._class_table(listing, tables)
        if not self._options.classes:
            table = class_tables.of_public_set(masks, table)
        gone = used | (
            {item.name for item in files} if own is listing else {path_within(self._place, self._root) or ""}
        )
        if own is listing and not is_shared:
            gone |= {item.name for item in listing.others if item.name.startswith(inside)}

        def open_bytes(name: str, cleanup: ExitStack) -> IO[bytes]:
            item, on_disk = masks[name], own.details.folder
            if on_disk and item.key is None:
                return cleanup.enter_context((on_disk / item.name).open("rb"))
            content = own.source.read(item)
            assert isinstance(content, bytes)
            return io.BytesIO(content)

        def open_file(name: str, cleanup: ExitStack) -> MaskImage:
            if name.endswith(".npy") and isinstance(content := own.source.read(masks[name]), np.ndarray):
                return MaskImage.of_array(content)
            return open_mask(open_bytes(name, cleanup), name, self._options.threshold)

        rest = _without(listing, gone | _lists_of_other_tasks(listing))
        if not rest.items:
            raise UsageError(f"{self._source} holds only masks. Name the images as the source.")
        top = "" if own is listing else f"{self._place.resolve().name}/"
        names = {top + item.name: name for name, item in masks.items()}
        return Found(rest, names, open_file, table, open_bytes=open_bytes)

    def paired(self, listing: Listing, found: Found) -> tuple[Listing, MaskSet]:
        """Leaves out the images that have no mask. Taking them for background would teach what nobody has said."""
        listing = _without_other_masks(listing)
        # The source's own name may be that of a split, which tells its masks from another split's.
        name = self._source.resolve().name
        is_outside = self._place.exists() and not path_within(self._place, self._source)
        top = f"{name}/" if is_outside and declared_split(name) else ""
        images = [top + item.name for item in listing.items]
        is_one_pair = self._source.is_file() and self._place.is_file() and len(images) == len(found.names) == 1
        pairs = (
            dict(zip(images, found.names, strict=True))
            if is_one_pair and not found.is_drawn
            else pairing.pair(images, found.names)
        )
        names = {image.removeprefix(top): found.names[mask] for image, mask in pairs.items()}
        splits = {image.removeprefix(top): _split_of(posixpath.dirname(mask)) for image, mask in pairs.items()}
        if not names:
            raise UsageError(
                f"No mask in {self._place} is named after an image: the first is {min(found.names.values())}, and "
                f"the first image is {min(item.name for item in listing.items)}. Name them alike, as 17.jpg and 17.png "
                "or 17_mask.png."
            )
        bare = {item.name for item in listing.items} - names.keys()
        lone = set(found.names.values()) - set(names.values())
        unpaired = [*((name, NO_MASK) for name in sorted(bare)), *((name, NO_IMAGE) for name in sorted(lone))]
        masks = MaskSet(
            str(self._place), names, found.open, found.table, found.is_drawn, splits, unpaired, found.open_bytes
        )
        return _without(listing, bare), masks

    def _folder_in(self, listing: Listing) -> str | None:
        """Gives the masks' folder within the source, which is "" for all of it, or None if they lie elsewhere."""
        place = self._place
        if place.exists():
            if (inner := path_within(place, self._source)) == ".":
                return ""
            if place.is_dir() and path_within(self._source, place):
                raise UsageError(
                    f"{option('masks', place)} holds the images too. Name the masks' own folder, or convert {place}."
                )
            inner = inner and path_within(place, self._root)
            return inner if inner and any(item.name.startswith(f"{inner}/") for item in listing.tree) else None
        ending = f"/{place.as_posix()}/"
        paths = (f"/{item.name}" for item in listing.tree)
        folders = sorted({path[1 : path.index(ending) + len(ending) - 1] for path in paths if ending in path})
        if len(folders) != 1:
            problem = f"fits several folders, {examples(folders)}" if folders else "does not exist"
            raise UsageError(
                f"{option('masks', place)} {problem}. Name one folder of masks, or COCO's JSON, or the source itself "
                "if the masks lie among the images."
            )
        return folders[0]

    def _class_table(self, listing: Listing, with_masks: Sequence[Table]) -> tuple[ClassTable | None, set[str]]:
        """Also gives the source's files that it came from."""
        given, encoding = self._options.classes, self._layout.labels_encoding
        if isinstance(given, Path):
            tables = [self._table_at(given, listing, "mask_classes")]
        else:
            ignored, names = Ignored(self._layout.ignore), class_tables.STANDARD_NAMES
            tables = [listing.table(item, encoding) for item in listing.others if item.name.endswith(names)]
            tables += with_masks
            if self._place.is_dir() and not any(table.file_name in names for table in tables):
                beside = (self._place.absolute().parent / name for name in names)
                tables = [Table.on_disk(f, self._root, encoding) for f in beside if f.is_file() and not ignored(f.name)]
            tables = [table for table in tables if table.file_name in names]
            if given:
                return class_tables.of_list(given, option("mask_classes")), {table.path for table in tables}
        table = class_tables.joined(list(map(class_tables.read, tables))) if tables else None
        standard = {i.name for i in listing.others if posixpath.basename(i.name) in class_tables.STANDARD_NAMES}
        return table, standard | {table.path for table in tables}

    def _table_at(self, file: Path, listing: Listing, keyword: str) -> Table:
        """It is a file on disk, or else one within the source."""
        if file.is_file():
            return Table.on_disk(file, self._root, self._layout.labels_encoding)
        members = [item for item in listing.others if f"/{item.name}".endswith(f"/{file.as_posix()}")]
        if len(members) != 1:
            problem = f"fits several files, {examples(item.name for item in members)}" if members else "is not a file"
            raise UsageError(f"{option(keyword, file)} {problem}. Give its whole path.")
        return listing.table(members[0], self._layout.labels_encoding)

    def _from_coco(self, listing: Listing) -> Found:
        if self._options.classes or self._options.threshold:
            unfit = option("mask_classes" if self._options.classes else "mask_threshold")
            raise UsageError(f"COCO's JSON names its own classes and has no greys. Leave out {unfit}.")
        named = self._table_at(self._place, listing, "masks")
        documents = {named: coco.read(named)}
        if len(documents[named].drawings) < len(listing.items):
            documents |= {table: coco.read(table) for table in self._of_other_splits(named, listing)}
        classes = list(dict.fromkeys([coco.BACKGROUND, *(name for d in documents.values() for name in d.categories)]))
        drawings: dict[str, coco.Drawing] = {}
        names = {}
        for table, document in documents.items():
            top = "/".join(Path(table.name).absolute().parts[-2:])
            for image, drawing in document.drawings:
                if drawings.setdefault(f"{table.name}/{image}", drawing) is not drawing:
                    raise UsageError(f"{table} lists the image {image} twice. Export it again.")
                names[f"{top}/{image}"] = f"{table.name}/{image}"
        entries = [class_tables.MaskClass(name, value) for value, name in enumerate(classes)]
        named_classes = ClassTable(f"the categories of {examples(documents)}", entries)
        rest = _without(listing, {table.path for table in documents})
        return Found(rest, names, lambda name, _: coco.draw(drawings[name], classes), named_classes, is_drawn=True)

    def _of_other_splits(self, named: Table, listing: Listing) -> list[Table]:
        """Finds instances_val.json beside instances_train.json, and val/coco.json beside train/coco.json."""
        if (file := self._place).is_file():
            files = sorted({*file.parent.glob("*.json"), *file.absolute().parent.parent.glob(f"*/{file.name}")})
            near = [Table.on_disk(each, self._root, named.encoding) for each in files]
        else:
            near = [listing.table(item, named.encoding) for item in listing.others if item.name.endswith(".json")]
        ignored, by_split = Ignored(self._layout.ignore), {_split_of(named.path): named}
        for table in sorted(near, key=lambda table: len(table.file_name)):
            if (
                _split_of(named.path)
                and without_split(table.path) == without_split(named.path)
                and not ignored(table.path)
            ):
                by_split.setdefault(_split_of(table.path), table)
        return [table for split, table in by_split.items() if split and table is not named]


def held_out_by_masks(samples: Samples, masks: MaskSet) -> Samples:
    """The images may lie in one folder, while their masks lie in train/ and val/, or in train.json and val.json."""
    split_of = masks.splits
    if len(set(split_of.values()) - {None}) < 2:
        return samples
    sides: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for split, items in samples.splits.items():
        for item in items:
            sides[(split_of[item.name] or split) if split == "train" else split].append(item)
    if not (moved := len(samples.splits.get("train", ())) - len(sides["train"])):
        return samples
    note = f"{counted(moved, 'image is', 'images are')} held out, as the paths of their masks say."
    return replace(samples, splits={split: items for split, items in sides.items() if items}).noting(note)


def _split_of(path: str) -> str | None:
    return next(filter(None, map(declared_split, reversed(path.split("/")))), None)


def _among_images(files: list[Item], start: int) -> list[Item]:
    """Picks the masks by the clearest sign that any file has. A photograph's name may well mention a mask."""
    jpegs = {item.name.rpartition(".")[0] for item in files if re.search(r"\.jpe?g$", item.name, re.IGNORECASE)}
    signs: list[Callable[[str], bool]] = [
        lambda name: has_mask_word(posixpath.dirname(name[start:])),
        lambda name: not MASK_WORDS.isdisjoint(words(stem_of(name))[-1:]),
        lambda name: name.lower().endswith(".png") and name.rpartition(".")[0] in jpegs,
        lambda name: has_mask_word(stem_of(name)),
    ]
    picks = ([item for item in files if sign(item.name)] for sign in signs)
    return next((picked for picked in picks if 0 < len(picked) < len(files)), [])


def _of_one_kind(files: list[Item]) -> list[Item]:
    """Cityscapes keeps each image's colours and instances beside its classes."""
    of_classes = [item for item in files if item.name.endswith(class_tables.CITYSCAPES_ENDING)]
    return of_classes or [i for i in files if is_image_name(i.name) or is_nifti_name(i.name) or i.name.endswith(".npy")]


def _without_other_masks(listing: Listing) -> Listing:
    """VOC keeps masks of objects beside those of classes. A doubtful file stays, since pairing will show what it is."""
    with suppress(UnclearLayoutError):
        if others := find_masks(listing.tree).files:
            note = f"Left out {counted(len(others), 'mask')} of another kind, such as {others[0].name}."
            return _without(listing, {item.name for item in others}).noting(note)
    return listing


def _lists_of_other_tasks(listing: Listing) -> set[str]:
    """VOC divides its images in another way for each task, and only the lists for segmenting apply."""
    lists = {item.name for item in listing.others if "/ImageSets/" in f"/{item.name}"}
    own = {name for name in lists if "ImageSets/Segmentation/" in name}
    return lists - own if own else set()


def _without(listing: Listing, names: set[str]) -> Listing:
    items, others = ([item for item in files if item.name not in names] for files in (listing.items, listing.others))
    kept = {item.name[:end] for item in items for end, letter in enumerate(item.name) if letter == "/"}
    return replace(listing, items=items, others=others, folders=[name for name in listing.folders if name in kept])
