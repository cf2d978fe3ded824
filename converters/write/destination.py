"""Where a conversion's files go. Those for object storage are written to a local folder first."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fastload.beton.file import FINISHED, UNFINISHED, OpenFile, is_unfinished, open_file
from fastload.beton.reader import Beton
from fastload.converters.source import SPLITS
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.facts import PartFacts, listing_of
from fastload.errors import FastloadError
from fastload.files import flush_to_disk, publish
from fastload.storage import cache, folders
from fastload.storage.urls import Location, Url, writable
from fastload.terminal import printable, progress
from fastload.wording import format_bytes, option

_BETON = r"(train|val|test)(|-part-\d{5}-of-\d{5}|-\d{5,}-[0-9a-f]{8})\.beton"
_DATA_FILE = re.compile(rf"{_BETON}|{re.escape(manifest.FILE_NAME)}|part-\d{{5}}-of-\d{{5}}\.json")
_SKIPPED_OF_A_PARTITION = re.compile(r"skipped-part-\d{5}-of-\d{5}\.txt")
# A kill leaves these behind: unfinished betons with their journals, and small files that were being stored.
_WORKING_FILE = re.compile(
    r"(train|val|test)(-[\w-]+)?\.beton\.(partial|journal)|\.lock-part-\d{5}-of-\d{5}"
    rf"|\.({_DATA_FILE.pattern}|skipped[\w-]*\.txt|{re.escape(UNFINISHED)})\.\w+\.partial"
)


class Destination:
    def __init__(self, place: Location, cache_dir: str | os.PathLike[str] | None, task: str, quiet: bool) -> None:
        """Conversions to one place that run side by side differ in `task`."""
        self.place = writable(place, option("out"))
        if manifest.is_selection(place):
            raise FastloadError(
                f"{place} holds a selection, which converting would destroy. Add images to its base and select again, "
                f"or name another {option('out')}."
            )
        self.permissions, self._quiet = folders.Permissions(), quiet
        self._uploaded: set[str] = set()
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

    def learn_permissions(self, suffix: str, must_read: bool) -> None:
        """It raises if the place cannot be written. Conversions that run side by side differ in `suffix`."""
        if self.is_remote:
            self.permissions = folders.try_out(self.place / f".probe{suffix}", must_read)

    def denial_of_deleting(self, purpose: str) -> FastloadError:
        return FastloadError(
            f"{purpose} needs the permission to delete in {self.place}, which these credentials lack. Grant it, or "
            f"name another {option('out')}."
        )

    @property
    def is_unfinished(self) -> bool:
        return is_unfinished(self.names())

    def mark_unfinished(self) -> None:
        if UNFINISHED not in (names := self.names()):
            folders.store(b"Run the same `fastload convert` again.\n", self.place / UNFINISHED)
        if FINISHED in names and self.permissions.may_delete:
            self.remove([FINISHED])

    def mark_finished(self) -> None:
        if self.permissions.may_delete:
            self.remove([UNFINISHED])
        elif FINISHED not in self.names():
            folders.store(
                f"This takes back {UNFINISHED}, which could not be deleted.\n".encode(), self.place / FINISHED
            )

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

    def keep_uploaded(self, writers: Mapping[str, SplitWriter]) -> set[str]:
        """Finds the betons, by name, that an interrupted run has already uploaded. `publish` then leaves them be."""
        for name in writers.keys() & (self.names() if self.is_remote else ()):
            with suppress(FastloadError):  # One that cannot be read is uploaded again.
                if _identity(self.place / name) == _identity(writers[name].partial_path):
                    self._uploaded.add(name)
        return self._uploaded

    def publish(self, writer: SplitWriter, name: str) -> Location:
        target = self.place / name
        if isinstance(target, Path):
            publish(writer.partial_path, target)
        elif name not in self._uploaded:
            size = writer.partial_path.stat().st_size
            with writer.partial_path.open("rb") as file, progress(size, visible=not self._quiet, passing=True) as show:
                total = format_bytes(size)
                target.upload(file, lambda sent: show(sent, f"Uploading {name}: {format_bytes(sent)} of {total}"))
        return target

    def list_skipped(self, writers: list[SplitWriter], name: str, earlier_lines: Iterable[str] = ()) -> Location:
        skipped = sorted(entry for writer in writers for entry in writer.skipped)
        skipped += writers[0].samples.unpaired if writers else ()
        lines = [*earlier_lines, *(printable(f"{file}: {reason}") for file, reason in skipped)]
        file, content = self.place / name, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
        if not content and self.permissions.may_delete:
            file.unlink(missing_ok=True)
        elif name in self.names():
            if self.permissions.may_replace:
                folders.store(content, file)
        elif content:
            folders.store(content, file)
        return file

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


def _identity(file: Location) -> object:
    beton = Beton.over(open_file(file, cache.Cache(limit_gb=0)))
    return beton.file.size, beton.fingerprint, (catalog := beton.intact_catalog()) and catalog.provenance()


def facts_of_written(writer: SplitWriter, name: str) -> PartFacts:
    return listing_of(Beton.over(OpenFile(writer.partial_path)), name)
