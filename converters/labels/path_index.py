"""Finding the images that a table's row may mean."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from fastload.converters.source import Item

_EXTENSION = re.compile(r"\.(nii\.gz|\w{1,4})$")


def path_parts(path: str) -> list[str]:
    if not path.isascii():  # In an ASCII locale, a file's UTF-8 name arrives as escaped bytes.
        with suppress(UnicodeError):
            path = path.encode(errors="surrogateescape").decode()
        path = unicodedata.normalize("NFC", path)
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def _without_extension(path: str) -> str:
    return _EXTENSION.sub("", path).casefold()


def _without_zeros(path: str) -> str:
    """A spreadsheet saves the id 00007 as 7."""
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", _without_extension(path))


class FolderIndex:
    """Finds the files of a folder by any end of its path. The letter case and a number's leading zeros do not count."""

    def __init__(self, items: Sequence[Item]) -> None:
        inside = defaultdict[tuple[str, ...], list[int]](list)
        for place, item in enumerate(items):
            folders = tuple(item.name.split("/")[:-1])
            for depth in range(1, len(folders) + 1):
                inside[folders[:depth]].append(place)
        self._by_end = defaultdict[str, dict[int, list[int]]](dict)
        for folder, places in inside.items():
            for start in range(len(folder)):  # Of two nested folders of one name, the outer one comes first, and stays.
                self._by_end[self._key("/".join(folder[start:]))].setdefault(places[0], places)

    def find(self, path: str) -> dict[int, list[int]]:
        """For each folder that fits, gives the places of all files below it, under the first of those places."""
        return self._by_end.get(self._key(path), {})

    @staticmethod
    def _key(path: str) -> str:
        return "/".join(re.sub(r"^0+(?=\d+$)", "", part).casefold() for part in path_parts(path))


class PathIndex:
    """Finds an image by any end of its path, or by a longer path that ends in it.

    Failing that, the extension and the letter case do not count, and then neither do a number's leading zeros.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        self._tables: dict[tuple[int, Callable[[str], str]], dict[str, int | list[int]]] = {}

    def find(self, path: str) -> Sequence[int]:
        """Gives the places of all the items that fit equally well."""
        parts = path_parts(path)
        for simplify in (str, _without_extension, _without_zeros):
            if simplify is _without_zeros and not (parts and _without_extension(parts[-1]).isdecimal()):
                break
            for depth in range(min(len(parts), self._deepest), 0, -1):
                key, table = "/".join(parts[-depth:]), self._table(depth, simplify)
                # An id such as 1.2.840 has no extension to lose.
                whole = key.casefold() if simplify is _without_extension and key.casefold() in table else simplify(key)
                found = table.get(whole, [])
                places = [found] if isinstance(found, int) else found
                # Leading folders may be dropped only where the image's own path has none left to disagree with them.
                if depth < len(parts):
                    places = places if len(places) == 1 and self._items[places[0]].name.count("/") < depth else []
                if places:
                    return places
        return ()

    @cached_property
    def _deepest(self) -> int:
        return max((item.name.count("/") for item in self._items), default=0) + 1

    def _table(self, depth: int, simplify: Callable[[str], str]) -> dict[str, int | list[int]]:
        """Most keys fit one item, and a list for each would take much memory."""
        if (depth, simplify) not in self._tables:
            table = self._tables[depth, simplify] = {}
            whole_paths = {}
            for place, item in enumerate(self._items):
                if len(parts := path_parts(item.name)) < depth:
                    continue
                key = simplify("/".join(parts[-depth:]))
                earlier = table.setdefault(key, place)
                if isinstance(earlier, list):
                    earlier.append(place)
                elif earlier != place:
                    table[key] = [earlier, place]
                if len(parts) == depth and simplify is str:
                    whole_paths[key] = place
            table.update(whole_paths)  # An exact path wins over the end of a longer one.
        return self._tables[depth, simplify]
