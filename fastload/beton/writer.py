"""Writing a beton of images, labels and further fields that FFCV reads too."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastload.beton import catalog, layout
from fastload.beton.extra_fields import Mask, common_scale
from fastload.beton.layout import Field, Kind, MultiLabel
from fastload.beton.mask_format import MASK_FIELD, MaskFormat
from fastload.beton.pixels import RGB, PixelFormat
from fastload.beton.provenance import Provenance

_PLAIN_FIELDS = [Field("image", Kind.IMAGE), Field("label", Kind.INT)]
# Small samples are written together, since each call of the system hands the GIL to the workers and must wait for it.
_GATHERED_BYTES = 64 << 10


class Blob(NamedTuple):
    """The value of a further field that is not a number. Only pictures and masks have sides."""

    content: bytes
    width: int = 0
    height: int = 0
    mode: int = 0
    # A mask of classes counts the pixels of each, and then the ignored ones.
    class_pixels: NDArray[np.int64] | None = None


class ImageInfo(NamedTuple):
    mode: int
    width: int
    height: int
    length: int
    crc: int

    @classmethod
    def of(cls, stored: bytes, mode: int, width: int, height: int) -> Self:
        return cls(mode, width, height, len(stored), zlib_ng.crc32(stored))


class Origin(NamedTuple):
    """Where a sample came from."""

    digest: bytes
    group: str | None


def all_fields(further: Sequence[Field], pixels: PixelFormat) -> list[Field]:
    """A further field that is named "label" takes the place of the class's number."""
    image = Field("image", Kind.IMAGE, is_packed=layout.PACKED in pixels.image_modes)
    return list({field.name: field for field in (*_PLAIN_FIELDS, image, *further)}.values())


class BetonWriter:
    """Writes to `NAME.partial`. The header comes last, and the caller then gives the whole file its name.

    Rows are reserved for `capacity` samples, and fewer may be added. The bytes depend only on what is added. With a
    `provenance`, every sample needs its origin. With `multi_label`, a label is a byte for each class.
    """

    def __init__(
        self,
        path: Path,
        capacity: int,
        classes: Sequence[str],
        further: Sequence[Field] = (),
        masks: Mapping[str, Mask] | None = None,
        pixels: PixelFormat = RGB,
        *,
        page_bytes: int = layout.DEFAULT_PAGE_BYTES,
        provenance: Provenance | None = None,
        multi_label: MultiLabel | None = None,
        mask_format: MaskFormat | None = None,
    ) -> None:
        self.path = path
        self.partial_path = self.partial_path_of(path)
        self.count = 0
        self._classes, self._masks, self._pixels = list(classes), masks or {}, pixels
        self._page_bytes = page_bytes
        self._multi_label, self._labels = multi_label, bytearray()
        self._fields = all_fields([*further, layout.label_field(len(classes))] if multi_label else further, pixels)
        self._descriptors = layout.describe_fields(self._fields)
        self._rows = np.zeros(capacity, layout.row_type(self._fields))
        self._rows_start = layout.rows_offset(len(self._descriptors))
        self._row_bytes = self._rows.view(np.uint8).data
        self._blob_names = [field.name for field in self._fields if field.has_blob]
        self._lengths = np.zeros((len(self._blob_names), capacity), np.uint32)
        self._checksums = np.zeros_like(self._lengths)
        self._mask_sizes = {name: np.zeros((2, capacity), np.uint16) for name in self._masks}
        self._mask_format = mask_format
        self.mask_pixels = np.zeros(len(mask_format.classes) + 1 if mask_format else 0, np.int64)
        self._source_ends = np.zeros(capacity, np.uint64)
        self._sources = bytearray()
        self._provenance, self._digests, self._groups = provenance, bytearray(), list[str | None]()
        self._end = math.ceil((self._rows_start + self._rows.nbytes) / page_bytes) * page_bytes
        self._descriptor = os.open(self.partial_path, os.O_RDWR | os.O_CREAT, 0o666)
        # The file may hold bytes of an interrupted run, until the first write cuts them off.
        self._has_leftovers = True
        self._gathered, self._gathered_at = bytearray(), 0
        self._write(bytes(layout.HEADER.itemsize), 0)

    @staticmethod
    def partial_path_of(path: Path) -> Path:
        return path.with_name(f"{path.name}.partial")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def add(
        self,
        stored: bytes,
        image: ImageInfo,
        label: int | bytes,
        source: str,
        further: Mapping[str, Any] | None = None,
        origin: Origin | None = None,
    ) -> None:
        """`further` has a number or a Blob for each further field."""
        self._drop_leftovers()
        values = {"label": Blob(label) if isinstance(label, bytes) else label, **(further or {})}
        # FFCV finds a blob by its pointer, so even an empty one takes a byte.
        content = b"".join([stored, *(values[name].content or b"\0" for name in self._blob_names[1:])])
        self._record(image, values, len(content), source, origin)
        self._gather(content, self._end - len(content))

    def adopt(self, image: ImageInfo, label: int | bytes, source: str, origin: Origin | None = None) -> bool:
        """Like `add`, for a lone image that an interrupted run already wrote. False if it did not reach the disk."""
        behind = label if isinstance(label, bytes) else b""
        length = image.length + len(behind)
        present = os.pread(self._descriptor, length, self._place(length)[0])
        if (
            len(present) != length
            or zlib_ng.crc32(present[: image.length]) != image.crc
            or not present.endswith(behind)
        ):
            return False
        self._record(image, {"label": Blob(behind) if behind else label}, length, source, origin)
        return True

    def finish(self) -> None:
        self._drop_leftovers()
        self._write_gathered()
        checksums, further = self._checksums[:, : self.count], self._describe_further()
        descriptors = self._descriptors
        header = np.array((layout.VERSION, len(descriptors), self._page_bytes, self.count, 0), layout.HEADER)
        descriptors[0] = descriptors[0]["kind"], "image", layout.MAGIC
        fingerprint = catalog.fingerprint_of(self._classes, further, checksums)
        preamble_crc = catalog.preamble_crc(header.tobytes() + descriptors.tobytes())
        end, source_ends = self._end, self._source_ends[: self.count]
        origins = catalog.Origins(self._digests, self._groups, self._provenance) if self._provenance else None
        for part in catalog.encode(
            self._classes,
            fingerprint,
            preamble_crc,
            checksums,
            source_ends,
            self._sources,
            further,
            origins,
            self._labels,
        ):
            end = self._write(part, end)
        table = np.empty((self.count, len(self._blob_names)), layout.TABLE_ENTRY)
        table["sample"], table["length"] = np.arange(self.count)[:, None], self._lengths[:, : self.count].T
        for column, name in enumerate(self._blob_names):
            table["pointer"][:, column] = self._rows[name]["pointer"][: self.count]
        self._write(table.tobytes(), end)
        # The rows are viewed as bytes, since a copy of records leaves their padding undefined.
        self._write(self._rows.view(np.uint8).tobytes(), self._rows_start)
        os.fsync(self._descriptor)
        header["table"] = end
        self._write(header.tobytes() + descriptors.tobytes(), 0)

    def _place(self, length: int) -> tuple[int, int]:
        """The next blob's pointer, and the page size that it needs.

        Pages may double at any time: a blob inside one page is also inside the page of twice the size.
        """
        page_bytes = max(self._page_bytes, 1 << (length - 1).bit_length())
        room = -self._end % page_bytes
        return self._end + (room if length > room else 0), page_bytes

    def _describe_further(self) -> dict[str, Any]:
        pixels = {} if self._pixels == RGB else {"pixels": self._pixels.model_dump(mode="json")}
        if self._fields == _PLAIN_FIELDS:
            return pixels
        images, masks = self._rows["image"][: self.count], {}
        for name, mask in self._masks.items():
            widths, heights = self._mask_sizes[name][:, : self.count].astype(np.int64)
            most_bytes = int((widths * heights).max(initial=0)) * mask.channels * np.dtype(mask.element).itemsize
            scale = common_scale((images["width"], images["height"]), (widths, heights))
            masks[name] = mask._replace(scale=scale, most_bytes=most_bytes)
        names = [field.name for field in self._fields]
        labels = {"multi_label": self._multi_label} if self._multi_label else {}
        further: dict[str, Any] = {"fields": names, "checked": self._blob_names, "masks": masks, **pixels, **labels}
        if self._mask_format:
            further |= {"mask_format": self._mask_format.model_dump(), "mask_pixels": self.mask_pixels.tolist()}
        return further

    def _record(
        self, image: ImageInfo, values: Mapping[str, Any], length: int, source: str, origin: Origin | None
    ) -> None:
        """The sample's blobs take `length` bytes, and lie one after the other in one page."""
        pointer, self._page_bytes = self._place(length)
        self._end, index = pointer + length, self.count
        own_length = (image.length,) if self._fields[0].is_packed else ()
        slots: list[Any] = [(image.mode, image.width, image.height, pointer, *own_length)]
        blobs, pointer = [(image.length, image.crc)], pointer + image.length
        for field in self._fields[1:]:
            value = values[field.name]
            slots.append(_slot(field, value, pointer))
            if field.has_blob:
                blobs.append((len(value.content), zlib_ng.crc32(value.content)))
                pointer += len(value.content) or 1
            if field.name in self._masks:
                self._mask_sizes[field.name][:, index] = value.width, value.height
        if self._mask_format:
            self.mask_pixels += values[MASK_FIELD].class_pixels
        self._rows[index] = tuple(slots)
        row = self._row_bytes[index * self._rows.itemsize : (index + 1) * self._rows.itemsize]
        for number, (blob_length, crc) in enumerate(blobs):
            self._lengths[number, index], self._checksums[number, index] = blob_length, zlib_ng.crc32(row, crc)
        self._sources += source.encode(errors="surrogateescape")
        self._source_ends[index] = len(self._sources)
        if self._multi_label:
            self._labels += values["label"].content
        if origin:
            self._digests += origin.digest
            self._groups.append(origin.group)
        self.count += 1

    def _drop_leftovers(self) -> None:
        if self._has_leftovers:
            os.ftruncate(self._descriptor, self._end if self.count else 0)
            self._has_leftovers = False

    def _gather(self, content: bytes, offset: int) -> None:
        if offset != self._gathered_at + len(self._gathered) or len(self._gathered) + len(content) > _GATHERED_BYTES:
            self._write_gathered()
            self._gathered_at = offset
        if len(content) > _GATHERED_BYTES:
            self._write(content, offset)
        else:
            self._gathered += content

    def _write_gathered(self) -> None:
        self._write(self._gathered, self._gathered_at)
        self._gathered = bytearray()

    def _write(self, content: bytes | bytearray, offset: int) -> int:
        rest = memoryview(content)
        while rest:
            written = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[written:], offset + written
        return offset


def _slot(field: Field, value: Any, pointer: int) -> Any:
    """What the row holds of a value."""
    if field.kind == Kind.IMAGE:
        return value.mode, value.width, value.height, pointer
    if field.array:
        return (pointer,)
    return (pointer, len(value.content)) if field.has_blob else value
