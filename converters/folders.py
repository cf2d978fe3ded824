"""A folder of image files."""

import os
import zlib
from collections import deque
from pathlib import Path

from fastload.converters.images import BadImageError
from fastload.converters.source import HEAD_BYTES, MAX_FILE_BYTES, Item, examples, is_junk, may_be_image


class Folder:
    """Lists the tree once. Symbolic links are followed, except to a folder that is already part of it."""

    def __init__(self, root: Path, output: Path) -> None:
        self.root = root
        self.files: list[Item] = []  # what may be images
        self.others: list[str] = []
        self.folders: list[str] = []
        self.notes: list[str] = []
        self._changes = 0
        self._walk()
        # The output's own folders may lie inside the tree, and must not become classes on a second run.
        ours = {os.path.relpath(folder, root.resolve()) for folder in (output.resolve(), *output.resolve().parents)}
        self.folders = [name for name in self.folders if name not in ours]

    @property
    def stamp(self) -> str:
        return str(self._changes)

    def read(self, item: Item) -> bytes:
        if item.size > MAX_FILE_BYTES:
            raise BadImageError(f"the file is above the limit of {MAX_FILE_BYTES >> 30} GiB")
        with open(f"{self.root}/{item.name}", "rb", buffering=0) as file:  # noqa: PTH123 (a Path per file is slow)
            return file.readall()

    def _walk(self) -> None:
        enclosing = {_identity(folder) for folder in (self.root.resolve(), *self.root.resolve().parents)}
        seen, repeats = set(enclosing), []
        # Links wait until all real folders are known, so that a folder keeps its real name.
        pending, links = deque([""]), deque[str]()
        while pending or links:
            is_link = not pending
            name = (links if is_link else pending).popleft()
            identity = _identity(self.root / name)
            top_level_link = is_link and "/" not in name  # such as train -> raw/train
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
        try:
            entries = sorted(os.scandir(self.root / folder), key=lambda entry: entry.name)
        except OSError:
            if not folder:
                raise
            self.files.append(Item(f"{folder}/", None, 0))  # reading it reports why
            return
        for entry in entries:
            if is_junk(entry.name):
                continue
            name = f"{folder}/{entry.name}" if folder else entry.name
            try:
                if entry.is_dir():
                    (links if entry.is_symlink() else pending).append(name)
                    continue
                status = entry.stat()
                # Opening a pipe or a device could block for ever.
                if entry.is_file() and may_be_image(entry.name, lambda path=entry.path: _head(path)):  # type: ignore[misc]
                    self.files.append(Item(name, None, status.st_size))
                    self._changes = zlib.crc32(status.st_mtime_ns.to_bytes(16, signed=True), self._changes)
                else:
                    self.others.append(name)
            except OSError:  # a broken link; reading it reports why
                self.files.append(Item(name, None, 0))


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _head(path: str) -> bytes:
    with Path(path).open("rb", buffering=0) as file:
        return file.read(HEAD_BYTES)
