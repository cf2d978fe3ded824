"""The images of a data set with their labels and further fields, as the loader needs them."""

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.file import OpenFile
from fastload.beton.layout import Kind
from fastload.beton.pixels import PixelFormat
from fastload.beton.reader import Beton
from fastload.data.data_set import DataSet
from fastload.data.finding import open_data
from fastload.data.index import Entries, Index
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.loader.io.columns import Column
from fastload.loader.io.locations import Located
from fastload.loader.native import worker
from fastload.loader.native.pool import address_of
from fastload.storage.cache import Cache

_LABEL_KINDS = (Kind.INT, Kind.FLOAT, Kind.ARRAY, Kind.TENSOR)
_LOCATED_AT_ONCE = 1 << 16


class ImageSet:
    def __init__(
        self,
        data: DataSet | Beton,
        image_field: str | None = None,
        label_field: str | None = None,
        fields: Sequence[str] = (),
    ) -> None:
        """Among several sources, our own files keep their own names where they lack the given ones."""
        self.data = data = open_data(data, Cache()) if isinstance(data, Beton) else data
        images = [_choose_field(index, "image", image_field, data, (Kind.IMAGE,)) for index in data.indexes]
        if not images or None in images:
            path = data.indexes[images.index(None)].parts[0].path if images else data
            raise FastloadError(f"{path} holds no images. Make a beton of images with `fastload convert`.")
        # Then an image's label has a value for each of the data's classes: 1, 0, or -1 where that is unknown.
        self.is_multi_label = data.is_multi_label and label_field in (None, "label")
        labels = [
            _choose_field(index, "label", label_field or _target_field(index), data, _LABEL_KINDS)
            for index in (() if self.is_multi_label else data.indexes)
        ]
        self.image, self.label = Column(data, images), Column(data, labels) if any(labels) else None
        if self.has_other_labels and None in labels:
            path = data.indexes[labels.index(None)].parts[0].path
            raise UsageError(f"{path} has no labels, and the other data has numbers to predict. Use them apart.")
        self.fields = {name: Column(data, [name] * len(images)) for name in _known_fields(data, fields)}
        columns = [*self.fields.values(), *filter(None, [self.label]), self.image]
        self._columns = {column.field: column for column in columns}
        self._paths: list[Any] = []  # The workers are given the addresses of these.

    def __len__(self) -> int:
        return len(self.data)

    @property
    def pixels(self) -> PixelFormat:
        return self.data.pixels_of(self.image.field)

    @cached_property
    def bytes_by_part(self) -> list[int]:
        """The paged order is sized by this, so it does not depend on which fields are asked for."""
        return [
            sum(
                facts.total_bytes
                for name, facts in part.facts.fields.items()
                if part.has_checksums or name == self.image.name_in[part]
            )
            for part in self.data.parts
        ]

    @property
    def stored_bytes(self) -> int:
        return sum(self.bytes_by_part)

    @property
    def has_other_labels(self) -> bool:
        """Such labels are numbers or arrays to predict, not the numbers of classes."""
        return self.is_multi_label or (self.label is not None and self.label.type.kind != Kind.INT)

    @cached_property
    def class_count(self) -> int:
        """Counts the classes. It is 0 unless some image has a class's number as its label."""
        if self.label is None or self.has_other_labels or self.label.facts.highest < 0:
            return 0
        return max(self.label.facts.highest + 1, len(self.data.classes))

    def locate(self, indices: NDArray[np.int64], cancel: threading.Event | None = None) -> Located:
        """Finds the samples' bytes.

        The workers can read those in object storage only after `remote_reads.Fetcher` has brought them.
        """
        parts, places = self.data.locate(indices)
        located = Located(indices, parts, {}, {})
        for key, column in self._columns.items():
            if column.type.has_blob:
                located.samples[key] = samples = np.zeros(len(indices), worker.SAMPLE)
                samples["mode"], samples["shrink"] = worker.MASK, 1
                samples["file"], samples["path"] = self._files[0][parts], self._files[1][parts]
            else:
                located.numbers[key] = np.full(len(indices), -1, np.int64 if column.type.kind == Kind.INT else float)
        for number, rows, entries in self.data.entries(parts, places, cancel):
            located.memory.append(entries.rows)
            for key, column in self._columns.items():
                if (name := column.names[number]) and column.type.has_blob:
                    _fill(located.samples[key], rows, entries, name)
                elif name:
                    located.numbers[key][rows] = entries.rows[name]
        if self.label and self.label.type.kind == Kind.INT and self._labels_are_classes:
            located.numbers[self.label.field] = self.data.renumbered(located.numbers[self.label.field], parts)
        return located

    def sizes(self, located: Located) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The images' widths and heights."""
        samples = located.samples[self.image.field]
        return samples["width"], samples["height"]

    def labels(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        if self.is_multi_label:
            return self.data.label_vectors(indices)
        starts = range(0, max(len(indices), 1), _LOCATED_AT_ONCE)
        return np.concatenate([self.labels_in(self.locate(indices[at : at + _LOCATED_AT_ONCE])) for at in starts])

    def labels_in(self, located: Located) -> NDArray[Any]:
        if self.is_multi_label:  # Binary cross-entropy takes floats.
            return self.labels(located.indices).astype(np.float32)
        return np.full(len(located), -1, np.int64) if self.label is None else np.asarray(values(self.label, located))

    @cached_property
    def _labels_are_classes(self) -> bool:
        """Another field of whole numbers in a file of ours, chosen as the label, does not count its classes."""
        assert self.label is not None
        named = zip(self.data.indexes, self.label.names, strict=True)
        return all(name == "label" or not index.parts[0].has_checksums for index, name in named)

    @cached_property
    def _files(self) -> NDArray[np.int64]:
        """For each part, a sample's `file` and `path`."""
        files = np.zeros((2, len(self.data.parts)), np.int64)
        for number, part in enumerate(self.data.parts):
            if isinstance(part.kept_file, OpenFile):
                files[0, number] = part.kept_file.descriptor
            else:
                self._paths.append(ctypes.create_string_buffer(os.fsencode(str(part.absolute_path))))
                files[:, number] = worker.BY_PATH, ctypes.addressof(self._paths[-1])
        return files


def values(column: Column, located: Located) -> NDArray[Any] | list[Any]:
    """Reads a field that is not rendered. Numbers and arrays are stacked, and anything else is listed."""
    if not column.type.has_blob:
        return located.numbers[column.field].copy()
    listed = [column.value(located, row) for row in range(len(located))]
    if column.type.array is None or column.type.array[1].kind in "SU":
        return listed
    shape, element = column.type.array
    return np.array(listed, element.newbyteorder("=")).reshape(-1, *shape)


def _fill(samples: NDArray[np.void], rows: Any, entries: Entries, name: str) -> None:
    slots = entries.rows[name]
    for member in {"pointer", "mode", "width", "height"}.intersection(slots.dtype.names or ()):
        samples[member][rows] = slots[member]
    samples["length"][rows] = entries.lengths[name]
    if entries.checksums:
        row_bytes = entries.rows.itemsize
        samples["checksum"][rows], samples["row_bytes"][rows] = entries.checksums[name], row_bytes
        samples["row"][rows] = address_of(entries.rows) + np.arange(0, entries.rows.nbytes, row_bytes)


def _target_field(index: Index) -> str | None:
    """In a file of ours without classes, numbers or arrays under one of these names are the labels."""
    kinds = {field.name: field.kind for field in index.parts[0].fields}
    names = [name for name in ("labels", "target") if kinds.get(name) in (Kind.FLOAT, Kind.ARRAY)]
    if not (names and index.parts[0].has_checksums and kinds["label"] == Kind.INT):
        return None
    return names[0] if all(part.facts.fields["label"].highest < 0 for part in index.parts) else None


def _known_fields(data: DataSet, names: Sequence[str]) -> list[str]:
    if not isinstance(names, list | tuple):
        raise UsageError(f'fields must be a list of names, as in fields=["mask"], not {names!r}.')
    for part in (index.parts[0] for index in data.indexes):
        for name in names:
            if not isinstance(name, str) or name not in part.facts.fields:
                raise UsageError(f"{part.path} has no field {name!r}. {suggestion(str(name), part.facts.fields)}")
    return list(dict.fromkeys(names))


def _choose_field(index: Index, role: str, given: str | None, data: DataSet, usable: tuple[Kind, ...]) -> str | None:
    """The given field, else the one named after its role, else the only one of the first usable kind."""
    part = index.parts[0]
    kinds = {field.name: field.kind for field in part.fields}
    candidates = [name for name, kind in kinds.items() if kind in usable]
    if (
        part.has_checksums
        and given not in kinds
        and any(given in other.facts.fields for other in data.parts_without_checksums)
    ):
        given = None
    if given is not None and given not in candidates:
        hint = suggestion(given, candidates) if candidates else "It has none."
        raise UsageError(f"{part.path} has no {role} field {given!r}. {hint}")
    if given is not None or role in candidates:
        return given or role
    # In our own files a further field is never the label.
    guesses = [] if part.has_checksums else [name for name in candidates if kinds[name] == usable[0]]
    if len(guesses) > 1:
        raise UsageError(f"{part.path} has several {role} fields: {', '.join(guesses)}. Choose with {role}_field.")
    return guesses[0] if guesses else None
