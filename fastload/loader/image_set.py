"""The images of a beton with their labels and further fields, as the loader needs them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.layout import Kind
from fastload.beton.reader import Beton
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.loader.columns import Pictures

_LABEL_KINDS = (Kind.INT, Kind.FLOAT, Kind.ARRAY, Kind.TENSOR)


class ImageSet(Pictures):
    def __init__(
        self, beton: Beton, image_field: str | None = None, label_field: str | None = None, fields: Sequence[str] = ()
    ) -> None:
        name = _choose_field(beton, "image", image_field, (Kind.IMAGE,), (Kind.IMAGE,))
        if name is None or not len(beton):
            raise FastloadError(f"{beton.path} holds no images. Make a beton of images with `fastload convert`.")
        super().__init__(beton, name)
        self.label_field = _choose_field(beton, "label", label_field or _target_field(beton), _LABEL_KINDS, (Kind.INT,))
        self.fields = _known_fields(beton, fields)

    @cached_property
    def stored_bytes(self) -> int:
        """The paged order is sized by this, so it does not depend on which fields are asked for."""
        structure = self.beton.structure
        counted = structure.lengths.values() if structure.catalog else [self.lengths]
        return sum(int(lengths.sum(dtype=np.int64)) for lengths in counted)

    def spans(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where in the file each blob that is read for these samples starts and stops."""
        rows, lengths = self.beton.structure.rows, self.beton.structure.lengths
        starts = np.concatenate([rows[name]["pointer"][indices] for name in self._blob_fields]).astype(np.int64)
        return starts, starts + np.concatenate([lengths[name][indices] for name in self._blob_fields])

    def labels(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        if self.label_field is None:
            return np.full(len(indices), -1, np.int64)
        return np.asarray(self.values(self.label_field, indices))

    def values(self, name: str, indices: NDArray[np.int64]) -> NDArray[Any] | list[Any]:
        """A field that is not rendered. Numbers and arrays are stacked, and anything else is listed."""
        field = self.beton.structure.fields[name]
        if not field.has_blob:
            return np.array(self.beton.structure.rows[name][indices])
        values = [self.beton.value(name, index) for index in indices.tolist()]
        if field.array is None or field.array[1].kind in "SU":
            return values
        shape, element = field.array
        return np.array(values, element.newbyteorder("=")).reshape(-1, *shape)

    def has_class_labels(self) -> bool:
        return self.class_count > 0

    @property
    def has_other_labels(self) -> bool:
        """Such labels are numbers or arrays to predict, not the numbers of classes."""
        return self.label_field is not None and self.beton.structure.fields[self.label_field].kind != Kind.INT

    @cached_property
    def class_count(self) -> int:
        """0 unless some image has a class's number as its label."""
        if self.label_field is None or self.has_other_labels:
            return 0
        highest = int(self.beton.structure.rows[self.label_field].max())
        return 0 if highest < 0 else max(highest + 1, len(self.beton.classes))

    @property
    def _blob_fields(self) -> list[str]:
        names = dict.fromkeys([self.field, self.label_field or self.field, *self.fields])
        return [name for name in names if name in self.beton.structure.lengths]


def _target_field(beton: Beton) -> str | None:
    """In a file of ours without classes, numbers or arrays under one of these names are the labels."""
    fields, rows = beton.structure.fields, beton.structure.rows
    names = [name for name in ("labels", "target") if name in fields and fields[name].kind in (Kind.FLOAT, Kind.ARRAY)]
    if names and beton.structure.catalog and fields["label"].kind == Kind.INT and rows["label"].max() < 0:
        return names[0]
    return None


def _known_fields(beton: Beton, names: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(names, list | tuple):
        raise UsageError(f'fields must be a list of names, as in fields=["mask"], not {names!r}.')
    for name in names:
        if not isinstance(name, str) or name not in beton.structure.fields:
            raise UsageError(f"{beton.path} has no field {name!r}. {suggestion(str(name), beton.structure.fields)}")
    return tuple(dict.fromkeys(names))


def _choose_field(
    beton: Beton, role: str, given: str | None, usable: tuple[Kind, ...], guessable: tuple[Kind, ...]
) -> str | None:
    """The given field, else the one named after its role, else the only one of a fitting type."""
    fields = beton.structure.fields
    candidates = [name for name, field in fields.items() if field.kind in usable]
    if given is not None and given not in candidates:
        hint = suggestion(given, candidates) if candidates else "It has none."
        raise UsageError(f"{beton.path} has no {role} field {given!r}. {hint}")
    if given is not None or role in candidates:
        return given or role
    # In our own files a further field is never the label.
    guesses = [] if beton.structure.catalog else [name for name in candidates if fields[name].kind in guessable]
    if len(guesses) > 1:
        raise UsageError(f"{beton.path} has several {role} fields: {', '.join(guesses)}. Choose with {role}_field.")
    return guesses[0] if guesses else None
