"""The further fields of a Python data set: choosing how to store them, and encoding one sample's."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.beton import layout
from fastload.beton.extra_fields import Mask, pack_mask
from fastload.beton.layout import Field, Kind
from fastload.beton.pixels import RGB
from fastload.beton.writer import Blob
from fastload.converters.encode import field_types, images, pictures
from fastload.converters.encode.field_types import Form
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.rasters import reading
from fastload.converters.errors import BadImageError
from fastload.converters.raster import SWAPS_SIDES, Content, turned
from fastload.converters.source import LABEL_KEYS
from fastload.errors import require_choice

MOST_FIELDS = 256
_CHOICES = ("image", field_types.PICTURE, field_types.MASK, field_types.ARRAY, "skip")
_NUMERIC = (field_types.INT, field_types.FLOAT, field_types.ARRAY)
_KINDS = {
    field_types.PICTURE: Kind.IMAGE,
    field_types.MASK: Kind.BYTES,
    field_types.INT: Kind.INT,
    field_types.FLOAT: Kind.FLOAT,
    field_types.ARRAY: Kind.ARRAY,
    field_types.JSON: Kind.JSON,
    field_types.BYTES: Kind.BYTES,
}


class OutgrownError(Exception):
    """A sample does not fit the fields as they are stored so far. The conversion starts again with `schema`."""

    def __init__(self, schema: "Schema", name: str, sample: int) -> None:
        super().__init__(f"The key {name!r} of sample {sample} differs from the earlier ones, so starting again.")
        self.schema = schema


@dataclass(frozen=True)
class FieldOptions:
    """The `fields` argument of `convert`."""

    kinds: Mapping[str, str]
    names: Sequence[str] | None = None  # If given, all other keys are left out.

    @classmethod
    def of(cls, fields: Any) -> Self:
        if isinstance(fields, Mapping):
            for name, kind in fields.items():
                require_choice(f"The kind of the field {name!r}", kind, _CHOICES)
            return cls(fields)
        return cls({}, None if fields is None else list(fields))

    def includes(self, name: str) -> bool:
        return self.kinds.get(name) not in ("skip", "image") and (self.names is None or name in (*self.names, "label"))

    @property
    def image_keys(self) -> list[str]:
        """The first of these that a sample has holds its image."""
        return [name for name, kind in self.kinds.items() if kind == "image"] or ["image", "img"]

    @property
    def named(self) -> list[str]:
        return [*self.kinds, *(self.names or ())]


class FieldValues:
    """The further values of one sample. Image files among them are opened."""

    def __init__(self, values: Mapping[str, Any], given_image: Any, image: Content) -> None:
        self.values, self._files = {}, {}
        for name, value in values.items():
            self.values[name], self._files[name] = field_types.opened(value, given_image)
        self.size, self._turn = _size_and_turn(image)

    def forms(self, wanted: FieldOptions) -> dict[str, Form]:
        return {
            name: field_types.form_of(name, value, self._size_to_compare(value), wanted.kinds.get(name))
            for name, value in self.values.items()
        }

    def doubts(self, found: Mapping[str, Form], schema: "Schema", wanted: FieldOptions) -> dict[str, str]:
        """Says, by key, what the user should hear about how this sample is stored."""
        doubts, image_sizes = {}, (self.size, self.size[::-1] if self._turn in SWAPS_SIDES else self.size)
        for name, form in schema.stored.items():
            if form.kind not in (field_types.PICTURE, field_types.MASK):
                continue
            value = self.values[name]
            width, height = value.size if isinstance(value, Image.Image) else self._as_map(value).shape[1::-1]
            if found[name].kind != form.kind and name not in wanted.kinds:
                doubts[name] = (
                    f"looks like a {found[name].kind} in some samples, but is stored as a {form.kind}. Only masks are "
                    f"exact and never blended. To choose, pass fields={{{name!r}: {found[name].kind!r}}}"
                )
            elif not any(field_types.in_proportion((width, height), size) for size in image_sizes):
                doubts[name] = (
                    f"is {width} px wide and {height} px high where its image is {self.size[0]} by {self.size[1]}. "
                    "It is taken to show the same scene, stretched"
                )
        return doubts

    def encode(self, schema: "Schema", encoding: Encoding) -> dict[str, Any]:
        """Pictures and masks are reduced as much as the image is, and so keep their scale."""
        reduction = max(encoding.fitted(*self.size)) / max(self.size)
        encoded: dict[str, Any] = {}
        for name, form in schema.stored.items():
            value = self.values.get(name)
            if form.kind == field_types.PICTURE:
                encoded[name] = self._picture(name, encoding, reduction)
            elif form.kind == field_types.MASK:
                encoded[name] = self._mask(value, form, reduction)
            elif form.kind == field_types.ARRAY:
                array = np.asarray(value) if isinstance(value, Image.Image) else field_types.as_array(value)
                encoded[name] = Blob(np.asarray(array, form.element).tobytes())
            elif form.kind in (field_types.JSON, field_types.BYTES):
                encoded[name] = Blob(field_types.as_json(value) if form.kind == field_types.JSON else self.values[name])
            else:
                encoded[name] = (operator.index if form.kind == field_types.INT else float)(self.values[name])
        return encoded

    def _picture(self, name: str, encoding: Encoding, reduction: float) -> Blob:
        value = self.values[name]
        image = value if isinstance(value, Image.Image) else pictures.from_array(self._as_map(value))
        content = self._files[name] or image
        if pictures.turn_of(image) is None and (turn := self._turn_for(image.size)) is not None:
            content = image.transpose(turn)
        max_side = max(round(max(image.size) * reduction), 1) if reduction < 1 else None
        prepared = images.prepare(content, replace(encoding, max_side=max_side, pixels=RGB, keeps_all=False))
        return Blob(prepared.stored, prepared.info.width, prepared.info.height, prepared.info.mode)

    def _mask(self, value: Any, form: Form, reduction: float) -> Blob:
        is_image = isinstance(value, Image.Image)
        values = np.atleast_3d(np.asarray(value)) if is_image else self._as_map(value)
        own_turn = pictures.turn_of(value) if is_image else None
        values = turned(values, self._turn_for(values.shape[1::-1]) if own_turn is None else own_turn)
        for axis in (0, 1) if reduction < 1 else ():
            side = max(round(values.shape[axis] * reduction), 1)
            values = values.take(((np.arange(side) + 0.5) * values.shape[axis] / side).astype(int), axis)
        height, width, _ = values.shape
        if max(height, width) > layout.MAX_SIDE or values.size > layout.MAX_PIXELS:
            raise BadImageError(f"a mask of {width}×{height} is above the limits of an image")
        return Blob(pack_mask(values.astype(form.element, copy=False)), width, height)

    def _as_map(self, value: Any) -> NDArray[Any]:
        array = field_types.as_array(value)
        assert array is not None
        return field_types.as_map(array, hasattr(value, "detach"), self._size_to_compare(value))[0]

    def _size_to_compare(self, value: Any) -> tuple[int, int]:
        """An array may lie as the image is stored, or as it is shown."""
        if self._turn not in SWAPS_SIDES or (array := field_types.as_array(value)) is None or array.ndim not in (2, 3):
            return self.size
        return self.size if field_types.as_map(array, hasattr(value, "detach"), self.size)[1] else self.size[::-1]

    def _turn_for(self, size: tuple[int, ...]) -> Image.Transpose | None:
        """A field is turned upright with its image, unless its shape shows that it is upright already."""
        is_upright = self._turn in SWAPS_SIDES and not field_types.in_proportion(size, self.size)
        return None if is_upright else self._turn


def _size_and_turn(image: Content) -> tuple[tuple[int, int], Image.Transpose | None]:
    """Returns a picture's size as it is stored, and the turn that brings it upright."""
    if isinstance(image, np.ndarray):
        return (image.shape[1], image.shape[0]), None
    if isinstance(image, bytes | Image.Image):
        with suppress(BadImageError):  # Pillow does not open every raster.
            header = pictures.open_image(image) if isinstance(image, bytes) else image
            return header.size, pictures.turn_of(header)
    raster = reading.read_any(image)
    return (raster.width, raster.height), None


@dataclass(frozen=True)
class Schema:
    """The form of each key, over the samples seen so far. A class's number is no part of it."""

    forms: Mapping[str, Form] | None = None

    def with_sample(self, found: Mapping[str, Form]) -> "Schema":
        """A key that a sample lacks counts as None there."""
        if self.forms is None:
            joined = dict(found)
        else:
            missing = Form(field_types.JSON)
            names = dict.fromkeys([*self.forms, *found])
            # Until now, a key such as "label" has held a class's number, which is no field.
            earlier = {name: Form(field_types.INT) for name in LABEL_KEYS} | dict(self.forms)
            joined = {name: field_types.join(earlier.get(name, missing), found.get(name, missing)) for name in names}
        for name in list(joined)[MOST_FIELDS:]:
            joined[name] = field_types.unstorable(f"a sample can have {MOST_FIELDS} fields")
        return Schema(joined)

    def first_change(self, earlier: "Schema") -> str | None:
        before = earlier.forms or {}
        changed = (
            name
            for name, form in (self.forms or {}).items()
            if name not in before or not form.stores_like(before[name])
        )
        return next(changed, None)

    @property
    def stored(self) -> dict[str, Form]:
        return {name: form for name, form in (self.forms or {}).items() if form.kind != field_types.UNSTORABLE}

    @property
    def fields(self) -> list[Field]:
        return [
            Field(
                name,
                _KINDS[form.kind],
                (form.shape or (), np.dtype(form.element)) if form.kind == field_types.ARRAY else None,
            )
            for name, form in self.stored.items()
        ]

    @property
    def masks(self) -> dict[str, Mask]:
        return {
            name: Mask(form.element, form.channels)
            for name, form in self.stored.items()
            if form.kind == field_types.MASK
        }

    def notes(self) -> list[str]:
        if not self.stored:
            return []
        listed = ", ".join(f"{name!r} as {form}" for name, form in self.stored.items())
        return [
            f'Also storing {listed}. To choose otherwise, pass fields={{KEY: "picture", "mask", "array" or "skip"}}.'
        ]

    def warnings(self) -> dict[str, str]:
        """Words a warning for each doubtful key. Each is the end of a sentence that begins with the key."""
        forms = self.forms or {}
        found = {name: f"could not be stored, since {form.reason}" for name, form in forms.items() if form.reason}
        if (label := self.stored.get("label")) and label.kind not in _NUMERIC:
            found["label"] = (
                f'is stored as {label}, so `batch.labels` is -1. Load it with fields=["label"], or '
                "pass multi_label=True if it lists classes"
            )
        return found
