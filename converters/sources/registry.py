"""Finding out what kind of source a path is."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastload.converters.description import kinds
from fastload.converters.encode.rasters import band_files
from fastload.converters.labels import shipped, tree
from fastload.converters.labels.classes import number_classes
from fastload.converters.labels.labelling import apply_labels
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import Table
from fastload.converters.retrying import retrying
from fastload.converters.scratch import Scratch
from fastload.converters.share import Share
from fastload.converters.source import (
    BadImageError,
    Item,
    Source,
    examples,
    has_image_signature,
    in_split_order,
    is_image_name,
    split_among,
)
from fastload.converters.sources import archives, idx, imagenet, parquet, webdataset
from fastload.converters.sources.folders import MOST_LOOSE_FILES, Folder
from fastload.errors import FastloadError, UsageError
from fastload.terminal import progress, say


class Reading(NamedTuple):
    """The options that decide how a source is read."""

    layout: LayoutOptions
    output: Path
    skips_unreadable: bool
    quiet: bool
    share: Share | None = None  # The listing may leave out what is not this share's.
    band_pattern: re.Pattern[str] | None = None
    band_names: tuple[str, ...] = ()
    cuts_tiles: bool = False

    def tell(self, text: str) -> None:
        if not self.quiet:
            say(text)


class Listed(NamedTuple):
    source: Source
    tree: list[Item] | None = None  # The splits and classes of these images are still to be read from their paths.
    folders: tuple[str, ...] = ()
    is_wrapped: bool = False  # If true, a single folder around everything is not a class, as is usual in an archive.


def open_source(path: Path, reading: Reading, cleanup: ExitStack) -> Source:
    if not path.exists():
        raise FastloadError(f"{path} does not exist. Name a folder of images, an archive, or Parquet or IDX files.")
    root = imagenet.images_folder(path) if path.is_dir() else path.parent
    with progress(None, visible=not reading.quiet, passing=True) as show:
        counter = itertools.count(1)

        def count_one() -> None:
            if (count := next(counter)) % 256 == 0:
                show(0, f"Listing {path}: {count:,} files so far")

        # The files of one sample would fall to different shares.
        reading = reading._replace(share=None) if reading.band_pattern else reading
        listed = _list(path, root, reading, cleanup, count_one)
        if (listed.source.overlooked or listed.source.all_shards) and _has_table(listed.source, root, reading):
            # Among only some of the images, a row might be matched to the wrong one.
            reading.tell("The labels come from a table, so this part lists the whole source.")
            listed = _list(path, root, reading._replace(share=None), cleanup, count_one)
    source = listed.source
    if path.is_dir() and root != path:
        source.layout = f"Kaggle's ImageNet, with the images under {root.relative_to(path)}"
        source.notes.append("Of the files outside that folder, only a list of validation labels is read.")
    if not listed.tree and not any(source.splits.values()) and not source.all_shards:
        found = f", only other files: {examples(kinds(source.others), 5)}" if source.others else ""
        raise FastloadError(
            f"Found no image in {path}{found or ': it has none'}. Name a folder or an archive of images."
        )

    listed = _with_joined_bands(_without_slides_folders(listed), reading)
    tables = shipped.find_tables(source, reading.layout.labels_encoding) if reading.layout.labels is True else []
    if listed.tree:
        _arrange(listed, reading.layout.labels, has_tables=bool(tables))
    if isinstance(reading.layout.labels, Path):
        apply_labels(source, _named_table(reading.layout.labels, source, root, reading.layout.labels_encoding))
    elif reading.layout.labels:
        shipped.apply_tables(source, tables)
        shipped.apply_imagenets_list(source, [Table.on_disk(file, root) for file in imagenet.labels_above(root)])
    else:
        source.splits = {name: [item._replace(label=None) for item in items] for name, items in source.splits.items()}
        source.classes = []
    return source


def _without_slides_folders(listed: Listed) -> Listed:
    """A MIRAX slide keeps its pixels in a folder of its own name, which is no class and holds no samples."""
    owned = {item.name[:-5] for item in listed.tree or () if item.name.lower().endswith(".mrxs")}
    if not owned:
        return listed
    files = [item for item in listed.tree or () if posixpath.dirname(item.name) not in owned]
    return listed._replace(tree=files, folders=tuple(name for name in listed.folders if name not in owned))


def _with_joined_bands(listed: Listed, reading: Reading) -> Listed:
    if reading.band_pattern is None:
        return listed
    if not listed.tree:
        raise UsageError(f"--bands joins the files of a folder or an archive, and this is {listed.source.layout}.")
    samples, unused, note = band_files.join(listed.tree, reading.band_pattern, reading.band_names)
    listed.source.others += unused
    listed.source.notes.append(note)
    # Folders that are samples or bands are no classes.
    above = {item.name[:end] for item in samples for end, letter in enumerate(item.name) if letter == "/"}
    return listed._replace(tree=samples, folders=tuple(name for name in listed.folders if name in above))


def _has_table(source: Source, root: Path, reading: Reading) -> bool:
    if reading.layout.labels is not True:
        return bool(reading.layout.labels)
    has_imagenets = any(posixpath.basename(item.name) in imagenet.LABEL_FILES for item in source.others)
    return bool(
        has_imagenets or imagenet.labels_above(root) or shipped.find_tables(source, reading.layout.labels_encoding)
    )


def _list(path: Path, root: Path, reading: Reading, cleanup: ExitStack, count_one: Callable[[], None]) -> Listed:
    scratch = Scratch(reading.output, cleanup)
    reader = archives.Archives(scratch, cleanup, reading.tell, count_one)
    folder = Folder(root, reading.output, count_one, reading.skips_unreadable, reading.share) if path.is_dir() else None
    files, others = (folder.files, folder.others) if folder else ([], [Item(path.name, None, path.stat().st_size)])

    def outweighing_loose_files(packed: list[Item]) -> list[str]:
        """A preview image beside shards does not make an image folder, nor a backup beside images an archive."""
        outweighs = len(files) <= MOST_LOOSE_FILES and sum(item.size for item in packed) > sum(
            item.size for item in files
        )
        return [item.name for item in packed] if outweighs else []

    def read_other(item: Item) -> bytes:
        read = reader.read if isinstance(item.key, tuple) or not folder else folder.read
        try:
            return retrying(partial(read, item), item.name)
        except BadImageError as error:
            raise FastloadError(f"Cannot use {item.name}: {error}. Mend it, or move it away.") from None

    bundles = [item for item in others if archives.is_archive_name(item.name)] if folder else []
    # img2dataset writes a Parquet file of metadata beside each tar.
    not_shards = {"metadata.parquet", *(f"{archives.stem(item.name)}.parquet" for item in bundles)}
    shards = [
        item for item in others if item.name.endswith(".parquet") and not {item.name, Path(item.name).name} & not_shards
    ]
    if names := [item.name for item in (*files, *others) if idx.is_images_file(item.name)]:
        listed = Listed(idx.open_files(root, names))
    elif names := outweighing_loose_files(shards):
        listed = Listed(parquet.open_shards(root, names, scratch, reading.tell, reading.share))
    elif names := outweighing_loose_files(bundles) or (
        [path.name] if path.is_file() and archives.is_archive(path) else []
    ):
        own = _own_shards(root, names, reader, read_other, reading.share)
        listed = _list_archives(root, own or names, names, reader, read_other)
        listed.source.all_shards = sorted(names) if own else []
    elif folder:
        source = Source({}, folder.read, stamp=folder.stamp, layout="a folder", overlooked=folder.overlooked)
        source.folder, listed = root, Listed(source, files, tuple(folder.folders))
    elif reading.cuts_tiles or is_image_name(path.name):
        source = Source({}, lambda _: path.read_bytes(), stamp=str(path.stat().st_mtime_ns), layout="one image")
        source.folder, listed, others = root, Listed(source, others), []
    else:
        listed = Listed(Source({}, reader.read))

    source, opened = listed.source, set(names)
    source.read_other = read_other
    source.notes[:0] = folder.notes if folder else []
    # Beside packed data, loose images are not converted.
    beside = [*files, *others] if names else others
    source.others += [item for item in beside if item.name not in opened and not idx.is_idx_file(item.name)]
    if names:
        source.stamp = str([((root / name).stat().st_size, (root / name).stat().st_mtime_ns) for name in names])
    else:
        for devkit in (item.name for item in bundles if "devkit" in item.name):
            source.others += reader.members(root / devkit)[1]
    return listed


def _own_shards(
    root: Path, names: list[str], reader: archives.Archives, read: webdataset.Read, share: Share | None
) -> list[str] | None:
    """Picks this share's shards, or None if the archives are not WebDataset shards.

    The first archive decides. Other archives are classes, or pieces of one tree.
    """
    if not share or not (own := share.own_shards(names)):
        return None
    return None if _list_archives(root, [min(names)], names, reader, read).is_wrapped else own


def _list_archives(
    root: Path, names: list[str], all_names: list[str], reader: archives.Archives, read: webdataset.Read
) -> Listed:
    """`names` are those of `all_names` that are read."""
    reader.announce([root / name for name in names])
    source, files = Source({}, reader.read), list[Item]()
    sharded: dict[str, list[Item]] = defaultdict(list)
    label_fields: set[str] = set()
    with_images = [name for name in all_names if "devkit" not in name]
    for name in names:
        images, others = reader.members(root / name)
        if name not in with_images:
            source.others += [*images, *others]
            continue
        may_be_shard = others or all("/" not in item.name for item in images)
        samples = may_be_shard and webdataset.group(
            images, others, read, lambda item: has_image_signature(reader.head(item))
        )
        if samples and webdataset.is_shard(name, images, others, samples):
            sharded[split_among(name, with_images)] += _inside(name, samples.images)
            label_fields |= samples.used_fields
            source.unused_fields += samples.unused_fields
        else:
            place = archives.folder_in_tree(name, images) if len(with_images) > 1 else ""
            files += _inside(place, images)
            source.others += _inside(place, others)
    if not any(sharded.values()):
        source.layout = "an archive" if len(with_images) == 1 else f"{len(with_images):,} archives"
        return Listed(source, files, is_wrapped=True)
    source.splits, source.layout = in_split_order(sharded), "WebDataset shards"
    source.others += files
    _number_sample_labels(source, label_fields)
    return Listed(source)


def _inside(folder: str, items: list[Item]) -> list[Item]:
    return [item._replace(name=posixpath.join(folder, item.name)) for item in items] if folder else items


def _number_sample_labels(source: Source, fields: set[str]) -> None:
    source.label_origins = dict.fromkeys(source.splits, f"the field {examples(map(repr, sorted(fields)))}")
    number_classes(source, [])


def _arrange(listed: Listed, labels: Path | bool, has_tables: bool) -> None:
    """Gives the source its splits and, from the folders, its labels."""
    source, files = listed.source, listed.tree or []
    masks = [item for item in files if "/annotations/" in f"/{item.name.lower()}"]
    if 0 < len(masks) < len(files):
        source.notes.append(
            f"{len(masks):,} images in folders named annotations, such as {masks[0].name}, are taken for masks and "
            "left out. If that folder is a class, rename it."
        )
        files = [item for item in files if "/annotations/" not in f"/{item.name.lower()}"]
    arrange = partial(tree.arrange, folders=listed.folders, unwrap=listed.is_wrapped)
    if webdataset.is_img2dataset_folder(files):
        samples = webdataset.group(files, source.others, source.read_other, lambda _: True)
        source.splits, _ = arrange(samples.images, notes=source.notes, labelled=False)
        source.layout = "img2dataset's numbered folders"
        source.others = [
            item for item in source.others if posixpath.splitext(item.name)[1][1:] not in samples.used_fields
        ]
        _number_sample_labels(source, samples.used_fields)
        return
    if labels is True:
        try:
            source.splits, source.classes = arrange(files, notes=source.notes)
        except FastloadError:
            if not has_tables:
                raise
    if not source.splits:  # A table may label only some splits, and leave the others to their folders.
        source.splits, _ = arrange(files, notes=source.notes, labelled=False)
        for name, items in list(source.splits.items()) if labels and len(source.splits) > 1 else ():
            own, names = arrange(items, notes=[])
            source.classes = names if name == "train" else source.classes
            # A lone folder with an unknown name, such as val/images/, is not a class.
            if len(names) > 1 or set(names) <= set(source.classes):
                source.splits[name] = own.get(name, items)
    source.label_origins = dict.fromkeys(source.splits, "the folders")


def _named_table(file: Path, source: Source, root: Path, encoding: str | None) -> Table:
    """A file on disk, or else a member of the source's archives."""
    if file.is_file():
        table = Table.on_disk(file, root, encoding)
    elif len(members := [item for item in source.others if f"/{item.name}".endswith(f"/{file.as_posix()}")]) == 1:
        table = Table.within(source, members[0], encoding)
    else:
        raise FastloadError(f"--labels {file} is not a file. Name a table of paths and labels, or pass --labels none.")
    source.others = [item for item in source.others if item.name != posixpath.join(table.folder, table.file_name)]
    return table
