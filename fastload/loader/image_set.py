"""The image and label columns of a beton, as the loader needs them."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton import layout
from fastload.beton.layout import Kind
from fastload.beton.reader import Beton
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.loader.native import worker
from fastload.loader.native.pool import address_of

_LABEL_KINDS = (Kind.INT, Kind.FLOAT, Kind.ARRAY, Kind.TENSOR)
_CHUNK = 1 << 18


class ImageSet:
    def __init__(self, beton: Beton, image_field: str | None = None, label_field: str | None = None) -> None:
        self.beton = beton
        name = _choose_field(beton, "image", image_field, (Kind.IMAGE,), (Kind.IMAGE,))
        if name is None or not len(beton):
            raise FastloadError(f"{beton.path} holds no images. Make a beton of images with `fastload convert`.")
        self.image_field = name
        self.label_field = _choose_field(beton, "label", label_field, _LABEL_KINDS, (Kind.INT,))
        self.slots = beton.structure.rows[name]
        self.lengths = beton.structure.image_lengths[name]
        self.longest_side = self.most_pixels = 0
        for start in range(0, len(self), _CHUNK):
            slots = self.slots[start : start + _CHUNK]
            widths, heights = slots["width"].astype(np.uint32), slots["height"].astype(np.uint32)
            pixels = widths * heights
            self.longest_side = max(self.longest_side, int(widths.max()), int(heights.max()))
            self.most_pixels = max(self.most_pixels, int(pixels.max()))
            if self.most_pixels > layout.MAX_PIXELS:
                raise beton.sample_error(start + int(pixels.argmax()), f"it has over {layout.MAX_PIXELS:,} pixels")

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def stored_bytes(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def samples(self, indices: NDArray[np.int64]) -> NDArray[np.void]:
        """A worker.SAMPLE for each index."""
        slots = self.slots[indices]
        samples = np.zeros(len(indices), worker.SAMPLE)
        for name in ("pointer", "mode", "width", "height"):
            samples[name] = slots[name]
        samples["length"] = self.lengths[indices]
        samples["shrink"] = 1
        if catalog := self.beton.structure.catalog:
            rows = self.beton.structure.rows
            samples["checksum"] = catalog.checksums[indices]
            samples["row"], samples["row_bytes"] = address_of(rows) + indices * rows.itemsize, rows.itemsize
        return samples

    def labels(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        if self.label_field is None:
            return np.full(len(indices), -1, np.int64)
        array = self.beton.structure.fields[self.label_field].array
        if array is None:
            return np.array(self.beton.structure.rows[self.label_field][indices])
        shape, element = array
        arrays = [self.beton.value(self.label_field, index) for index in indices.tolist()]
        return np.array(arrays, element.newbyteorder("=")).reshape(-1, *shape)

    def has_class_labels(self) -> bool:
        if self.label_field is None or self.beton.structure.fields[self.label_field].kind != Kind.INT:
            return False
        return bool(self.beton.structure.rows[self.label_field].max() >= 0)

    def raise_first_failure(self, indices: NDArray[np.int64], statuses: NDArray[np.int64]) -> None:
        if self.beton.structure.catalog is None:
            self.beton.require_unchanged()
        if not statuses.any():
            return
        row = int(statuses.nonzero()[0][0])
        index = int(indices[row])
        self.beton.value(self.image_field, index)  # Reading the sample again raises an error that names the cause.
        if statuses[row] in (worker.UNREADABLE, worker.FAILS_CHECKSUM):
            raise FastloadError(
                f"Sample {index} of {self.beton.path} was wrong or missing when it was read, and is whole now. Either "
                "the file was being overwritten, or its storage is unreliable. Start again once that is over."
            )
        raise self.beton.sample_error(index, "its JPEG does not decode to RGB")

    def memory_error(self) -> FastloadError:
        """Each worker reserves room for the largest image, so that is the one to name."""
        return self.beton.memory_error(int((self.slots["width"].astype(np.int64) * self.slots["height"]).argmax()))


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
    guesses = [name for name in candidates if fields[name].kind in guessable]
    if len(guesses) > 1:
        raise UsageError(f"{beton.path} has several {role} fields: {', '.join(guesses)}. Choose with {role}_field.")
    return guesses[0] if guesses else None
