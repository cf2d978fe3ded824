"""A field of a data set, as one column through all of its parts."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from fastload.beton import layout
from fastload.beton.mask_format import MASK_FIELD
from fastload.beton.reader import Beton, decode_value
from fastload.data.data_set import DataSet
from fastload.data.facts import Scale, joined, one_scale
from fastload.data.parts import Part
from fastload.errors import FastloadError, UsageError
from fastload.loader.io.locations import Located
from fastload.loader.native import worker


class Column:
    def __init__(self, data: DataSet, names: Sequence[str | None]) -> None:
        """`names` has the field's name in each of `data.indexes`. Only a label may be None, where there is none."""
        self.data, self.names = data, list(names)
        self.name_in = {
            part: name for index, name in zip(data.indexes, names, strict=True) for part in index.parts if name
        }
        first, self.field = next(iter(self.name_in.items()))
        self.type = _field_of(first, self.field)
        self._facts_in = {part: part.facts.fields[name] for part, name in self.name_in.items()}
        self.facts = joined(list(self._facts_in.values()))
        # Asking for it refuses sources whose masks number their classes differently.
        self.mask_format = data.mask_format if self.field == MASK_FIELD else None
        for part, name in self.name_in.items():
            if _signature(part, name) != _signature(first, self.field):
                raise UsageError(
                    f"The field {name!r} of {part.path} has another type or shape than {self.field!r} of {first.path}. "
                    "Convert them alike, or use them apart."
                )
        if self.facts.most_pixels > layout.MAX_PIXELS:
            beton, place = self._largest_picture()
            raise beton.sample_error(place, f"it has over {layout.MAX_PIXELS:,} pixels")

    def scale_to(self, image: "Column") -> Scale | None:
        """Gives a picture's width and height as multiples of the image's, if those are the same for all samples."""
        return one_scale([facts.scales.get(image.name_in[part], (1.0, 1.0)) for part, facts in self._facts_in.items()])

    def value(self, located: Located, row: int) -> Any:
        """Reads and decodes one sample's value of a field with blobs, in this thread."""
        part = self.data.parts[located.parts[row]]
        try:
            stored = self.stored_bytes(located, row)
            if stored is not None:
                return decode_value(self.type, stored, located.samples[self.field][row], self._facts_in[part].mask)
        except (ValueError, MemoryError):
            raise self._failure(located, row, worker.UNDECODABLE) from None
        raise self._failure(located, row, worker.FAILS_CHECKSUM)

    def stored_bytes(self, located: Located, row: int) -> NDArray[np.uint8] | None:
        """Reads one sample's bytes, or returns None if they fail their checksum."""
        sample, part = located.samples[self.field][row], self.data.parts[located.parts[row]]
        pointer, length = int(sample["pointer"]), int(sample["length"])
        if sample["file"] == worker.FETCHED:
            return np.frombuffer(bytearray(ctypes.string_at(pointer, length)), np.uint8)
        stored = part.file().read(pointer, pointer + length)
        if not part.has_checksums:
            part.whole().require_unchanged()
            return stored
        row_bytes = ctypes.string_at(int(sample["row"]), int(sample["row_bytes"]))
        return stored if zlib_ng.crc32(row_bytes, zlib_ng.crc32(stored.data)) == sample["checksum"] else None

    def raise_first_failure(self, located: Located, statuses: NDArray[np.int64]) -> None:
        for part in self.data.parts_without_checksums:
            part.whole().require_unchanged()
        if statuses.any():
            row = int(statuses.nonzero()[0][0])
            raise self._failure(located, row, int(statuses[row]))

    def first_smaller_than(self, width: int, height: int) -> tuple[str, int, int] | None:
        """Finds the first picture below that size, and returns its sample's name, its width and its height."""
        for part, facts in self._facts_in.items():
            if facts.least_width < width or facts.least_height < height:
                beton, places = part.whole(), part.places()
                slots = beton.structure.rows[self.name_in[part]]
                small = places[((slots["width"] < width) | (slots["height"] < height))[places]]
                if len(small):  # A selection may have dropped them all.
                    place = int(small[0])
                    return beton.name_sample(place), int(slots["width"][place]), int(slots["height"][place])
        return None

    def memory_error(self) -> FastloadError:
        """Each worker reserves room for the largest image, so that is the one to name."""
        beton, place = self._largest_picture()
        return beton.memory_error(place)

    def _largest_picture(self) -> tuple[Beton, int]:
        part = max(self._facts_in, key=lambda part: self._facts_in[part].most_pixels)
        beton = part.whole()
        slots = beton.structure.rows[self.name_in[part]]
        return beton, int((slots["width"].astype(np.int64) * slots["height"]).argmax())

    def _failure(self, located: Located, row: int, status: int) -> FastloadError:
        beton, place = self.data.find(int(located.indices[row]))
        name = self.name_in[self.data.parts[located.parts[row]]]
        beton.value(name, place)  # Reading the sample again raises an error that names the cause.
        if status in (worker.UNREADABLE, worker.FAILS_CHECKSUM):
            return FastloadError(
                f"Sample {place} of {beton.path} was wrong or missing when it was read, and is whole now. Either "
                "the file was being overwritten, or its storage is unreliable. Start again once that is over."
            )
        return beton.sample_error(place, f"its field {name!r} does not decode")


def _field_of(part: Part, name: str) -> layout.Field:
    return next(field for field in part.fields if field.name == name)


def _signature(part: Part, name: str) -> tuple[Any, ...]:
    field, mask = _field_of(part, name), part.facts.fields[name].mask
    return field.kind, field.array, mask and (mask.element, mask.channels)
