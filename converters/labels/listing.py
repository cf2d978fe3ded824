"""What a path holds, before its folders, tables and lists are given a meaning."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from fastload.converters.labels.tables import Table, require_table_size
from fastload.converters.source import Details, Item, Source
from fastload.wording import counted, option


@dataclass(frozen=True)
class Arrangement:
    """The splits and classes that the folders give, or the format itself. Tables and lists may still change them."""

    splits: dict[str, list[Item]]
    label_origin: str
    classes: list[str]
    # These are lines of the printed plan: as they are if these labels are stored, and as they are otherwise.
    meanings: Sequence[str] = ()
    meanings_without_labels: Sequence[str] = ()
    # If a split's labels are to be stored from here, the conversion stops with its question instead.
    doubts: Mapping[str, str] = field(default_factory=dict)
    names_splits: bool = False  # If false, all is in train for lack of any other word.


@dataclass(frozen=True)
class Listing:
    source: Source
    layout: str  # This tells the user what the source was recognised as.
    details: Details
    items: list[Item]
    is_tree: bool  # If true, the items' paths must tell their splits and classes.
    folders: Sequence[str] = ()  # These include the empty ones.
    others: Sequence[Item] = ()  # These files are no samples.
    read_other: Callable[[Item], bytes] = lambda _: b""

    @property
    def tree(self) -> list[Item]:
        return self.items if self.is_tree else []

    @cached_property
    def others_by_name(self) -> dict[str, Item]:
        return {item.name: item for item in self.others}

    def table(self, item: Item, encoding: str | None = None) -> Table:
        """`item` is one of `others`."""
        folder = posixpath.dirname(item.name)

        def read_beside(name: str) -> bytes:
            path = posixpath.join(folder, name)
            if (found := self.others_by_name.get(path)) is None:
                raise FileNotFoundError(path)
            require_table_size(path, found.size)
            return self.read_other(found)

        return Table(item.name, folder, read_beside, encoding)

    def noting(self, *notes: str) -> Self:
        return replace(self, details=replace(self.details, notes=[*self.details.notes, *notes]))


class Ignored:
    """The patterns of `--ignore`.

    Each fits the end of a file's path, or of a folder's and so all that it holds. With a leading slash, it must fit the
    whole path.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = {pattern: _as_regex(pattern) for pattern in patterns}
        self._counts = Counter[str]()

    def __call__(self, path: str) -> bool:
        if not self._patterns:
            return False
        fitting = [pattern for pattern, regex in self._patterns.items() if regex.search(path)]
        self._counts.update(fitting)
        return bool(fitting)

    def notes(self) -> list[str]:
        return [
            f"{option('ignore', pattern)} leaves out {counted(count, 'file or folder', 'files or folders')}."
            if (count := self._counts[pattern])
            else f"Warning: {option('ignore', pattern)} fits no file or folder. Give a path within the source."
            for pattern in self._patterns
        ]


def _as_regex(pattern: str) -> re.Pattern[str]:
    path = posixpath.normpath(pattern)
    inner = re.escape(path.lstrip("/")).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
    return re.compile(f"{'^/?' if path.startswith('/') else '(^|/)'}{inner}($|/)")


def summary_of_files(files: Iterable[Item]) -> list[str]:
    """Files by their names where they are few, and otherwise counted by their extensions."""
    by_suffix = defaultdict(list)
    for item in files:
        by_suffix[posixpath.splitext(item.name)[1].lower() or "other"].append(item.name)
    groups = sorted(by_suffix.items(), key=lambda pair: -len(pair[1]))
    return [
        text for suffix, names in groups for text in (names if len(names) <= 2 else [f"{len(names):,} {suffix} files"])
    ]
