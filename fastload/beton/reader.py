"""Reading betons, whether fastload or FFCV wrote them."""

import hashlib
import json
import mmap
import operator
import os
import stat
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastload.beton import layout, structure
from fastload.beton.catalog import NewerCatalogError
from fastload.beton.layout import Kind
from fastload.errors import FastloadError

REMEDY = "Copy or convert the file again."


class Beton:
    """A mapped beton file, checked on opening.

    `beton[i]` is a dict of every field. Images are (height, width, 3) uint8 arrays. Files from `convert` have "image"
    and "label", which is -1 where there is none. Attributes without a docstring are internal.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.descriptor = _open(self.path)
        weakref.finalize(self, os.close, self.descriptor)
        self._absolute_path = self.path.absolute()
        mapping = mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ)
        self.file = np.frombuffer(mapping, np.uint8)
        try:
            self.structure = structure.parse(self.file)
        except NewerCatalogError as error:
            raise FastloadError(f"Cannot read {path}: {error}. Upgrade fastload.") from None
        except ValueError as error:
            raise FastloadError(f"{path} is not a usable beton file: {error}. {REMEDY}") from None
        mapping.madvise(mmap.MADV_DONTNEED)  # the table is not needed again

    def __len__(self) -> int:
        return len(self.structure.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = self._position(index)
        return {name: self.value(name, index) for name in self.structure.fields}

    def __reduce__(self) -> tuple[Any, ...]:
        return Beton, (self._absolute_path,)

    def __repr__(self) -> str:
        return f"Beton({str(self.path)!r}, {len(self)} samples)"

    @property
    def classes(self) -> list[str]:
        """Class names by label. Empty for unlabelled data and for FFCV's files, which store no names."""
        return self.structure.catalog.classes if self.structure.catalog else []

    def source(self, index: int) -> str | None:
        """The sample's path within what was converted. None for FFCV's files."""
        catalog = self.structure.catalog
        if catalog and not catalog.sections_intact:
            raise FastloadError(f"The source paths and checksums in {self.path} are damaged. {REMEDY}")
        position = self._position(index)
        return catalog.source(position).decode(errors="surrogateescape") if catalog else None

    @cached_property
    def fingerprint(self) -> str:
        """Equal for files that hold the same samples in the same order.

        FFCV's files have no checksums, so theirs covers every label, size and length, and 64 of the images.
        """
        if self.structure.catalog:
            return self.structure.catalog.fingerprint
        digest = hashlib.sha256()
        for name, field in self.structure.fields.items():
            slots = self.structure.rows[name]
            if not field.has_blob:
                digest.update(slots.tobytes())
            elif field.kind == Kind.IMAGE:
                for column in (slots["width"], slots["height"], self.structure.image_lengths[name]):
                    digest.update(column.tobytes())
                for index in range(0, len(self), len(self) // 64 + 1):
                    digest.update(self.image_bytes(name, index).data)
        return digest.hexdigest()[:32]

    def image_bytes(self, field: str, index: int) -> NDArray[np.uint8]:
        pointer = int(self.structure.rows[field][index]["pointer"])
        return self.file[pointer : pointer + int(self.structure.image_lengths[field][index])]

    def sample_error(self, index: int, problem: object) -> FastloadError:
        catalog = self.structure.catalog
        source = f" ({self.source(index)})" if catalog and catalog.sections_intact else ""
        return FastloadError(f"Sample {index}{source} of {self.path} is damaged: {problem}. {REMEDY}")

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} samples")
        return operator.index(index) % len(self)

    def value(self, name: str, index: int) -> Any:
        field, slot = self.structure.fields[name], self.structure.rows[name][index]
        if not field.has_blob:
            return slot.item()
        try:
            if field.kind == Kind.IMAGE:
                return _decode(self.image_bytes(field.name, index), *slot.tolist()[:3])
            blob = self.file[min(int(slot["pointer"]), len(self.file)) :]
            if field.array:
                return np.ndarray(*field.array, buffer=blob).copy()
            content = blob[: int(slot["length"])].tobytes()
            return json.loads(content.rstrip(b"\0")) if field.kind == Kind.JSON else content
        except ValueError as error:
            raise self.sample_error(index, error) from None


def _decode(stored: NDArray[np.uint8], mode: int, width: int, height: int) -> NDArray[np.uint8]:
    if mode == layout.RAW:
        return stored.reshape(height, width, 3).copy()
    if simplejpeg.decode_jpeg_header(stored)[:2] != (height, width):
        raise ValueError(f"its JPEG is not the {width}×{height} that its row says")
    if width * height > layout.MAX_PIXELS:
        raise ValueError(f"{width}×{height} is above the limit of {layout.MAX_PIXELS:,} pixels")
    return np.asarray(simplejpeg.decode_jpeg(stored))


def _open(path: Path) -> int:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            inside = sorted(path.glob("*.beton"))
            fix = f"Name a file in it, such as {inside[0]}" if inside else f"Convert it first: fastload convert {path}"
            raise FastloadError(f"{path} is a folder, not a beton file. {fix}")
        if not stat.S_ISREG(status.st_mode) or status.st_size < layout.HEADER.itemsize:
            raise FastloadError(f"{path} is not a usable beton file: it is empty or truncated. {REMEDY}")
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise FastloadError(
            f"Cannot open {path}: {error.strerror}. Check the path; `fastload convert` makes beton files."
        ) from None
