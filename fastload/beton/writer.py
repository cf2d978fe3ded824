"""Writing a beton of images and labels that FFCV reads too."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

import numpy as np
from zlib_ng import zlib_ng

from fastload.beton import catalog, layout
from fastload.beton.layout import Field, Kind
from fastload.files import publish

_FIELDS = (Field("image", Kind.IMAGE), Field("label", Kind.INT))
_ROW = layout.row_type(_FIELDS)
_ROWS_START = layout.rows_offset(len(_FIELDS))


class ImageInfo(NamedTuple):
    mode: int
    width: int
    height: int
    length: int
    crc: int

    @classmethod
    def of(cls, stored: bytes, mode: int, width: int, height: int) -> Self:
        return cls(mode, width, height, len(stored), zlib_ng.crc32(stored))


class BetonWriter:
    """Writes to `NAME.partial`. The header comes last, and `publish` gives the whole file its name.

    Rows are reserved for `capacity` samples, and fewer may be added. The bytes depend only on what is added.
    """

    def __init__(
        self, path: Path, capacity: int, classes: Sequence[str], *, page_bytes: int = layout.DEFAULT_PAGE_BYTES
    ) -> None:
        self.path = path
        self.partial_path = self.partial_path_of(path)
        self.count = 0
        self._classes = list(classes)
        self._page_bytes = page_bytes
        self._rows = np.zeros(capacity, _ROW)
        self._lengths = np.zeros(capacity, np.uint32)
        self._checksums = np.zeros(capacity, np.uint32)
        self._source_ends = np.zeros(capacity, np.uint64)
        self._sources = bytearray()
        self._end = math.ceil((_ROWS_START + self._rows.nbytes) / page_bytes) * page_bytes
        self._descriptor = os.open(self.partial_path, os.O_RDWR | os.O_CREAT, 0o666)
        # The file may hold bytes of an interrupted run, until the first write cuts them off.
        self._has_leftovers = True
        self._write(bytes(layout.HEADER.itemsize), 0)

    @staticmethod
    def partial_path_of(path: Path) -> Path:
        return path.with_name(f"{path.name}.partial")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        os.close(self._descriptor)

    def add(self, stored: bytes, image: ImageInfo, label: int, source: str) -> None:
        self._drop_leftovers()
        self._write(stored, self._place(image.length)[0])
        self._record(image, label, source)

    def adopt(self, image: ImageInfo, label: int, source: str) -> bool:
        """Like `add`, for an image that an interrupted run already wrote. False if it did not reach the disk."""
        present = os.pread(self._descriptor, image.length, self._place(image.length)[0])
        if len(present) != image.length or zlib_ng.crc32(present) != image.crc:
            return False
        self._record(image, label, source)
        return True

    def finish(self) -> None:
        self._drop_leftovers()
        rows, checksums = self._rows[: self.count], self._checksums[: self.count]
        header = np.array((layout.VERSION, len(_FIELDS), self._page_bytes, self.count, 0), layout.HEADER)
        descriptors = np.array(
            [(field.kind, field.name, catalog.MAGIC if field.kind == Kind.IMAGE else b"") for field in _FIELDS],
            layout.DESCRIPTOR,
        )
        fingerprint = hashlib.sha256(json.dumps(self._classes).encode() + checksums.tobytes()).hexdigest()[:32]
        preamble_crc = catalog.preamble_crc(header.tobytes() + descriptors.tobytes())
        end = self._end
        for part in catalog.encode(
            self._classes, fingerprint, preamble_crc, checksums, self._source_ends[: self.count], self._sources
        ):
            end = self._write(part, end)
        table = np.empty(self.count, layout.TABLE_ENTRY)
        table["sample"] = np.arange(self.count)
        table["pointer"] = rows["image"]["pointer"]
        table["length"] = self._lengths[: self.count]
        self._write(table.tobytes(), end)
        # The rows are viewed as bytes, since a copy of records leaves their padding undefined.
        self._write(self._rows.view(np.uint8).tobytes(), _ROWS_START)
        os.fsync(self._descriptor)
        header["table"] = end
        self._write(header.tobytes() + descriptors.tobytes(), 0)

    def publish(self) -> None:
        publish(self.partial_path, self.path)

    def _place(self, length: int) -> tuple[int, int]:
        """The next blob's pointer, and the page size that it needs.

        Pages may double at any time: a blob inside one page is also inside the page of twice the size.
        """
        page_bytes = max(self._page_bytes, 1 << (length - 1).bit_length())
        room = -self._end % page_bytes
        return self._end + (room if length > room else 0), page_bytes

    def _record(self, image: ImageInfo, label: int, source: str) -> None:
        pointer, self._page_bytes = self._place(image.length)
        self._end = pointer + image.length
        index = self.count
        self._rows[index] = (image.mode, image.width, image.height, pointer), label
        self._lengths[index] = image.length
        self._checksums[index] = zlib_ng.crc32(self._rows[index : index + 1].view(np.uint8).data, image.crc)
        self._sources += source.encode(errors="surrogateescape")
        self._source_ends[index] = len(self._sources)
        self.count += 1

    def _drop_leftovers(self) -> None:
        if self._has_leftovers:
            os.ftruncate(self._descriptor, self._end if self.count else 0)
            self._has_leftovers = False

    def _write(self, content: bytes | bytearray, offset: int) -> int:
        rest = memoryview(content)
        while rest:
            written = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        return offset
