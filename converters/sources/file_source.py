"""The base class of sources that lie in files, and what such a source is given."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fastload.converters.errors import BadImageError, retrying
from fastload.converters.labels.listing import Ignored
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.partition import Partition
from fastload.converters.scratch import Scratch
from fastload.converters.source import Item, Source
from fastload.converters.sources.archive_reader import ArchiveReader
from fastload.converters.sources.folder_reader import MOST_LOOSE_FILES, FolderReader
from fastload.errors import FastloadError
from fastload.terminal import say


class FileSource(Source):
    """A subclass gives `name` and `suffixes`, writes `samples` and `read`, and is listed in the registry."""

    suffixes: tuple[str, ...] = ()  # These are in lower case, with their dots.
    # If true, the samples come without splits and labels. The folders in their names give those, as for image files.
    is_tree = False

    def __init__(self, files: "Files", paths: list[str]) -> None:
        """`paths` are what `find` has found. They are relative to `root`."""
        self.files, self.root, self.paths, self.options = files, files.root, paths, files.reading.layout

    @classmethod
    def find(cls, files: "Files") -> list[str]:
        """Names the files that hold this source's samples, or none if the path is another kind of source."""
        return files.outweighing_images(item for item in files if item.name.lower().endswith(cls.suffixes))

    def other_files(self) -> list[Item]:
        """These are searched for tables and lists. The rest of them, loose images too, are named as unused."""
        own = set(self.paths)
        return [item for item in self.files if item.name not in own]

    def stamp(self) -> str:
        statuses = ((self.root / path).stat() for path in self.paths)
        return str([(status.st_size, status.st_mtime_ns) for status in statuses])


class Reading(NamedTuple):
    """The options that decide how a source is read."""

    layout: LayoutOptions
    output: Path
    skips_unreadable: bool
    quiet: bool
    partition: Partition | None = None  # The listing may leave out what is not this partition's.
    band_pattern: re.Pattern[str] | None = None
    band_names: tuple[str, ...] = ()
    takes_any_file: bool = False  # If true, a path that is one file is taken whatever its name, since it will be cut.
    takes_videos: bool = False

    def tell(self, text: str) -> None:
        if not self.quiet:
            say(text)


class Files:
    """The files that a path names, and the means to read them. Their names are relative to `root`."""

    def __init__(
        self, path: Path, root: Path, reading: Reading, cleanup: ExitStack, count_one: Callable[[], None]
    ) -> None:
        self.path, self.root, self.reading = path, root, reading
        self.scratch, self.ignored = Scratch(reading.output, cleanup), Ignored(reading.layout.ignore)
        self.archives = ArchiveReader(self.scratch, cleanup, reading.tell, count_one, reading.layout.zip_encoding)
        self.folder = None  # If the path is one file, that is the only one of `others`.
        if path.is_dir():
            self.folder = FolderReader(
                root,
                reading.output,
                count_one,
                reading.skips_unreadable,
                reading.partition,
                self.ignored,
                reading.takes_videos,
            )
        # A file counts as an image unless its name is known to be something else's.
        self.images = self.folder.files if self.folder else []
        self.others = self.folder.others if self.folder else [Item(path.name, size=path.stat().st_size)]

    def __iter__(self) -> Iterator[Item]:
        return chain(self.images, self.others)

    def read_other(self, item: Item) -> bytes:
        """Reads a file that is no image, from the folder or from an archive."""
        read = self.archives.read if isinstance(item.key, tuple) or not self.folder else self.folder.read
        try:
            return retrying(partial(read, item), item.name)
        except BadImageError as error:
            raise FastloadError(f"Cannot use {item.name}: {error}. Mend it, or move it away.") from None

    def outweighing_images(self, containers: Iterable[Item]) -> list[str]:
        """Gives the names of these files if they are the data, and none if the loose images are.

        A preview beside shards does not make an image folder, nor a backup beside images an archive.
        """
        sizes = {item.name: item.size for item in containers}
        loose = list(islice((item.size for item in self.images if item.name not in sizes), MOST_LOOSE_FILES + 1))
        return list(sizes) if len(loose) <= MOST_LOOSE_FILES and sum(sizes.values()) > sum(loose) else []
