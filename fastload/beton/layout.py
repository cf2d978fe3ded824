"""The bytes of a version 2 beton, declared once as NumPy records. docs/formats.md describes them."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

VERSION = 2
DEFAULT_PAGE_BYTES = 8 << 20
MAX_PAGE_BYTES = 2 << 30
MAX_SIDE = 65_535
MAX_PIXELS = 500_000_000  # An image of this size still fits in the largest page as raw RGB.
JPEG, RAW, PACKED = 0, 1, 2  # These are the modes in which an image can be stored. FFCV knows the first two.

HEADER = np.dtype(
    [("version", "<u2"), ("field_count", "<u2"), ("page_bytes", "<u4"), ("samples", "<u8"), ("table", "<u8")]
)
DESCRIPTOR = np.dtype([("kind", "u1"), ("name", "S16"), ("arguments", "V1024")])
ARRAY_ARGUMENTS = np.dtype([("shape", "<u8", 32), ("type_length", "<u8"), ("type", "S760")])
TABLE_ENTRY = np.dtype([("sample", "<u8"), ("pointer", "<u8"), ("length", "<u8")])

# This ends the catalog's footer. It also starts the image field's arguments, so that a lost footer is noticed.
MAGIC = b"FASTLOAD"
# The footer begins with the length of the catalog's sections, that of its head, and its version. A CRC-32 follows.
FOOTER_SIZES = struct.Struct("<QQI")
FOOTER_BYTES = FOOTER_SIZES.size + 4 + len(MAGIC)


class Kind(IntEnum):
    FLOAT = 0
    INT = 1
    IMAGE = 2
    BYTES = 3
    ARRAY = 4
    JSON = 5
    TENSOR = 6


_SPAN = np.dtype([("pointer", "<u8"), ("length", "<u8")])
_POINTER = np.dtype([("pointer", "<u8")], align=True)
_SLOTS: dict[Kind, np.dtype[Any]] = {
    Kind.FLOAT: np.dtype("<f8"),
    Kind.INT: np.dtype("<i8"),
    Kind.IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<u8")]),
    Kind.BYTES: _SPAN,
    Kind.ARRAY: _POINTER,
    Kind.JSON: _SPAN,
    Kind.TENSOR: _POINTER,
}


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    # Array and tensor fields have a shape and an element type.
    array: tuple[tuple[int, ...], np.dtype[Any]] | None = None
    is_packed: bool = False  # Only the first field may be, if it holds native images. See `as_ffcv_sees`.

    @property
    def has_blob(self) -> bool:
        return self.kind not in (Kind.FLOAT, Kind.INT)


# These say how several labels an image were given. A list names all that its image has, so a class that the data set
# gains later is absent from that image. Columns say nothing about any other class.
MultiLabel = Literal["lists", "columns"]
PRESENT, ABSENT, UNKNOWN = 1, 0, -1


def label_field(class_count: int) -> Field:
    """With several labels an image, the label has PRESENT, ABSENT or UNKNOWN for each class."""
    return Field("label", Kind.ARRAY, ((class_count,), np.dtype(np.int8)))


def parse_field(descriptor: np.void) -> Field:
    """Raises ValueError with what is wrong."""
    name = bytes(descriptor["name"]).decode("latin-1")
    if int(descriptor["kind"]) not in list(Kind):
        raise ValueError(
            f"field {name!r} has the custom or unknown type {descriptor['kind']}, whose size is not stored"
        )
    kind = Kind(descriptor["kind"])
    if kind not in (Kind.ARRAY, Kind.TENSOR):
        return Field(name, kind)
    arguments = np.frombuffer(descriptor["arguments"].tobytes(), ARRAY_ARGUMENTS)[0]
    try:
        [[_, type_text]] = json.loads(arguments["type"][: int(arguments["type_length"])])
        element = np.dtype(type_text if re.fullmatch(r"[<>|=][biufcSU]\d+", type_text) else object)
    except (ValueError, TypeError):
        element = np.dtype(object)
    if element.kind not in "biufcSU" or not element.itemsize:
        raise ValueError(f"array field {name!r} has no plain element type")
    shape = tuple(int(side) for side in np.trim_zeros(arguments["shape"], "b"))
    return Field(name, kind, (shape, element))


def as_ffcv_sees(fields: Sequence[Field]) -> list[Field]:
    """FFCV's images are RGB. So to FFCV a packed image is bytes, and one more number at the row's end has its sides."""
    image, *others = fields
    if not image.is_packed:
        return list(fields)
    name = "sides"
    while name in (field.name for field in fields):
        name += "_"
    return [Field(image.name, Kind.BYTES), *others, Field(name, Kind.INT)]


def describe_fields(fields: Sequence[Field]) -> NDArray[np.void]:
    """FFCV takes names of 16 ASCII characters. Another name is replaced here, and the catalog has it in full."""
    fields = as_ffcv_sees(fields)
    descriptors, names = np.zeros(len(fields), DESCRIPTOR), {field.name for field in fields}
    for number, field in enumerate(fields):
        name, copies = field.name, 0
        while not re.fullmatch(r"[ -~]{1,16}", name) or (name != field.name and name in names):
            suffix = f"_{number + copies}"
            name, copies = re.sub(r"[^ -~]", "_", field.name)[: 16 - len(suffix)] + suffix, copies + 1
        names.add(name)
        arguments = np.zeros((), ARRAY_ARGUMENTS)
        if field.array:
            shape, element = field.array
            arguments["type"] = text = json.dumps(element.descr).encode()
            arguments["shape"][: len(shape)], arguments["type_length"] = shape, len(text)
        descriptors[number] = field.kind, name, arguments.tobytes()
    return descriptors


def row_type(fields: Sequence[Field]) -> np.dtype[np.void]:
    """Scalars and array pointers are aligned to 8 bytes; image, bytes and JSON slots are not aligned at all."""
    stored = np.dtype([(field.name, _SLOTS[field.kind]) for field in as_ffcv_sees(fields)], align=True)
    if not fields[0].is_packed:
        return stored
    # The image's slot spans the whole row, so that it has the same members as that of any other image.
    assert stored.fields is not None
    sides = stored.itemsize - 8
    members = {"mode": ("u1", sides + 4), "width": ("<u2", sides), "height": ("<u2", sides + 2)}
    image = _record(members | {"pointer": ("<u8", 0), "length": ("<u8", 8)}, stored.itemsize)
    others = {field.name: stored.fields[field.name][:2] for field in fields[1:]}
    return _record({fields[0].name: (image, 0), **others}, stored.itemsize)


def _record(members: Mapping[str, tuple[Any, int]], size: int) -> np.dtype[np.void]:
    """Each member is a type and an offset."""
    formats, offsets = zip(*members.values(), strict=True)
    return np.dtype({"names": list(members), "formats": formats, "offsets": offsets, "itemsize": size})


def rows_offset(field_count: int) -> int:
    return HEADER.itemsize + field_count * DESCRIPTOR.itemsize
