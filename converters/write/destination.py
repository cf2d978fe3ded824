"""Where a conversion's files go. Those for object storage are written to a local folder first."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastload.beton.file import UNFINISHED, OpenFile
from fastload.beton.reader import Beton
from fastload.converters.source import SPLITS
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.facts import PartFacts, listing_of
from fastload.files import flush_to_disk, publish
from fastload.storage import cache, folders
from fastload.storage.urls import Location, Url, writable
from fastload.terminal import printable
from fastload.wording import option

_BETON = r"(train|val|test)(|-part-\d{5}-of-\d{5}|-\d{5,}-[0-9a-f]{8})\.beton"
_DATA_FILE = re.compile(rf"{_BETON}|{re.escape(manifest.FILE_NAME)}|part-\d{{5}}-of-\d{{5}}\.json")
_SKIPPED_OF_A_PARTITION = re.compile(r"skipped-part-\d{5}-of-\d{5}\.txt")
# A kill leaves these behind: unfinished betons with their journals, and small files that were being stored.
_WORKING_FILE = re.compile(
    r"(train|val|test)(-[\w-]+)?\.beton\.(partial|journal)|\.lock-part-\d{5}-of-\d{5}"
    rf"|\.({_DATA_FILE.pattern}|skipped[\w-]*\.txt|{re.escape(UNFINISHED)})\.\w+\.partial"
)


class Destination:
    def __init__(self, place: Location, cache_dir: str | os.PathLike[str] | None, task: str) -> None:
        """Conversions to one place that run side by side differ in `task`."""
        self.place = writable(place, option("out"))
        if isinstance(place, Url):
            name = f"converting-{hashlib.sha256(f'{place} {task}'.encode()).hexdigest()[:12]}"
            self.folder = (cache.default_folder() if cache_dir is None else Path(cache_dir).expanduser()) / name
        else:
            self.folder = place

    @property
    def is_remote(self) -> bool:
        return isinstance(self.place, Url)

    def names(self) -> list[str]:
        return folders.names_in(self.place)

    def data_files(self) -> list[str]:
        """Lists the data set that is there, in an order for deleting it.

        Readers start from the train split, so that goes first. The lists of parts go last: while they name a missing
        beton, readers stop, whereas without them train.beton would pass for the whole.
        """
        names = [name for name in self.names() if _DATA_FILE.fullmatch(name)]
        order = (*(f"{split}.beton" for split in SPLITS), *SPLITS, "part", manifest.FILE_NAME)
        return sorted(names, key=lambda name: next(n for n, start in enumerate(order) if name.startswith(start)))

    def skipped_lists_of_partitions(self) -> list[str]:
        return list(filter(_SKIPPED_OF_A_PARTITION.fullmatch, self.names()))

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.place / name).unlink(missing_ok=True)
        if isinstance(self.place, Path):  # After a power cut, no later step may have outlived this one.
            flush_to_disk(self.place)

    def publish(self, writer: SplitWriter, name: str) -> Location:
        target = self.place / name
        if isinstance(target, Path):
            publish(writer.partial_path, target)
        else:
            with writer.partial_path.open("rb") as file:
                target.upload(file)
        return target

    def list_skipped(self, writers: list[SplitWriter], name: str, earlier_lines: Iterable[str] = ()) -> Location:
        skipped = sorted(entry for writer in writers for entry in writer.skipped)
        if lines := [*earlier_lines, *(printable(f"{file}: {reason}") for file, reason in skipped)]:
            folders.store("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"), self.place / name)
        else:
            (self.place / name).unlink(missing_ok=True)
        return self.place / name

    def working_files(self, *marks: str) -> list[Path]:
        """Lists the files of unfinished work that have one of the `marks` in their names, or else all of them."""
        names = filter(_WORKING_FILE.fullmatch, folders.names_in(self.folder))
        return [self.folder / name for name in names if not marks or any(mark in name for mark in marks)]

    def clean_up(self, *marks: str) -> None:
        """Removes those files, also where an earlier run has left them."""
        for file in self.working_files(*marks):
            file.unlink(missing_ok=True)
        if self.is_remote:
            shutil.rmtree(self.folder, ignore_errors=True)


def facts_of_written(writer: SplitWriter, name: str) -> PartFacts:
    return listing_of(Beton.over(OpenFile(writer.partial_path)), name)
