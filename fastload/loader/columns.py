"""The fields of a beton that the workers read: pictures and masks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton import layout
from fastload.beton.reader import Beton
from fastload.errors import FastloadError
from fastload.loader.native import worker
from fastload.loader.native.pool import address_of

_CHUNK = 1 << 18


class Column:
    has_jpegs = False

    def __init__(self, beton: Beton, field: str) -> None:
        self.beton, self.field, self.slots = beton, field, beton.structure.rows[field]
        self.lengths: NDArray[Any] = beton.structure.lengths[field]

    def __len__(self) -> int:
        return len(self.slots)

    def samples(self, indices: NDArray[np.int64]) -> NDArray[np.void]:
        """A worker.SAMPLE for each index."""
        slots, samples = self.slots[indices], np.zeros(len(indices), worker.SAMPLE)
        samples["mode"], samples["shrink"], samples["length"] = worker.MASK, 1, self.lengths[indices]
        for name in {"pointer", "mode", "width", "height"}.intersection(slots.dtype.names or ()):
            samples[name] = slots[name]
        if catalog := self.beton.structure.catalog:
            rows = self.beton.structure.rows
            samples["checksum"] = catalog.checksums[self.field][indices]
            samples["row"], samples["row_bytes"] = address_of(rows) + indices * rows.itemsize, rows.itemsize
        return samples

    def raise_first_failure(self, indices: NDArray[np.int64], statuses: NDArray[np.int64]) -> None:
        if self.beton.structure.catalog is None:
            self.beton.require_unchanged()
        if not statuses.any():
            return
        row = int(statuses.nonzero()[0][0])
        index = int(indices[row])
        self.beton.value(self.field, index)  # Reading the sample again raises an error that names the cause.
        if statuses[row] in (worker.UNREADABLE, worker.FAILS_CHECKSUM):
            raise FastloadError(
                f"Sample {index} of {self.beton.path} was wrong or missing when it was read, and is whole now. Either "
                "the file was being overwritten, or its storage is unreliable. Start again once that is over."
            )
        raise self.beton.sample_error(index, f"its field {self.field!r} does not decode")


class Pictures(Column):
    def __init__(self, beton: Beton, field: str) -> None:
        super().__init__(beton, field)
        self.longest_side = self.most_pixels = 0
        self.has_jpegs = bool(self.slots["mode"].min(initial=layout.RAW) == layout.JPEG)
        for start, widths, heights in self.sizes():
            pixels = widths * heights
            self.longest_side = max(self.longest_side, int(widths.max()), int(heights.max()))
            self.most_pixels = max(self.most_pixels, int(pixels.max()))
            if self.most_pixels > layout.MAX_PIXELS:
                raise beton.sample_error(start + int(pixels.argmax()), f"it has over {layout.MAX_PIXELS:,} pixels")

    def sizes(self) -> Iterator[tuple[int, NDArray[np.uint32], NDArray[np.uint32]]]:
        """The first index, the widths and the heights of chunk after chunk, which keeps temporaries small."""
        for start in range(0, len(self), _CHUNK):
            slots = self.slots[start : start + _CHUNK]
            yield start, slots["width"].astype(np.uint32), slots["height"].astype(np.uint32)

    def memory_error(self) -> FastloadError:
        """Each worker reserves room for the largest image, so that is the one to name."""
        return self.beton.memory_error(int((self.slots["width"].astype(np.int64) * self.slots["height"]).argmax()))
