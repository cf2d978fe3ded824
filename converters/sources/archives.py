"""Archives as a source: WebDataset's shards, or the pieces of one tree of folders."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fastload.converters.file_types import has_image_signature
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.names import split_among, split_in, split_named
from fastload.converters.source import Item
from fastload.converters.sources import archive_reader, shards, webdataset
from fastload.converters.sources.file_source import Files


def list_archives(files: Files) -> Listing | None:
    if files.folder:
        names = files.outweighing_images([item for item in files.others if archive_reader.is_archive_name(item.name)])
    else:
        names = [files.path.name] if archive_reader.is_archive(files.path) else []
    if not names:
        return None
    # Only shards are dealt out whole. The first archive shows whether these are shards.
    own = files.reading.partition and files.reading.partition.own_shards(names)
    own = own if own and _list(files, [min(names)], names).arranged else None
    notes = shards.check_none_is_missing(names, files.reading.skips_unreadable) if files.folder else []
    listing = _list(files, own or names, names)
    if listing.arranged and not files.reading.layout.folders:
        shards.require_one_configuration(names)
    listing = replace(listing, notes=notes + listing.notes, all_shards=sorted(names) if own else [])
    listing = files.unpacked_from(names, listing)
    return webdataset.as_img2dataset_folders(listing, files.read_other, files.reading.layout) or listing


def _list(files: Files, names: list[str], all_names: list[str]) -> Listing:
    """`names` are those of `all_names` that are read."""
    reader, with_images = files.archives, [name for name in all_names if "devkit" not in name]
    reader.announce([files.root / name for name in names])
    tree, others = list[Item](), list[Item]()
    sharded, label_fields, unused_fields = defaultdict[str, list[Item]](list), set[str](), Counter[str]()
    for name in names:
        members = [member for member in reader.members(files.root / name) if not files.ignored(member.item.name)]
        images = [item for item, may_be_image in members if may_be_image and name in with_images]
        rest = [item for item, may_be_image in members if not (may_be_image and name in with_images)]
        may_be_shard = images and (rest or all("/" not in item.name for item in images))
        samples = may_be_shard and webdataset.group(
            members, files.read_other, files.reading.layout, lambda item: has_image_signature(reader.head(item))
        )
        if samples and webdataset.is_shard(name, images, rest, samples):
            final = {split: split_among(name, with_images, split) for split in set(samples.splits)}
            for item, split in zip(_inside(name, samples.images), samples.splits, strict=True):
                sharded[final[split]].append(item)
            label_fields |= samples.used_fields
            unused_fields += samples.unused_fields
        else:
            place = _folder_in_tree(name, images) if len(with_images) > 1 and name in with_images else ""
            tree += [item for item in _inside(place, images) if not (place and files.ignored(item.name))]
            others += [item for item in _inside(place, rest) if not (place and files.ignored(item.name))]
    if sharded:
        splits = {split: _told_apart(items) for split, items in sharded.items()}
        arranged = webdataset.arranged(splits, label_fields, files.reading.layout)
        return Listing("WebDataset shards", reader.read, arranged, others=others + tree, unused_fields=unused_fields)
    layout = "an archive" if len(with_images) == 1 else f"{len(with_images):,} archives"
    undecoded = [item.name for item in tree if archive_reader.has_undecoded_name(item)]
    return Listing(layout, reader.read, tree=_told_apart(tree), is_archive=True, others=others, undecoded=undecoded)


def _inside(folder: str, items: list[Item]) -> list[Item]:
    return [item._replace(name=f"{folder}/{item.name}") for item in items] if folder else items


def _told_apart(items: Iterable[Item]) -> list[Item]:
    """A name may recur in a tar, or in several. The second a.jpg becomes a#2.jpg."""
    counts, found = Counter[str](), []
    for item in items:
        counts[item.name] += 1
        stem, suffix = posixpath.splitext(item.name)
        found.append(item if counts[item.name] == 1 else item._replace(name=f"{stem}#{counts[item.name]}{suffix}"))
    return found


def _folder_in_tree(archive_name: str, images: list[Item]) -> str:
    """Among several archives, one that holds a split or a class becomes its folder."""
    folder, base = posixpath.split(archive_reader.stem(archive_name))
    tops = {item.name.partition("/")[0] if "/" in item.name else "" for item in images}
    if all(map(split_named, tops)) or split_named(folder.partition("/")[0]):
        base = base if "" in tops and not split_in(base) else ""
    else:
        base = split_in(base) or (base if "" in tops else "")
    return posixpath.join(folder, base).rstrip("/")
