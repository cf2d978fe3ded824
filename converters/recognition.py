"""Finding out what kind of source a path is."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fastload.converters import archives, idx, imagenet, parquet, tree, webdataset
from fastload.converters.folders import Folder
from fastload.converters.labelling import apply_labels
from fastload.converters.scratch import Scratch
from fastload.converters.source import Item, Source, examples, in_split_order, split_among
from fastload.converters.splits import number_classes
from fastload.errors import FastloadError

Tell = Callable[[str], None]


def open_source(path: Path, labels: Path | bool, output: Path, cleanup: ExitStack, tell: Tell) -> Source:
    """`labels` is a table, or whether to take the source's own."""
    if not path.exists():
        raise FastloadError(f"{path} does not exist. Name a folder of images, an archive, or Parquet or IDX files.")
    scratch = Scratch(output, cleanup)
    if path.is_dir():
        folder = Folder(imagenet.images_folder(path), output)
        root, files, others, notes = folder.root, folder.files, folder.others, folder.notes
        packed = [*others, *(item.name for item in files if idx.is_images_file(item.name))]
    else:
        root, files, others, notes, packed = path.parent, [], [path.name], [], [path.name]

    def outweigh_loose_files(names: list[str]) -> bool:
        """A preview image beside shards does not make an image folder, nor a backup beside images an archive."""
        few = len(files) <= 10 and sum((root / name).stat().st_size for name in names) > sum(
            item.size for item in files
        )
        return bool(names) and few

    shards = [name for name in packed if name.endswith(".parquet")]
    bundles = (
        [name for name in packed if archives.is_archive_name(name) and "devkit" not in name] if path.is_dir() else []
    )
    if names := [name for name in packed if idx.is_images_file(name)]:
        source = idx.open_files(root, names)
    elif outweigh_loose_files(shards):
        source = parquet.open_shards(root, names := shards, scratch, tell)
    elif outweigh_loose_files(bundles) or (path.is_file() and archives.is_archive(path)):
        source = _open_archives(root, names := bundles or packed, archives.Archives(scratch, cleanup, tell), labels)
    elif files:
        source = _open_folder(folder, labels)
    else:
        raise FastloadError(f"Found no image in {path}{_found_instead(others)}. Name a folder or an archive of images.")
    if names:
        source.stamp = str([((root / name).stat().st_size, (root / name).stat().st_mtime_ns) for name in names])
        if left_out := [item.name for item in files if "idx" not in item.name]:
            notes.append(f"Left out, as they lie beside the packed data: {examples(left_out)}.")
    source.notes[:0] = notes
    if not any(source.splits.values()):
        raise FastloadError(f"Found no image in {path}: it is empty.")

    unlabelled_val = "val" in source.splits and all(item.label is None for item in source.splits["val"])
    if labels is True and unlabelled_val and path.is_dir() and (found := imagenet.labels_file(path)):
        source.notes.append(f"Validation labels are from {found}.")
        labels = found
    elif labels is True and unlabelled_val and "ILSVRC2012_val_" in source.splits["val"][0].name:
        source.notes.append("The validation images have no labels. Unpack the devkit beside them, or pass --labels.")
    if isinstance(labels, Path):
        apply_labels(source, labels)
    elif not labels:
        source.splits = {name: [item._replace(label=None) for item in items] for name, items in source.splits.items()}
        source.classes = []
    return source


def _open_folder(folder: Folder, labels: Path | bool) -> Source:
    splits, classes = _arrange(folder.files, folder.folders, folder.notes, labels, unwrap=False)
    if len(folder.others) > 10 or any(map(archives.is_archive_name, folder.others)):
        folder.notes.append(f"Passed over {len(folder.others):,} files that are not images: {_kinds(folder.others)}.")
    return Source(splits, folder.read, classes, stamp=folder.stamp)


def _arrange(
    files: list[Item], folders: list[str], notes: list[str], labels: Path | bool, unwrap: bool
) -> tuple[dict[str, list[Item]], list[str]]:
    if labels is True:
        return tree.arrange(files, folders, notes, unwrap=unwrap)
    # A table may label only some splits, and leave the others to their folders.
    splits, _ = tree.arrange(files, folders, notes, unwrap=unwrap, labelled=False)
    classes: list[str] = []
    for name, items in list(splits.items()) if labels and len(splits) > 1 else ():
        own, names = tree.arrange(items, folders, [], unwrap=unwrap)
        classes = names if name == "train" else classes
        if len(names) > 1 or set(names) <= set(classes):  # not val/images/
            splits[name] = own.get(name, items)
    return splits, classes


def _open_archives(root: Path, names: list[str], reader: archives.Archives, labels: Path | bool) -> Source:
    reader.announce([root / name for name in names])
    files: list[Item] = []
    sharded: dict[str, list[Item]] = defaultdict(list)
    for name in names:
        images, sidecars = reader.members(root / name)
        if webdataset.is_shard(name, images, sidecars, reader.read):
            sharded[split_among(name, names)] += webdataset.labelled(name, images, sidecars, reader.read)
        else:
            files += images if len(names) == 1 else archives.place_in_tree(name, images)
    if not files and not any(sharded.values()):
        raise FastloadError(
            f"Found no image in {examples(root / name for name in names)}{_found_instead(reader.others)}."
        )
    source = Source(in_split_order(sharded), reader.read)
    if not source.splits:
        source.splits, source.classes = _arrange(files, [], source.notes, labels, unwrap=True)
        return source
    if files:
        source.notes.append(
            f"Left out, as they are not in WebDataset shards like the rest: {examples(i.name for i in files)}."
        )
    number_classes(source, [])
    return source


def _kinds(names: list[str]) -> str:
    return examples(
        (f"{count:,} {suffix}" for suffix, count in Counter(Path(n).suffix or n for n in names).most_common()), 5
    )


def _found_instead(others: list[str]) -> str:
    return f", only other files: {_kinds(others)}" if others else ": it is empty"
