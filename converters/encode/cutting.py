"""Replacing a file by the samples that it holds, such as a slide by its tiles or a video by its frames.

These pieces share their file's label, split and group. Each is named after its file and its place there, as in
a.svs#x=0,y=256 or b.mp4#t=1.500.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from fastload.converters.encode.images import reading_errors
from fastload.converters.errors import UNREADABLE, BadImageError, UnreadableError, retrying
from fastload.converters.raster import Content
from fastload.converters.samples import Samples
from fastload.converters.source import Item, Record
from fastload.terminal import progress


class Cut(NamedTuple):
    """What one file gives."""

    # By its place, this is what `Cutter.read` needs to find each piece. A place is names with numbers: "x=0,y=256".
    pieces: Mapping[str, Any]
    left_out: int = 0  # This many further pieces were not worth keeping.
    problem: str = ""  # If some pieces are lost, or there is none, this is the reason for the list of skipped files.


class Cutter(ABC):
    """Several threads call `cut` and `read` at once."""

    activity: str  # This begins the line of progress.

    def __init__(self) -> None:
        self.stopped = Event()  # It is set when no more results are wanted, so that a long `cut` can return early.

    def takes(self, item: Item) -> bool:
        """Other items stay as they are."""
        return True

    @abstractmethod
    def cut(self, item: Item) -> Cut:
        """BadImageError skips the file. After an OSError it is called again."""

    @abstractmethod
    def read(self, key: Any) -> Content:
        """Gives a piece. They are asked for in any order, so `cut` may have to keep them in scratch space."""

    @abstractmethod
    def summary(self, files: int, pieces: int, left_out: int) -> str:
        """Words a line for the plan."""


class Piece(NamedTuple):
    """The key of an item that was cut from a file."""

    cutter: Cutter
    key: Any


def cut_files(samples: Samples, cutter: Cutter, at_once: int, skips_unreadable: bool, visible: bool) -> Samples:
    """A file that has a problem also stays as an item, whose key is the reason, so that it is listed as skipped."""
    files = [item for item in samples.items() if cutter.takes(item)]
    if not files:
        return samples
    replacements: dict[int, list[Item]] = {}  # Names may recur in different splits, so these go by the items' ids.
    piece_count = left_out = 0
    with ExitStack() as cleanup, progress(len(files), visible=visible, passing=True) as show:
        threads = ThreadPoolExecutor(at_once)
        cleanup.callback(threads.shutdown, cancel_futures=True)
        cleanup.callback(cutter.stopped.set)
        cuts = threads.map(partial(_cut_or_explain, samples, cutter, skips_unreadable), files)
        show(0, cutter.activity)
        for done, (file, cut) in enumerate(zip(files, cuts, strict=True), 1):
            replacements[id(file)] = _items_of(file, cut, cutter)
            piece_count, left_out = piece_count + len(cut.pieces), left_out + cut.left_out
            show(done, f"{cutter.activity}: {done:,}/{len(files):,} files")

    def read(item: Item) -> Content | Record:
        if isinstance(item.key, Piece):
            return item.key.cutter.read(item.key.key)
        if isinstance(item.key, Problem):
            raise BadImageError(item.key)
        return samples.read(item)

    splits = {
        split: [new for item in items for new in replacements.get(id(item), [item])]
        for split, items in samples.splits.items()
    }
    return replace(samples, splits=splits, read=read).noting(cutter.summary(len(files), piece_count, left_out))


class Problem(str):
    """The key of a file that could not be cut in full. It is the reason."""


def _items_of(file: Item, cut: Cut, cutter: Cutter) -> list[Item]:
    group = file.group or file.name
    items = [Item(f"{file.name}#{at}", file.label, 0, Piece(cutter, key), group) for at, key in cut.pieces.items()]
    return [*items, file._replace(size=0, key=Problem(cut.problem), group=group)] if cut.problem else items


def _cut_or_explain(samples: Samples, cutter: Cutter, skips_unreadable: bool, item: Item) -> Cut:
    def attempt() -> Cut:
        with reading_errors():
            return cutter.cut(item)

    folder = samples.source.details.folder
    path = folder and folder / item.name
    try:
        return retrying(attempt, item.name)
    except BadImageError as error:
        return Cut({}, problem=str(error))
    except UnreadableError as error:
        # The error may also be that of the scratch space, which is no reason to skip the file.
        if not skips_unreadable or error.filename != str(path):
            raise
        return Cut({}, problem=f"{UNREADABLE}: {error.strerror}")
