"""Finding the image that a table's row means."""

import posixpath
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from fastload.converters.source import Item

AMBIGUOUS = -1

Find = Callable[[str], int | None]  # It maps a row's path to an index among the items.


def _parts(path: str) -> list[str]:
    if not path.isascii():  # In an ASCII locale, a file's UTF-8 name arrives as escaped bytes.
        with suppress(UnicodeError):
            path = path.encode(errors="surrogateescape").decode()
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]


def _without_extension(path: str) -> str:
    return re.sub(r"\.\w{1,4}$", "", path).casefold()


class Finder:
    """Finds an image by any end of its path, or a longer path that ends in it; else without extension or case."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._tables: dict[tuple[int, bool], dict[str, int]] = {}

    def find(self, path: str) -> int | None:
        parts = _parts(path)
        for loose in (False, True):
            for depth in range(min(len(parts), self._deepest), 0, -1):
                key = "/".join(parts[-depth:])
                table = self._table(depth, loose)
                index = table.get(key.casefold(), table.get(_without_extension(key))) if loose else table.get(key)
                # Leading folders may be dropped only where the image's own path has none left to disagree with them.
                if index is not None and (
                    depth == len(parts) or (index >= 0 and len(_parts(self._items[index].name)) == depth)
                ):
                    return index
        return None

    @cached_property
    def _deepest(self) -> int:
        return max((item.name.count("/") for item in self._items), default=0) + 1

    def _table(self, depth: int, loose: bool) -> dict[str, int]:
        if (depth, loose) not in self._tables:
            table = self._tables[depth, loose] = {}
            simplify: Callable[[str], str] = _without_extension if loose else str
            whole = set()
            for index, item in enumerate(self._items):
                if (
                    len(parts := _parts(item.name)) >= depth
                    and (key := simplify("/".join(parts[-depth:]))) not in whole
                ):
                    is_whole = len(parts) == depth and not loose  # An exact path wins over the end of a longer one.
                    table[key] = AMBIGUOUS if key in table and not is_whole else index
                    if is_whole:
                        whole.add(key)
        return self._tables[depth, loose]


def seen_from(folder: str, items: list[Item], anywhere: Finder) -> Find | None:
    """Makes a finder for paths that are relative to a table's own folder.

    It is None if that folder is the top of the source.
    """
    if not folder:
        return None
    inside = [index for index, item in enumerate(items) if item.name.startswith(f"{folder}/")]
    finder = Finder([items[index] for index in inside])

    def find(path: str) -> int | None:
        joined = posixpath.normpath(posixpath.join(folder, path.replace("\\", "/")))
        if not joined.startswith(f"{folder}/"):
            return anywhere.find(joined)
        index = finder.find(joined)
        index = finder.find(path) if index is None else index
        return index if index is None or index == AMBIGUOUS else inside[index]

    return find
