"""`convert --exclude`: leaving out the images that a table names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastload.converters.labels import pair_tables
from fastload.converters.samples import Samples
from fastload.converters.source import Item
from fastload.errors import FastloadError
from fastload.files import as_unicode
from fastload.terminal import warn
from fastload.wording import counted, examples, option


class LeftOut(NamedTuple):
    items: tuple[Item, ...] = ()
    absent: tuple[str, ...] = ()  # The table also has these paths, which no image of the source has yet.


class EarlierExclusions:
    """What a data set remembers having left out.

    An image is known again by its bytes, so a new picture under the same path comes in. Only one whose bytes were
    never seen is known by its path.
    """

    def __init__(self, excluded: Sequence[tuple[str, str]]) -> None:
        self._digests = {bytes.fromhex(digest) for _, digest in excluded if digest}
        self._paths = {_parts(path) for path, digest in excluded if not digest}

    def cover(self, item: Item, digest: bytes) -> bool:
        return digest in self._digests or bool(self._paths and _parts(item.name) in self._paths)


class Exclusion:
    def __init__(self, table: Path) -> None:
        self._list = NameList(table, "exclude")

    def apply(self, samples: Samples, path: Path | None, source_name: str) -> tuple[Samples, LeftOut]:
        if self._list.is_empty:
            return samples.noting(f"{self._list.table} lists no image, so none is left out."), LeftOut()
        gone, unknown, where = self._list.match([item.name for item in samples.items()], path, source_name)
        kept = {name: [item for item in items if item.name not in gone] for name, items in samples.splits.items()}
        if unknown:
            warn(f"No image fits {counted(len(unknown), 'name')} in {where}: {examples(map(repr, unknown))}.")
        absent = ("/".join(_parts(cell)) for cell in unknown if not cell.startswith("/"))
        return (
            replace(samples, splits=kept).noting(f"Left out {counted(len(gone), 'image')} that {where} names."),
            LeftOut(tuple(item for item in samples.items() if item.name in gone), tuple(absent)),
        )


class Matched(NamedTuple):
    names: set[str]  # These are the images that the list names.
    unknown: list[str]  # These cells fit no image.
    where: str  # This says in words which column of which file was read.


class NameList:
    """A list of images, or a table of pairs, that was given with the option `keyword`. `select` takes them too."""

    def __init__(self, table: Path, keyword: str) -> None:
        self.table, self._keyword, self._columns = table, keyword, pair_tables.read(table, keyword)
        self.is_empty = not any(self._columns.values())

    def match(self, names: list[str], path: Path | None, source_name: str) -> Matched:
        """Of a table, it takes the second image of each pair.

        The first images are taken instead only where the table shows that the source is their set alone.
        """
        if self.is_empty:
            return Matched(set(), [], str(self.table))
        heading, matches = self._best_column(names, path, source_name)
        if unclear := [cell for cell, fitting in matches.items() if len(fitting) > 1]:
            raise FastloadError(
                f"In {self.table}, {unclear[0]!r} fits several images. Give its whole path in the source."
            )
        return Matched(
            {name for fitting in matches.values() for name in fitting},
            [cell for cell in self._columns[heading] if cell not in matches],
            f"the column {heading!r} of {self.table}" if heading else str(self.table),
        )

    def _best_column(self, names: list[str], path: Path | None, source_name: str) -> tuple[str, dict[str, set[str]]]:
        """Finds the column to use, and returns its heading and the images that it names.

        The ways to read a cell are tried from the surest to the loosest, and the first that fits decides the column.
        """
        # `similar` may put a set's path before each name. That is the source's own, or that of its converted folder.
        is_source = cache(lambda folder: path is not None and os.path.realpath(folder) == os.path.realpath(path))

        def has_its_name(folder: str) -> bool:
            return _parts(folder)[-1:] == _parts(source_name)

        ways = [_Way(is_source), _Way(), _Way(has_its_name), _Way(takes_ends=True)]
        for way in ways:
            fitting = {heading: found for heading, cells in self._columns.items() if (found := way.match(names, cells))}
            prefixes = {_prefix(*next(iter(found.items()))) for found in fitting.values()}
            if way.is_prefix is has_its_name and len(prefixes) > 1:
                raise FastloadError(
                    f"In {self.table}, the names in both columns fit {source_name}, though they are of two different "
                    "sets. Delete the column of the other set."
                )
            for heading, matches in fitting.items():
                if heading == "first" and any(map(way.paths, self._columns.get("second", ()))):
                    raise FastloadError(
                        f"{source_name} has images of the column 'first' in {self.table}, but none of 'second'. If "
                        f"those copies are already removed, leave out {option(self._keyword)}. If the 'first' images "
                        "are meant, delete the column 'second'."
                    )
                for other_way in ways:
                    if rest := [cell for cell in self._columns[heading] if cell not in matches]:
                        matches |= other_way.match(names, rest)
                return heading, matches
        shown = examples(repr(cells[0][:80]) for cells in self._columns.values() if cells)
        raise FastloadError(
            f"None of the names in {self.table}, such as {shown}, is an image of the source. Pass a table that "
            "`fastload similar` wrote for these images, or a file that lists their paths within the source."
        )


class _Way(NamedTuple):
    """One way to read a cell as an image's name."""

    is_prefix: Callable[[str], bool] | None = None  # If set, a cell must begin with a folder that passes this test.
    takes_ends: bool = False  # If true, a cell may be just the end of a name.

    def match(self, names: list[str], cells: list[str]) -> dict[str, set[str]]:
        """Finds the names that each cell fits."""
        cells_by_path = defaultdict(list)
        for cell in cells:
            for path in self.paths(cell):
                cells_by_path[path].append(cell)
        matches = defaultdict(set)
        for name in names if cells_by_path else ():
            parts = _parts(name)
            for start in range(len(parts) if self.takes_ends else 1):
                for cell in cells_by_path.get(parts[start:], ()):
                    matches[cell].add(name)
        return dict(matches)

    def paths(self, cell: str) -> list[tuple[str, ...]]:
        """The files of the source that the cell can mean, be they still there or not."""
        parts, root = _parts(cell), "/" if cell.startswith("/") else ""
        if self.is_prefix is None:
            return [parts]
        return [parts[n:] for n in range(1, len(parts)) if self.is_prefix(root + "/".join(parts[:n]))]


def _prefix(cell: str, names: set[str]) -> tuple[str, ...]:
    return _parts(cell)[: -len(_parts(min(names)))]


def _parts(path: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", as_unicode(path)).replace("\\", "/").split("/")
    return tuple(part.strip() for part in parts if part not in ("", "."))
