"""A table or a list, on disk or inside an archive, and what is read from one."""

import math
import os
import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fastload.errors import FastloadError

MOST_BYTES = 2 << 30


def as_cell(value: object) -> str:
    """Spells a value from JSON or Parquet as a CSV file would hold it. A list of one is its element."""
    if isinstance(value, list) and len(value) == 1:
        return as_cell(value[0])
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


class AmbiguousTableError(ValueError):
    def __init__(self, message: str, is_about_the_images: bool) -> None:
        super().__init__(message)
        self.is_about_the_images = is_about_the_images  # If false, it may be a list of classes by their numbers.


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet(NamedTuple):
    """A table's content, whatever its format."""

    heading: list[str]  # It is empty if the table has none.
    rows: list[Row]
    path_column: int
    classes: Sequence[str] = ()  # They are in the file's own order, if it has one.
    notes: Sequence[str] = ()
    # Where a row's label stands for several objects, this has the classes of them all, by the row's line.
    lists: Mapping[int, Collection[str]] = {}

    def title(self, column: int) -> str:
        """A column without a heading goes by its number, from 1."""
        return Row(0, self.heading).cell(column) or str(column + 1)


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

    @property
    def path(self) -> str:
        """It is relative to the source's images."""
        return posixpath.join(self.folder, self.file_name)

    def read(self) -> bytes:
        return self.read_beside(self.file_name)

    @classmethod
    def on_disk(cls, file: Path, root: Path, encoding: str | None = None) -> Self:
        def read_beside(name: str) -> bytes:
            require_table_size(file.with_name(name), file.with_name(name).stat().st_size)
            return file.with_name(name).read_bytes()

        folder = os.path.relpath(file.parent.resolve(), root.resolve())
        return cls(str(file), "" if folder == os.curdir else folder, read_beside, encoding)


def require_table_size(name: object, size: int) -> None:
    if size > MOST_BYTES:
        raise FastloadError(
            f"{name} is above the limit of {MOST_BYTES >> 30} GiB for labels. Keep only the two columns."
        )
