"""Where a conversion's files go. Those for object storage are written to a local folder first."""

import hashlib
import os
import re
import shutil
from pathlib import Path

from fastload.beton.file import OpenFile
from fastload.beton.reader import Beton
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.facts import PartFacts, listing_of
from fastload.files import publish
from fastload.storage import cache, folders
from fastload.storage.urls import Location, Url, writable
from fastload.terminal import printable

# Appending and `--part` write these, and the first is the list of them.
_FILES_OF_PARTS = re.compile(
    rf"{re.escape(manifest.FILE_NAME)}|part-\d{{5}}-of-\d{{5}}\.json|skipped-part-\d{{5}}-of-\d{{5}}\.txt"
    r"|(train|val|test)-(part-\d{5}-of-\d{5}|\d{5,}-[0-9a-f]{8})\.beton"
)


class Destination:
    def __init__(self, place: Location, cache_dir: str | os.PathLike[str] | None, task: str) -> None:
        """Conversions to one place that run side by side differ in `task`."""
        self.place = writable(place, "--out")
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

    def names_of_parts(self) -> list[str]:
        """The lists come before the betons, so that deleting in this order never leaves a list that names a gap."""
        return sorted(filter(_FILES_OF_PARTS.fullmatch, self.names()), key=lambda name: name.endswith(".beton"))

    def publish(self, writer: SplitWriter, name: str) -> Location:
        target = self.place / name
        if isinstance(target, Path):
            publish(writer.partial_path, target)
        else:
            with writer.partial_path.open("rb") as file:
                target.upload(file)
        return target

    def list_skipped(self, writers: list[SplitWriter], name: str) -> Location:
        if skipped := sorted(entry for writer in writers for entry in writer.skipped):
            lines = (printable(f"{file}: {reason}") + "\n" for file, reason in skipped)
            folders.store("".join(lines).encode(errors="backslashreplace"), self.place / name)
        else:
            (self.place / name).unlink(missing_ok=True)
        return self.place / name

    def clean_up(self) -> None:
        if self.is_remote:
            shutil.rmtree(self.folder, ignore_errors=True)


def facts_of_written(writer: SplitWriter, name: str) -> PartFacts:
    return listing_of(Beton.over(OpenFile(writer.partial_path)), name)
