"""`convert --exclude`: leaving out the images that a table names."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fastload.converters import pair_tables
from fastload.converters.source import Source, examples
from fastload.errors import FastloadError
from fastload.files import as_unicode
from fastload.terminal import counted, warn


class Exclusion:
    def __init__(self, table: Path) -> None:
        self._table, self._columns = table, pair_tables.read(table)

    def apply(self, source: Source, source_name: str) -> None:
        """Leaves out the second image of each pair.

        If the source has none of those, it is the table's other set, and the first images are left out.
        """
        if not any(self._columns.values()):
            source.notes.append(f"{self._table} lists no image, so none is left out.")
            return
        heading, matches = self._best_column(source, source_name)
        if unclear := [cell for cell, names in matches.items() if len(names) > 1]:
            raise FastloadError(
                f"In {self._table}, {unclear[0]!r} fits several images. Give its whole path in the source."
            )
        gone = {name for names in matches.values() for name in names}
        source.splits = {
            name: [item for item in items if item.name not in gone] for name, items in source.splits.items()
        }
        where = f"the column {heading!r} of {self._table}" if heading else self._table
        source.notes.append(f"Left out {counted(len(gone), 'image')} that {where} names.")
        if unknown := [cell for cell in self._columns[heading] if cell not in matches]:
            warn(f"No image fits {counted(len(unknown), 'name')} in {where}: {examples(map(repr, unknown))}.")

    def _best_column(self, source: Source, source_name: str) -> tuple[str, dict[str, set[str]]]:
        """Finds the column to use, and returns its heading and the images that it names.

        Whole paths are tried before the ends of paths.
        """
        names = [item.name for items in source.splits.values() for item in items]
        for is_whole in (True, False):
            for heading, cells in self._columns.items():
                if matches := _match(cells, names, source_name, is_whole):
                    rest = [cell for cell in cells if cell not in matches]
                    return heading, matches | (_match(rest, names, source_name, False) if is_whole and rest else {})
        shown = examples(repr(cells[0][:80]) for cells in self._columns.values() if cells)
        raise FastloadError(
            f"None of the names in {self._table}, such as {shown}, is an image of the source. Pass a table that "
            "`fastload similar` wrote for these images, or a list of their paths within the source."
        )


def _match(cells: list[str], names: list[str], source_name: str, is_whole: bool) -> dict[str, set[str]]:
    cells_by_path = defaultdict(list)
    for cell in cells:
        for path in _readings(cell, source_name):
            cells_by_path[path].append(cell)
    matches = defaultdict(set)
    for name in names:
        parts = _parts(name)
        for start in range(1 if is_whole else len(parts)):
            for cell in cells_by_path.get(parts[start:], ()):
                matches[cell].add(name)
    return dict(matches)


def _readings(cell: str, source_name: str) -> Iterator[tuple[str, ...]]:
    """A path may begin with the folders that lead to the source, or to the data set that was converted from it."""
    yield (parts := _parts(cell))
    yield from (parts[place + 1 :] for place, part in enumerate(parts) if (part,) == _parts(source_name))


def _parts(path: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", as_unicode(path)).replace("\\", "/").split("/")
    return tuple(part.strip() for part in parts if part not in ("", "."))
