"""Archives as a source: WebDataset's shards, or the pieces of one tree of folders."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fastload.converters.file_types import has_image_signature
from fastload.converters.labels.names import split_among, split_in, split_named
from fastload.converters.source import Details, Item
from fastload.converters.sources import archive_reader, shards, webdataset
from fastload.converters.sources.file_source import Files, FileSource
from fastload.wording import counted


class _Contents(NamedTuple):
    sharded: webdataset.Shard  # These are the samples of all shards together.
    tree: list[Item]
    others: list[Item]


class ArchiveSource(FileSource):
    @classmethod
    def find(cls, files: Files) -> list[str]:
        if files.folder:
            return files.outweighing_images(item for item in files.others if archive_reader.is_archive_name(item.name))
        return [files.path.name] if archive_reader.is_archive(files.path) else []

    def samples(self) -> list[Item]:
        reading, self._with_images = self.files.reading, [path for path in self.paths if "devkit" not in path]
        # Only shards are dealt out whole. The first archive shows whether these are shards.
        own = reading.partition and reading.partition.own_shards(self.paths)
        own = own if own and self._contents([min(self.paths)]).sharded.images else None
        notes = shards.check_none_is_missing(self.paths, reading.skips_unreadable) if self.files.folder else []
        details = Details(notes=notes, is_archive=True, all_shards=sorted(self.paths) if own else [])
        sharded, tree, self._members = self._contents(own or self.paths)
        if sharded.images:
            if not self.options.folders:
                shards.require_one_configuration(self.paths)
            self.name, self._members = "WebDataset shards", self._members + tree
            self.details = replace(sharded.described_in(details), unused_fields=sharded.unused_fields)
            return _told_apart(sharded.images)
        count = len(self._with_images)
        self.name, self.is_tree = "an archive" if count == 1 else counted(count, "archive"), True
        self.details = replace(details, undecoded=[i.name for i in tree if archive_reader.has_undecoded_name(i)])
        return _told_apart(tree)

    def read(self, item: Item) -> bytes:
        return self.files.archives.read(item)

    def other_files(self) -> list[Item]:
        return self._members + super().other_files()

    def _contents(self, paths: list[str]) -> _Contents:
        files, reader, with_images = self.files, self.files.archives, self._with_images
        reader.announce([self.root / path for path in paths])
        sharded, tree, others = webdataset.Shard([], set(), Counter()), list[Item](), list[Item]()
        for path in paths:
            members = [member for member in reader.members(self.root / path) if not files.ignored(member.item.name)]
            images = [item for item, may_be_image in members if may_be_image and path in with_images]
            rest = [item for item, may_be_image in members if not (may_be_image and path in with_images)]
            may_be_shard = images and (rest or all("/" not in item.name for item in images))
            shard = may_be_shard and webdataset.group(
                members, files.read_other, self.options, lambda item: has_image_signature(reader.head(item))
            )
            if shard and webdataset.is_shard(path, images, rest, shard):
                final = {split: split_among(path, with_images, split) for split in {i.split for i in shard.images}}
                sharded.images.extend(i._replace(name=f"{path}/{i.name}", split=final[i.split]) for i in shard.images)
                sharded.used_fields.update(shard.used_fields)
                sharded.unused_fields.update(shard.unused_fields)
            else:
                place = _folder_in_tree(path, images) if len(with_images) > 1 and path in with_images else ""
                tree += [item for item in _inside(place, images) if not (place and files.ignored(item.name))]
                others += [item for item in _inside(place, rest) if not (place and files.ignored(item.name))]
        return _Contents(sharded, tree, others)


def _inside(folder: str, items: list[Item]) -> list[Item]:
    return [item._replace(name=f"{folder}/{item.name}") for item in items] if folder else items


def _told_apart(items: Iterable[Item]) -> list[Item]:
    """A name may recur in a tar, or in several. A split's second a.jpg becomes a#2.jpg."""
    counts, found = defaultdict[str | None, Counter[str]](Counter), []
    for item in items:
        count = counts[item.split][item.name] = counts[item.split][item.name] + 1
        stem, suffix = posixpath.splitext(item.name)
        found.append(item if count == 1 else item._replace(name=f"{stem}#{count}{suffix}"))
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
