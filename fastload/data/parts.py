"""One beton of a data set, and how its bytes are reached."""

import resource
from functools import cached_property
from typing import Any, Self
from weakref import WeakSet

from fastload.beton.file import File, OpenFile, open_file
from fastload.beton.layout import Field
from fastload.beton.reader import Beton
from fastload.data.facts import PartFacts, facts_of, listing_of
from fastload.errors import FastloadError
from fastload.storage.cache import Cache
from fastload.storage.remote_file import RemoteFile
from fastload.storage.urls import Location, Url

# The parts of all data sets together keep at most this share of the process's limit of open files. Any further part is
# opened for each read.
_SHARE_OF_OPEN_FILES = 0.25
_kept_open: WeakSet[OpenFile] = WeakSet()


class Part:
    """Its index is either held in memory, as `beton`, or read page by page through its facts."""

    def __init__(self, path: Location, facts: PartFacts, fields: tuple[Field, ...], cache: Cache) -> None:
        self.path, self.facts, self.fields, self.cache = path, facts, fields, cache
        self.absolute_path = path.absolute()
        self.beton: Beton | None = None
        self.has_checksums = True

    @classmethod
    def held(cls, beton: Beton, cache: Cache) -> Self:
        part = cls(beton.path, facts_of(beton), tuple(beton.structure.fields.values()), cache)
        part.beton, part.has_checksums = beton, beton.structure.catalog is not None
        return part

    @classmethod
    def listed(cls, beton: Beton, cache: Cache) -> Self:
        """It lets go of the beton, its index and its open file."""
        return cls(beton.path, listing_of(beton, beton.path.name), tuple(beton.structure.fields.values()), cache)

    def __len__(self) -> int:
        return self.facts.samples

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.absolute_path, self.facts, self.fields, self.cache, self.beton is not None)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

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
        beton = Beton.over(self.file()) if self.beton is None else self.beton
        if beton.fingerprint != self.facts.fingerprint:
            raise self.other_data_error()
        return beton

    def other_data_error(self) -> FastloadError:
        return FastloadError(
            f"{self.path} is damaged, or has been replaced by other data than its data set lists. Put the right file "
            "back, or convert the data set again."
        )

    def _open_local(self) -> OpenFile:
        assert not isinstance(self.absolute_path, Url)
        file = OpenFile(self.absolute_path)
        if file.size != self.facts.size:
            raise self.other_data_error()
        return file


def _reopen(
    path: Location, absolute: Location, facts: PartFacts, fields: tuple[Field, ...], cache: Cache, is_held: bool
) -> Part:
    part = Part(absolute, facts, fields, cache)
    if is_held:
        part.beton = Beton.over(open_file(absolute, cache))
        part.has_checksums = part.beton.structure.catalog is not None
        if part.beton.fingerprint != facts.fingerprint:
            raise FastloadError(f"{path} has been replaced by other data since it was opened. Open it again.")
    part.path = path if path.absolute() == absolute else absolute
    return part
