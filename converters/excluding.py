"""`convert --exclude`: leaving out the images that a table names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from fastload.converters import pair_tables
from fastload.converters.source import Source, examples
from fastload.errors import FastloadError
from fastload.files import as_unicode
from fastload.terminal import counted, warn


class Exclusion:
    def __init__(self, table: Path) -> None:
        self._table, self._columns = table, pair_tables.read(table)

    def apply(self, source: Source, path: Path | None, source_name: str) -> None:
        """Leaves out the second image of each pair.

        If the source has none of those, it is the table's other set, and the first images are left out.
        """
        if not any(self._columns.values()):
            source.notes.append(f"{self._table} lists no image, so none is left out.")
            return
        heading, matches = self._best_column(source, path, source_name)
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

    def _best_column(self, source: Source, path: Path | None, source_name: str) -> tuple[str, dict[str, set[str]]]:
        """Finds the column to use, and returns its heading and the images that it names.

        The ways to read a cell are tried from the surest to the loosest, and the first that fits decides the column.
        """
        names = [item.name for items in source.splits.values() for item in items]
        # `similar` may put a set's path before each name. That is the source's own, or that of its converted folder.
        is_source = cache(lambda folder: path is not None and os.path.realpath(folder) == os.path.realpath(path))
        after_path = partial(_match, names, is_prefix=is_source)
        after_name = partial(_match, names, is_prefix=lambda folder: _parts(folder)[-1:] == _parts(source_name))
        ways = [after_path, partial(_match, names), after_name, partial(_match, names, takes_ends=True)]
        for way in ways:
            fitting = {heading: found for heading, cells in self._columns.items() if (found := way(cells))}
            if way is after_name and len({_prefix(*next(iter(found.items()))) for found in fitting.values()}) > 1:
                raise FastloadError(
                    f"In {self._table}, the names in both columns fit {source_name}, though they are of two different "
                    "sets. Delete the column of the other set."
                )
            for heading, matches in fitting.items():
                for other_way in ways:
                    if rest := [cell for cell in self._columns[heading] if cell not in matches]:
                        matches |= other_way(rest)
                return heading, matches
        shown = examples(repr(cells[0][:80]) for cells in self._columns.values() if cells)
        raise FastloadError(
            f"None of the names in {self._table}, such as {shown}, is an image of the source. Pass a table that "
            "`fastload similar` wrote for these images, or a file that lists their paths within the source."
        )


def _match(
    names: list[str], cells: list[str], is_prefix: Callable[[str], bool] | None = None, takes_ends: bool = False
) -> dict[str, set[str]]:
    """Finds the names that each cell fits. With `is_prefix`, a cell must begin with a folder that passes that test."""
    cells_by_path = defaultdict(list)
    for cell in cells:
        parts, root = _parts(cell), "/" if cell.startswith("/") else ""
        starts = [n for n in range(1, len(parts)) if is_prefix(root + "/".join(parts[:n]))] if is_prefix else [0]
        for start in starts:
            cells_by_path[parts[start:]].append(cell)
    matches = defaultdict(set)
    for name in names if cells_by_path else ():
        parts = _parts(name)
        for start in range(len(parts) if takes_ends else 1):
            for cell in cells_by_path.get(parts[start:], ()):
                matches[cell].add(name)
    return dict(matches)


def _prefix(cell: str, names: set[str]) -> tuple[str, ...]:
    return _parts(cell)[: -len(_parts(min(names)))]


def _parts(path: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", as_unicode(path)).replace("\\", "/").split("/")
    return tuple(part.strip() for part in parts if part not in ("", "."))
