"""What must be known of a beton before its index is read: its size, its extremes, and where that index lies."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt, StringConstraints
from zlib_ng import zlib_ng

from fastload.beton import layout
from fastload.beton.extra_fields import Mask, common_scale
from fastload.beton.layout import Field, Kind, MultiLabel
from fastload.beton.reader import Beton

PAGE_SAMPLES = 1024  # A part's index is read in pages of this many samples.
_CHUNK = 1 << 18  # Scanning this many rows at a time keeps temporaries small.

Scale = tuple[float, float]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class FieldFacts(Stored):
    """Each applies to some kinds of fields, and keeps its default for the others."""

    total_bytes: NonNegativeInt = 0
    most_bytes: NonNegativeInt = 0
    longest_side: NonNegativeInt = 0
    most_pixels: NonNegativeInt = 0
    least_width: NonNegativeInt = 0
    least_height: NonNegativeInt = 0
    has_jpegs: bool = False
    scales: dict[str, Scale | None] = {}  # For each other picture field, this is what `common_scale` gives.
    mask: Mask | None = None
    highest: int = -1  # This is of a field of whole numbers.


class PartFacts(Stored):
    file: Annotated[str, StringConstraints(pattern=r"^[^/]+$")]
    samples: NonNegativeInt
    size: NonNegativeInt
    fingerprint: str
    fields: dict[str, FieldFacts]
    table_start: NonNegativeInt = 0
    checksums_start: NonNegativeInt = 0
    # Each page of the index has its CRC-32 here, as eight hexadecimal digits. The index in turn has each sample's, so
    # nothing is used that is not the very data which was listed.
    page_checksums: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]*$")] = ""
    known_classes: NonNegativeInt = 0  # The data set had this many classes once this part was in it.
    # For each of the part's own class numbers, this is the data set's. It is None if they are the same.
    # A selection that is opened puts -1 here for a class that it drops.
    class_numbers: tuple[NonNegativeInt, ...] | None = None
    multi_label: MultiLabel | None = None
    # These count the pixels of each mask class that the data set had by then, and last the ignored ones.
    mask_pixels: tuple[NonNegativeInt, ...] = ()

    @property
    def pages(self) -> int:
        return -(-self.samples // PAGE_SAMPLES)

    def own_fields(self, common: Sequence[Field]) -> tuple[Field, ...]:
        """With several labels an image, the label has a byte for each class that this part knew of."""
        if not (self.multi_label and self.samples):
            return tuple(common)
        label = layout.label_field(self.fields["label"].most_bytes)
        return tuple(label if field.name == "label" else field for field in common)

    def page_spans(self, fields: Sequence[Field], page: int) -> list[tuple[int, int]]:
        """Where the page's rows, its table entries, and the checksums of each field with blobs lie in the file."""
        first, stop = page * PAGE_SAMPLES, min((page + 1) * PAGE_SAMPLES, self.samples)
        blobs = sum(field.has_blob for field in fields)
        arrays = [
            (layout.rows_offset(len(layout.as_ffcv_sees(fields))), layout.row_type(fields).itemsize),
            (self.table_start, blobs * layout.TABLE_ENTRY.itemsize),
            *((self.checksums_start + 4 * self.samples * number, 4) for number in range(blobs)),
        ]
        return [(start + first * each, start + stop * each) for start, each in arrays]


def page_checksum(contents: Iterable[NDArray[np.uint8]]) -> str:
    crc = 0
    for content in contents:
        crc = zlib_ng.crc32(content.data, crc)
    return f"{crc:08x}"


def facts_of(beton: Beton) -> PartFacts:
    """Collects the facts that are needed of a beton that stays open."""
    fields = {name: _field_facts(beton, field) for name, field in beton.structure.fields.items() if len(beton)}
    mask_pixels = beton.structure.catalog.mask_pixels if beton.structure.catalog else ()
    return PartFacts(
        file="-",
        samples=len(beton),
        size=beton.file.size,
        fingerprint=beton.fingerprint,
        fields=fields,
        multi_label=beton.multi_label,
        mask_pixels=mask_pixels,
    )


def listing_of(beton: Beton, file_name: str) -> PartFacts:
    """Collects all that is needed to read any sample later, without parsing the beton again.

    It must be a file of ours.
    """
    structure = beton.structure
    assert structure.catalog is not None
    starts = {"table_start": structure.table_start, "checksums_start": structure.catalog.checksums_start}
    facts = facts_of(beton).model_copy(update={"file": file_name, "known_classes": len(beton.classes), **starts})
    checksums = list(structure.catalog.checksums.values())
    rows = structure.rows.view(np.uint8).reshape(len(beton), structure.rows.itemsize)
    table = beton.file.read(structure.table_start, beton.file.size)
    table = table.reshape(len(beton), len(checksums) * layout.TABLE_ENTRY.itemsize)
    pages = (
        page_checksum(array[first : first + PAGE_SAMPLES].ravel().view(np.uint8) for array in (rows, table, *checksums))
        for first in range(0, len(beton), PAGE_SAMPLES)
    )
    return facts.model_copy(update={"page_checksums": "".join(pages)})


def joined(facts: Sequence[FieldFacts]) -> FieldFacts:
    """Joins the facts of one field over several parts. A mask keeps the type that it has in the first."""
    values: dict[str, Any] = {
        name: join(getattr(each, name) for each in facts)
        for join, names in (
            (sum, ["total_bytes"]),
            (max, ["most_bytes", "longest_side", "most_pixels", "has_jpegs", "highest"]),
            (min, ["least_width", "least_height"]),
        )
        for name in names
    }
    if masks := [each.mask for each in facts if each.mask]:
        most_bytes = max(mask.most_bytes for mask in masks)
        values["mask"] = masks[0]._replace(scale=one_scale([mask.scale for mask in masks]), most_bytes=most_bytes)
    return FieldFacts(**values)


def one_scale(scales: Sequence[Scale | None]) -> Scale | None:
    """The first, if the others differ from it by no more than rounding."""
    first = scales[0]
    return first if first and all(scale and np.allclose(scale, first, rtol=0.01) for scale in set(scales)) else None


def _field_facts(beton: Beton, field: Field) -> FieldFacts:
    structure, values = beton.structure, dict[str, Any]()
    slots = structure.rows[field.name]
    if field.kind == Kind.INT:
        values["highest"] = int(slots.max())
    if field.has_blob:
        lengths = structure.lengths[field.name]
        values |= {"total_bytes": int(lengths.sum(dtype=np.int64)), "most_bytes": int(lengths.max())}
    if field.kind == Kind.IMAGE:
        values |= joined([_picture_facts(slots[at : at + _CHUNK]) for at in range(0, len(slots), _CHUNK)]).model_dump(
            include={"longest_side", "most_pixels", "least_width", "least_height", "has_jpegs"}
        )
        values["scales"] = {
            name: common_scale(*((each["width"], each["height"]) for each in (structure.rows[name], slots)))
            for name in structure.image_fields
            if name != field.name
        }
    return FieldFacts(**values, mask=structure.masks.get(field.name))


def _picture_facts(slots: NDArray[np.void]) -> FieldFacts:
    widths, heights = slots["width"].astype(np.uint32), slots["height"].astype(np.uint32)
    return FieldFacts(
        longest_side=int(max(widths.max(), heights.max())),
        most_pixels=int((widths * heights).max()),
        least_width=int(widths.min()),
        least_height=int(heights.min()),
        has_jpegs=bool(slots["mode"].min() == layout.JPEG),
    )
