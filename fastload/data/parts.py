"""One beton of a data set, and how its bytes are reached."""

import resource
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from fastload.beton.file import File, OpenFile, open_file
from fastload.beton.layout import Field, Kind
from fastload.beton.reader import Beton
from fastload.data.classes import label_vectors
from fastload.data.facts import PartFacts
from fastload.data.groups import group_numbers
from fastload.errors import FastloadError
from fastload.storage.cache import Cache
from fastload.storage.remote_file import RemoteFile
from fastload.storage.urls import Location, Url

# The parts of all data sets together keep at most this share of the process's limit of open files. Any further part is
# opened for each read.
_SHARE_OF_OPEN_FILES = 0.25
_kept_open: WeakSet[OpenFile] = WeakSet()


@dataclass(eq=False)
class Part:
    """Its index is either held in memory, as `beton`, or read page by page through its facts."""

    path: Location
    facts: PartFacts
    fields: tuple[Field, ...]
    cache: Cache
    beton: Beton | None = None
    kept: bytes | None = None  # In a selection, this has a bit for each of the beton's samples. None keeps them all.

    def __post_init__(self) -> None:
        self.absolute_path = self.path.absolute()
        self.has_checksums = self.beton is None or self.beton.structure.catalog is not None
        self._length = self.facts.samples if self.kept is None else int.from_bytes(self.kept).bit_count()

    def __len__(self) -> int:
        """Counts the samples that belong to the data set."""
        return self._length

    def is_kept(self) -> NDArray[np.bool_]:
        """Says for each sample of the beton whether it belongs to the data set."""
        if self.kept is None:
            return np.ones(self.facts.samples, bool)
        return np.unpackbits(np.frombuffer(self.kept, np.uint8), count=self.facts.samples, bitorder="little").view(bool)

    def places(self) -> NDArray[np.int64]:
        """Lists the places of those samples in the beton, in rising order."""
        return np.flatnonzero(self.is_kept())

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens its file anew, and so does its beton."""
        cached = ("kept_file", "_sealed_file", "label_vectors", "group_numbers")
        return {name: value for name, value in vars(self).items() if name not in cached}

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @property
    def label_field(self) -> str | None:
        """Names the field of class labels. In FFCV's files, that is known only if just one has whole numbers."""
        if self.has_checksums:
            return "label"
        names = [field.name for field in self.fields if field.kind == Kind.INT]
        return names[0] if len(names) == 1 else None

    @cached_property
    def kept_file(self) -> File | None:
        """A file that is kept open survives being deleted or renamed over."""
        if self.beton is not None:
            return self.beton.file
        if isinstance(self.path, Url):
            return RemoteFile(self.path, self.cache, self.facts.size, self.facts.fingerprint)
        if len(_kept_open) >= _SHARE_OF_OPEN_FILES * resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            return None
        _kept_open.add(file := self._open_local())
        return file

    def file(self) -> File:
        return self.kept_file or self._open_local()

    def whole(self) -> Beton:
        """Opens the beton with its whole index and source paths, to read single samples and to name what is wrong."""
        beton = self.beton
        if beton is None:
            beton = Beton.over(self._sealed_file if self.is_remote else self.file())
        if beton.fingerprint != self.facts.fingerprint:
            raise self.other_data_error()
        return beton

    @cached_property
    def label_vectors(self) -> NDArray[np.int8]:
        return label_vectors(self.whole())

    @cached_property
    def group_numbers(self) -> NDArray[np.int64]:
        return group_numbers(self.whole())

    def other_data_error(self) -> FastloadError:
        return FastloadError(
            f"{self.path} is damaged, or has been replaced by other data than its data set lists. Put the right file "
            "back, or convert the data set again."
        )

    @cached_property
    def _sealed_file(self) -> File:
        """The facts have no checksum of the source paths, so the object itself must vouch for those."""
        return open_file(self.path, self.cache)

    def _open_local(self) -> OpenFile:
        assert not isinstance(self.absolute_path, Url)
        file = OpenFile(self.absolute_path)
        if file.size != self.facts.size:
            raise self.other_data_error()
        return file
