"""A file of labels, on disk or inside an archive, and what is read from one."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from fastload.converters.source import Item, Source
from fastload.errors import FastloadError

MOST_BYTES = 2 << 30


class Entry(NamedTuple):
    line: int
    path: str
    label: str  # It is "" if the row has no label.


class Labels(NamedTuple):
    entries: list[Entry]
    classes: list[str]  # They are in the file's own order, if it has one.
    notes: list[str]


class Table(NamedTuple):
    name: str  # This is the name by which the user knows the table.
    folder: str  # It is relative to the source's images, and starts with ".." if the table lies outside them.
    read_beside: Callable[[str], bytes]  # It reads the named file from the table's folder, and may raise OSError.
    encoding: str | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def file_name(self) -> str:
        return posixpath.basename(self.name)

    def read(self) -> bytes:
        return self.read_beside(self.file_name)

    @classmethod
    def on_disk(cls, file: Path, root: Path, encoding: str | None = None) -> Self:
        def read_beside(name: str) -> bytes:
            _require_size(file.with_name(name), file.with_name(name).stat().st_size)
            return file.with_name(name).read_bytes()

        folder = os.path.relpath(file.parent.resolve(), root.resolve())
        return cls(str(file), "" if folder == os.curdir else folder, read_beside, encoding)

    @classmethod
    def within(cls, source: Source, item: Item, encoding: str | None = None) -> Self:
        folder, others = posixpath.dirname(item.name), source.others

        def read_beside(name: str) -> bytes:
            path = posixpath.join(folder, name)
            if (found := next((other for other in others if other.name == path), None)) is None:
                raise FileNotFoundError(path)
            _require_size(path, found.size)
            return source.read_other(found)

        return cls(item.name, folder, read_beside, encoding)


def _require_size(name: object, size: int) -> None:
    if size > MOST_BYTES:
        raise FastloadError(
            f"{name} is above the limit of {MOST_BYTES >> 30} GiB for labels. Keep only the two columns."
        )
