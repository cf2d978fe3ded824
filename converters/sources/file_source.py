"""What each kind of source is given: the files that a path names, and the means to read them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastload.converters.labels.listing import Ignored, Listing
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.partition import Partition
from fastload.converters.retrying import retrying
from fastload.converters.scratch import Scratch
from fastload.converters.source import BadImageError, Item
from fastload.converters.sources.archive_reader import ArchiveReader
from fastload.converters.sources.folder_reader import MOST_LOOSE_FILES, FolderReader
from fastload.errors import FastloadError
from fastload.terminal import say


class Reading(NamedTuple):
    """The options that decide how a source is read."""

    layout: LayoutOptions
    output: Path
    skips_unreadable: bool
    quiet: bool
    partition: Partition | None = None  # The listing may leave out what is not this partition's.
    band_pattern: re.Pattern[str] | None = None
    band_names: tuple[str, ...] = ()
    cuts_tiles: bool = False
    known_classes: Sequence[str] = ()  # These are the classes of the data set that the images are appended to.

    def tell(self, text: str) -> None:
        if not self.quiet:
            say(text)


@dataclass(frozen=True)
class Files:
    path: Path
    root: Path  # The files' names are relative to this folder.
    folder: FolderReader | None  # It is None if the path is one file, which is then the only one of `others`.
    images: list[Item]
    others: list[Item]
    reading: Reading
    ignored: Ignored
    archives: ArchiveReader
    scratch: Scratch

    def read_other(self, item: Item) -> bytes:
        """Reads a file that is no image, from the folder or from an archive."""
        read = self.archives.read if isinstance(item.key, tuple) or not self.folder else self.folder.read
        try:
            return retrying(partial(read, item), item.name)
        except BadImageError as error:
            raise FastloadError(f"Cannot use {item.name}: {error}. Mend it, or move it away.") from None

    def outweighing_images(self, packed: list[Item]) -> list[str]:
        """Gives the names of these files if they are the data, and none if the loose images are.

        A preview beside shards does not make an image folder, nor a backup beside images an archive.
        """
        are_few = len(self.images) <= MOST_LOOSE_FILES
        outweigh = are_few and sum(item.size for item in packed) > sum(item.size for item in self.images)
        return [item.name for item in packed] if outweigh else []

    def stamp_of(self, names: Iterable[str]) -> str:
        return str([(status.st_size, status.st_mtime_ns) for status in ((self.root / name).stat() for name in names)])

    def unpacked_from(self, names: Iterable[str], listing: Listing) -> Listing:
        """Completes the listing of packed data. Whatever else lies beside it, loose images too, is not converted."""
        opened = dict.fromkeys(names)
        beside = [item for item in (*self.images, *self.others) if item.name not in opened]
        return replace(listing, others=listing.others + beside, stamp=self.stamp_of(opened))


# A kind of source lists the files if they are of its kind, and otherwise gives None.
Kind = Callable[[Files], Listing | None]
