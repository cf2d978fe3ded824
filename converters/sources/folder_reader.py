"""A folder of image files."""

import errno
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fastload.converters.errors import UNREADABLE, BadImageError, Result, retrying
from fastload.converters.file_types import (
    HEAD_BYTES,
    MAX_FILE_BYTES,
    is_image_name,
    is_junk,
    is_video_name,
    may_be_image,
)
from fastload.converters.partition import Partition
from fastload.converters.source import Item
from fastload.wording import examples, option

MOST_LOOSE_FILES = 10  # Up to this many images may lie beside shards without making the folder one of images.


class FolderReader:
    """Lists the tree once. Symbolic links are followed, except to a folder that is already part of it."""

    def __init__(
        self,
        root: Path,
        output: Path,
        count_one: Callable[[], None],
        skips_unreadable: bool,
        partition: Partition | None,
        ignored: Callable[[str], bool],
        takes_videos: bool,
    ) -> None:
        """With a `partition`, it keeps only as many of other partitions' images as show the splits and classes."""
        self.root, self._count_one, self._skips_unreadable = root, count_one, skips_unreadable
        # These files may be images. If one has a `key`, that is the reason why it cannot be read.
        self.files: list[Item] = []
        self.others: list[Item] = []
        self.folders: list[str] = []
        self.notes: list[str] = []
        self._changes, self._partition, self.overlooked = 0, partition, 0
        self._ignored, self._takes_videos = ignored, takes_videos
        self._walk()
        self.stamp = str(self._changes)
        if lost := [item.name for item in self.files if item.key and item.name in self.folders]:
            self.notes.append(
                f"Warning: these folders cannot be read, so all their images are missing: {examples(lost)}."
            )
        # The output's own folders may lie inside the tree, and must not become classes on a second run.
        ours = {os.path.relpath(folder, root.resolve()) for folder in (output.resolve(), *output.resolve().parents)}
        self.folders = [name for name in self.folders if name not in ours]
        inside_output = f"{os.path.relpath(output.resolve(), root.resolve())}/"
        self.others = [item for item in self.others if not item.name.startswith(inside_output)]

    def read(self, item: Item) -> bytes:
        if item.key:
            raise BadImageError(item.key)
        if item.size > MAX_FILE_BYTES:
            raise BadImageError(
                f"the file is above the limit of {MAX_FILE_BYTES >> 30} GiB; cut it up with {option('tile')}"
            )
        # Making a Path for each file would be slow.
        with open(f"{self.root}/{item.name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()

    def _walk(self) -> None:
        enclosing = {_identity(folder) for folder in (self.root.resolve(), *self.root.resolve().parents)}
        seen, repeats = set(enclosing), []
        # Links wait until all real folders are known, so that a folder keeps its real name.
        pending, links = deque([""]), deque[str]()
        while pending or links:
            is_link = not pending
            name = (links if is_link else pending).popleft()
            identity = retrying(partial(_identity, self.root / name), name)
            # A top-level link may name a folder inside the tree, as train -> raw/train does.
            top_level_link = is_link and "/" not in name
            if name and identity in (enclosing if top_level_link else seen if is_link else ()):
                repeats.append(name)
                continue
            seen.add(identity)
            if name:
                self.folders.append(name)
            self._list(name, pending, links)
        if repeats:
            self.notes.append(f"Not followed, as they link to folders that are already included: {examples(repeats)}.")

    def _list(self, folder: str, pending: deque[str], links: deque[str]) -> None:
        for entry in self._patiently(partial(self._entries, folder), f"{folder}/") or ():
            name = f"{folder}/{entry.name}" if folder else entry.name
            if not (is_junk(entry.name) or self._ignored(name)):
                self._count_one()
                self._patiently(partial(self._add, entry, name, pending, links), name)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with os.scandir(self.root / folder) as entries:
            return sorted(self._thinned(entries, folder) if self._partition else entries, key=lambda entry: entry.name)

    def _thinned(self, entries: Iterator[os.DirEntry[str]], folder: str) -> Iterator[os.DirEntry[str]]:
        assert self._partition
        # One image shows that a folder is a class. A few more show that loose images outweigh an archive beside them.
        witnesses, overlooked = max(MOST_LOOSE_FILES + 1 - len(self.files), 1), 0
        for entry in entries:
            if is_junk(entry.name) or entry.name.endswith((".partial", ".journal")):  # Other partitions rename these.
                continue
            name = f"{folder}/{entry.name}" if folder else entry.name
            if not self._partition.can_overlook(name) or entry.is_dir() or self._ignored(name):
                yield entry
            elif is_image_name(entry.name) and witnesses:
                witnesses -= 1
                yield entry
            else:
                self._count_one()
                overlooked += is_image_name(entry.name)
        self.overlooked += overlooked

    def _add(self, entry: os.DirEntry[str], name: str, pending: deque[str], links: deque[str]) -> None:
        try:
            status = entry.stat()
        except OSError as error:
            if not entry.is_symlink() or error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
                raise
            self.files.append(Item(name, None, 0, "it is a link to nothing"))
            return
        if entry.is_dir():
            (links if entry.is_symlink() else pending).append(name)
        elif not entry.is_file():  # Opening a pipe or a device could block for ever.
            self.others.append(Item(name, None, 0, "it is not a plain file"))
        elif (self._takes_videos and is_video_name(name)) or may_be_image(entry.name, partial(_head, entry.path)):
            self.files.append(Item(name, None, status.st_size))
            self._changes = zlib.crc32(status.st_mtime_ns.to_bytes(16, signed=True), self._changes)
        else:
            self.others.append(Item(name, None, status.st_size))

    def _patiently(self, action: Callable[[], Result], name: str) -> Result | None:
        if not self._skips_unreadable or name == "/":
            return retrying(action, f"{self.root}/{name}")
        try:
            return action()
        except OSError as error:
            self.files.append(Item(name, None, 0, f"{UNREADABLE}: {error.strerror}"))
            return None


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _head(path: str) -> bytes:
    """Reads the first bytes of a file whose name says that it is no image.

    If it cannot be read, the name is believed.
    """
    try:
        with Path(path).open("rb", buffering=0) as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""
