"""Matching a table's rows to a source's images."""

import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastload.converters.file_types import is_sample_name
from fastload.converters.labels import imagenet, parsing
from fastload.converters.labels.names import declared_split, split_named, splits_mentioned
from fastload.converters.labels.path_index import FolderIndex, PathIndex
from fastload.converters.labels.tables import AmbiguousTableError, Row, Sheet, Table
from fastload.converters.source import Item
from fastload.wording import counted, examples

_PROBED_ROWS = 1000


class Matched(NamedTuple):
    table: Table
    sheet: Sheet  # It has only the rows that name an image.
    places: list[int]  # Each row's image has this place among all images.
    unmatched: list[Row]

    def notes(self) -> list[str]:
        shown = examples(f"line {row.line} ({row.cell(self.sheet.path_column)})" for row in self.unmatched)
        missing = (
            [f"{self.table} names no image in {counted(len(self.unmatched), 'row')}: {shown}."]
            if self.unmatched
            else []
        )
        return [*self.sheet.notes, *missing]


def split_of_table(table: Table) -> str | None:
    """The split that the table's name mentions, as meta/test.txt does."""
    mentioned = splits_mentioned(table.file_name)
    if "trainval" in table.file_name.lower():  # Another list may say which of these images are for validation.
        return None
    if not mentioned:
        return split_named(posixpath.basename(table.folder))
    return mentioned.pop() if len(mentioned) == 1 else None


class Matcher:
    def __init__(self, splits: dict[str, list[Item]], names_folders: bool = False) -> None:
        """With `names_folders`, a row may also name a folder, such as a patient's, and is then about all its files."""
        self._splits = splits
        self.items = [item for items in splits.values() for item in items]
        self.split_of = [split for split, items in splits.items() for _ in items]
        self._index = PathIndex(self.items)
        self._folders = FolderIndex(self.items) if names_folders else None

    def match(self, table: Table, is_expected: bool) -> Matched | None:
        """Gives None for a table that is not about these images, unless it `is_expected` to be. Raises ValueError."""
        text = parsing.read_text(table)
        sheet = parsing.read_sheet(text, table.name, lambda cell: bool(self._find(cell, table)), is_expected)
        if is_expected and (sheet is None or all(len(row.cells) == 1 for row in sheet.rows)):
            sheet = imagenet.pair_bare_labels(self._splits, parsing.bare_labels(text), table)
        if sheet is None:
            return None
        is_in_scope, rows, places, unmatched = self._scope(sheet, table), [], [], []
        for row in sheet.rows:
            found = self._find(row.cell(sheet.path_column), table)
            if len(found) > 1:
                found = self._by_other_cells(row, sheet.path_column, found)
            found = list(filter(is_in_scope, found))
            if len(found) > 1:
                raise AmbiguousTableError(
                    f"line {row.line}: {row.cell(sheet.path_column)!r} fits several images, such as "
                    f"{examples(self.items[place].name for place in found[:2])}. Give its whole path in the source, "
                    "or put the split in the table's name.",
                    4 * len(sheet.rows) > min(map(len, self._splits.values())),
                )
            if found:
                own = self._folders_called(row.cell(sheet.path_column)).get(found[0], found)
                rows += [row] * len(own)
                places += own
            else:
                unmatched.append(row)
        if not rows and is_expected:
            shown = examples(row.cell(sheet.path_column) for row in unmatched[:1])
            raise ValueError(f"none of its paths, such as {shown}, names an image.")
        return Matched(table, sheet._replace(rows=rows), places, unmatched) if rows else None

    def is_mentioned_in(self, table: Table) -> bool:
        """Whether a table that cannot be parsed has the file name of an image near its start."""
        start = table.read()[: 1 << 16].decode("latin-1")
        return any(self._find(word, table) for word in re.findall(r'[^\s",;|]+', start) if is_sample_name(word))

    def _folders_called(self, path: str) -> dict[int, list[int]]:
        return self._folders.find(path) if self._folders else {}

    def _find(self, path: str, table: Table) -> Sequence[int]:
        """A path may be relative to the table's own folder. A folder that it names is given as its first file."""
        if folders := self._folders_called(path):  # The patient 17 is not meant to be some series' 17.dcm.
            return list(folders)
        if table.folder and path:
            joined = posixpath.normpath(posixpath.join(table.folder, path.replace("\\", "/")))
            if not joined.startswith("..") and (found := self._index.find(joined)):
                return found
        return self._index.find(path)

    def _scope(self, sheet: Sheet, table: Table) -> Callable[[int], bool]:
        """A table is only about the images of its own folder, and of its split, if nearly all its rows fit those."""
        split, prefix = split_of_table(table), f"{table.folder}/"
        paths = [row.cell(sheet.path_column) for row in sheet.rows[:: len(sheet.rows) // _PROBED_ROWS + 1]]
        fitting = [found for path in paths if (found := self._find(path, table))]
        # A bare name may fit another split's image by chance, where its own is missing. A path cannot.
        least_share = 1 if any("/" in path or "\\" in path for path in paths) else 0.8

        def holds(is_inside: Callable[[int], bool]) -> bool:
            return sum(any(map(is_inside, found)) for found in fitting) >= max(least_share * len(fitting), 1)

        def is_in_folder(place: int) -> bool:
            return self.items[place].name.startswith(prefix)

        def is_in_split(place: int) -> bool:
            return self.split_of[place] == split

        def is_in_both(place: int) -> bool:
            return is_in_folder(place) and is_in_split(place)

        return next(filter(holds, (is_in_both, is_in_folder, is_in_split)), lambda _: True)

    def _by_other_cells(self, row: Row, path_column: int, found: Sequence[int]) -> Sequence[int]:
        """Among images of one name, the row may give the right one's folder or split in another column."""
        others = [cell for column, cell in enumerate(row.cells) if cell and column != path_column]
        for cell in others:
            if inside := self._index.find(f"{cell}/{row.cell(path_column)}"):
                found = min(found, inside, key=len)
        for split in filter(None, map(declared_split, others)):
            found = [place for place in found if self.split_of[place] == split] or found
        return found
