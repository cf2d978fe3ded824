"""Reading betons, whether fastload or FFCV wrote them."""

import hashlib
import json
import operator
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastload.beton import layout, packing, structure
from fastload.beton.catalog import Catalog
from fastload.beton.extra_fields import Mask, unpack_mask
from fastload.beton.file import REMEDY, File, open_file, open_named_file
from fastload.beton.layout import Kind, MultiLabel
from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.storage.cache import Cache
from fastload.storage.urls import Location, location_of
from fastload.wording import counted


class Beton:
    """A beton file, local or at a URL. Its structure is checked on opening, and each sample as it is read.

    `beton[i]` is a dict of every field. Images are (height, width, 3) uint8 arrays, and native ones are (height, width,
    bands) in their stored type. Files from `convert` have "image", "label", which is -1 where there is none, and any
    further fields. With several labels an image, "label" has 1, 0, or -1 for unknown, for each of the `classes`.
    Attributes without a docstring are internal.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._parse(open_named_file(location_of(path), Cache()))

    @classmethod
    def over(cls, file: File) -> Self:
        beton = cls.__new__(cls)
        beton._parse(file)
        return beton

    def _parse(self, file: File) -> None:
        self.path, self.file = file.path, file
        self._absolute_path, self._checked_status = self.path.absolute(), file.status()
        try:
            self.structure = structure.parse(file)
        except ValueError as error:
            file.forget(0, file.size)
            raise FastloadError(f"{self.path} is not a usable beton file: {error}. {REMEDY}") from None
        self._fingerprint = catalog.fingerprint if (catalog := self.structure.catalog) else self._sampled_fingerprint()

    def __len__(self) -> int:
        return len(self.structure.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = position_of(index, len(self))
        return {name: self.value(name, index) for name in self.structure.fields}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._absolute_path, self.fingerprint, getattr(self.file, "cache", None))

    def __repr__(self) -> str:
        return f"Beton({str(self.path)!r}, {counted(len(self), 'sample')})"

    @property
    def classes(self) -> list[str]:
        """Class names by label. Empty for unlabelled data and for FFCV's files, which store no names."""
        return self.structure.catalog.classes if self.structure.catalog else []

    @property
    def multi_label(self) -> MultiLabel | None:
        return self.structure.catalog.multi_label if self.structure.catalog else None

    @property
    def mask_format(self) -> MaskFormat | None:
        return self.structure.catalog.mask_format if self.structure.catalog else None

    @property
    def pixels(self) -> PixelFormat:
        """Its `bands` and their `element` type. Native images also have `ranges`, `mean` and `std`, by band."""
        return self.structure.catalog.pixels if self.structure.catalog else RGB

    def source(self, index: int) -> str | None:
        """The sample's path within what was converted. None for FFCV's files."""
        catalog, position = self.intact_catalog(), position_of(index, len(self))
        return catalog.source(position).decode(errors="surrogateescape") if catalog else None

    def sources(self) -> Iterator[str]:
        catalog = self.intact_catalog()
        return (path.decode(errors="surrogateescape") for path in (catalog.sources() if catalog else ()))

    @property
    def fingerprint(self) -> str:
        """Equal for files that hold the same samples in the same order.

        FFCV's files have no checksums, so theirs covers every label, size and length, and 64 of the images.
        """
        return self._fingerprint

    def stored_bytes(self, field: str, index: int) -> NDArray[np.uint8]:
        """Reads a field's bytes as they are in the file, without checking them."""
        pointer = int(self.structure.rows[field][index]["pointer"])
        return self.file.read(pointer, pointer + int(self.structure.lengths[field][index]))

    def passes_checksum(self, field: str, index: int, stored: NDArray[np.uint8]) -> bool:
        catalog, row = self.structure.catalog, self.structure.rows[index : index + 1].view(np.uint8)
        return catalog is None or zlib_ng.crc32(row.data, zlib_ng.crc32(stored.data)) == catalog.checksums[field][index]

    def require_unchanged(self) -> None:
        """Call it after reading what has no checksum. A file that was only touched passes."""
        if (status := self.file.status()) == self._checked_status:
            return
        try:
            now = Beton.over(self.file)
        except FastloadError:
            raise self.file.changed_error() from None
        same_rows = np.array_equal(now.structure.rows.view(np.uint8), self.structure.rows.view(np.uint8))
        if not (status and status[0] == self.file.size and same_rows and now.fingerprint == self.fingerprint):
            raise self.file.changed_error()
        self._checked_status = status

    def sample_error(self, index: int, problem: object) -> FastloadError:
        self.require_unchanged()
        return FastloadError(f"{self.name_sample(index)} is damaged: {problem}. {REMEDY}")

    def name_sample(self, index: int) -> str:
        catalog = self.structure.catalog
        source = f" ({self.source(index)})" if catalog and catalog.sections_intact else ""
        return f"Sample {index}{source} of {self.path}"

    def intact_catalog(self) -> Catalog | None:
        catalog = self.structure.catalog
        self.require_unchanged()
        if catalog and not catalog.sections_intact:
            raise FastloadError(f"The source paths and checksums in {self.path} are damaged. {REMEDY}")
        return catalog

    def value(self, name: str, index: int) -> Any:
        field, slot = self.structure.fields[name], self.structure.rows[name][index]
        if not field.has_blob:
            return slot.item()
        try:
            stored = self.stored_bytes(name, index)
            if self.structure.catalog is None:
                self.require_unchanged()
            elif not self.passes_checksum(name, index, stored):
                self.file.forget(int(slot["pointer"]), int(slot["pointer"]) + len(stored))
                raise ValueError("it fails its checksum" if name == "image" else f"its {name!r} fails its checksum")
            return decode_value(field, stored, slot, self.structure.masks.get(name))
        except ValueError as error:
            raise self.sample_error(index, error) from None
        except MemoryError:
            raise self.memory_error(index) from None

    def memory_error(self, index: int) -> FastloadError:
        source = f" ({self.source(index)})" if self.structure.catalog else ""
        return FastloadError(
            f"There is not enough memory for sample {index}{source} of {self.path}. "
            "Use fewer workers, or convert the data again with a smaller longest side."
        )

    def _sampled_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, field in self.structure.fields.items():
            slots = self.structure.rows[name]
            if not field.has_blob:
                digest.update(slots.tobytes())
            elif field.kind == Kind.IMAGE:
                for column in (slots["width"], slots["height"], self.structure.lengths[name]):
                    digest.update(column.tobytes())
                for stored in self.sampled_images(name):
                    digest.update(stored.data)
        return digest.hexdigest()[:32]

    def sampled_images(self, field: str) -> Iterator[NDArray[np.uint8]]:
        """Reads up to 64 images, from the first sample to the last."""
        return (self.stored_bytes(field, index) for index in range(0, len(self), len(self) // 64 + 1))


def position_of(index: int, samples: int) -> int:
    """A negative index counts from the end."""
    if not -samples <= operator.index(index) < samples:
        raise IndexError(f"index {index} is out of range for {counted(samples, 'sample')}")
    return operator.index(index) % samples


def decode_value(field: layout.Field, stored: NDArray[np.uint8], slot: np.void, mask: Mask | None) -> Any:
    """`slot` has an image's mode, width and height. Raises ValueError if the bytes are damaged."""
    if field.kind == Kind.IMAGE:
        return decode_image(stored, int(slot["mode"]), int(slot["width"]), int(slot["height"]))
    if field.array:
        return np.ndarray(*field.array, buffer=stored)
    if mask:
        return unpack_mask(stored.tobytes(), mask)
    return json.loads(stored.tobytes().rstrip(b"\0")) if field.kind == Kind.JSON else stored.tobytes()


def _reopen(path: Location, fingerprint: str, cache: Cache | None) -> Beton:
    beton = Beton.over(open_file(path, cache or Cache()))
    if beton.fingerprint != fingerprint:
        raise FastloadError(f"{path} has been replaced by other data since it was opened. Open it again.")
    return beton


def decode_image(stored: NDArray[np.uint8], mode: int, width: int, height: int) -> NDArray[Any]:
    if mode == layout.PACKED:
        values = packing.unpack(stored.tobytes()).values
        if values.shape[:2] != (height, width):
            raise ValueError(f"it is not the {width}×{height} that its row says")
        return values
    if mode == layout.RAW:
        return stored.reshape(height, width, 3)
    if simplejpeg.decode_jpeg_header(stored)[:2] != (height, width):
        raise ValueError(f"its JPEG is not the {width}×{height} that its row says")
    if width * height > layout.MAX_PIXELS:
        raise ValueError(f"{width}×{height} is above the limit of {layout.MAX_PIXELS:,} pixels")
    return np.asarray(simplejpeg.decode_jpeg(stored))
