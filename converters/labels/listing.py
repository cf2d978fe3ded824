"""What a path holds, before its folders, tables and lists are given a meaning."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fastload.converters.source import Item
from fastload.wording import option

if TYPE_CHECKING:
    from fastload.converters.encode.rasters.reading import Content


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
    used_options: Sequence[str] = ()  # The format has its own columns, to which these flags were applied.


@dataclass(frozen=True)
class Listing:
    layout: str  # This tells the user what the source was recognised as.
    read: Callable[[Item], "Content"]
    # A format such as Parquet arranges its images itself. Otherwise `tree` has them, and their paths must tell.
    arranged: Arrangement | None = None
    tree: list[Item] = field(default_factory=list)
    folders: Sequence[str] = ()  # These include the empty ones.
    is_archive: bool = False
    others: list[Item] = field(default_factory=list)  # These files are no samples.
    read_other: Callable[[Item], bytes] = lambda _: b""
    unused_fields: Counter[str] = field(default_factory=Counter)  # This counts the samples that have each unused field.
    undecoded: Sequence[str] = ()  # These images lie in a zip that does not say how their names are encoded.
    notes: list[str] = field(default_factory=list)
    # The rest are passed on to the Source, which explains them.
    stamp: str = ""
    folder: Path | None = None
    all_shards: list[str] = field(default_factory=list)
    overlooked: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.tree or self.all_shards or (self.arranged and any(self.arranged.splits.values())))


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
            f"{option('ignore', pattern)} leaves out {count:,} file(s) or folder(s)."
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
