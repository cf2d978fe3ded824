"""The images that a model is run on: a converted data set, or a plain folder that is read as it is."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from xxhash import xxh3_128_digest

from fastload.beton.catalog import DIGEST_BYTES
from fastload.beton.pixels import PixelFormat
from fastload.beton.reader import Beton
from fastload.data import manifest
from fastload.data.data_set import DataSet
from fastload.data.groups import stored_groups
from fastload.errors import FastloadError
from fastload.evaluation.features import batches_for, choose
from fastload.evaluation.whole_images import WholeImage
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline.requests import Request

Indices = NDArray[np.int64]
Digests = NDArray[np.uint8]  # The shape is (images, DIGEST_BYTES).
_IMAGES_AT_ONCE = 64
_OPTIONS_THAT_CHANGE_PIXELS = ("max_side", "quality", "format")


class Crops(NamedTuple):
    images: Tensor  # These are on the model's device. The images that were skipped are not among them.
    skipped: dict[int, str]  # By index, this says why an image cannot be used.


class Inputs(Protocol):
    name: str  # This is how the user named the images.
    fingerprint: str
    classes: Sequence[str]
    pixels: PixelFormat

    def __len__(self) -> int: ...

    @property
    def conversion(self) -> dict[str, Any]:
        """What was done to the sources' pixels, in terms for a message."""

    def digests(self, indices: Indices) -> Digests:
        """The hashes of the images' sources, as `convert` stores them. One that cannot be read has zeros."""

    def groups(self) -> list[str | None]:
        """Each image's video, patient or other group."""

    def source(self, index: int) -> str: ...

    def sources(self) -> Iterator[str]: ...

    def labels(self, indices: Indices) -> NDArray[np.generic]: ...

    def fair_sample(self, count: int) -> Indices: ...

    def crops(
        self, model: nn.Module, view: CenterCrop, size: int, batches: Iterable[Indices]
    ) -> Generator[Crops, None, None]:
        """One result for each of `batches`, which have at most `size` indices."""

    def whole_image(self, index: int, view: CenterCrop) -> WholeImage | str:
        """One image at its own size, or why it cannot be used."""

    def without(self, skipped: Iterable[int]) -> "Inputs": ...

    def sizes(self, indices: Indices) -> NDArray[np.int64]:
        """The heights and widths of usable images, as (images, 2)."""


class StoredInputs:
    def __init__(self, data: DataSet, name: str) -> None:
        self._images, self.name, self.fingerprint = ImageSet(data), name, data.fingerprint
        self.classes: Sequence[str] = data.classes
        self.pixels = self._images.pixels

    def __len__(self) -> int:
        return len(self._images)

    @property
    def conversion(self) -> dict[str, Any]:
        catalog = self._images.data.parts[0].whole().intact_catalog()
        options = provenance.options if catalog and (provenance := catalog.provenance()) else {}
        return {
            "storage": "betons",
            "bands": list(self.pixels.bands),
            **{name: options.get(name, "as by default") for name in _OPTIONS_THAT_CHANGE_PIXELS},
            **{f"the {kind} range": list(scale) for kind, scale in self.pixels.scaled.items()},
        }

    def digests(self, indices: Indices) -> Digests:
        digests = np.empty((len(indices), DIGEST_BYTES), np.uint8)
        for rows, beton, places in self._by_beton(indices):
            if (catalog := beton.intact_catalog()) and catalog.has_origins:
                digests[rows] = catalog.digest_array()[places]
            else:  # FFCV's files and our earliest ones hold no hashes, so an image is known by its file and its place.
                hashes = b"".join(xxh3_128_digest(f"{beton.fingerprint} {place}".encode()) for place in places.tolist())
                digests[rows] = np.frombuffer(hashes, np.uint8).reshape(-1, DIGEST_BYTES)
        return digests

    def groups(self) -> list[str | None]:
        groups = np.empty(len(self), object)
        for rows, beton, places in self._by_beton(np.arange(len(self))):
            groups[rows] = np.array(stored_groups(beton), object)[places]
        return list(groups)

    def _by_beton(self, indices: Indices) -> Iterator[tuple[Indices, Beton, Indices]]:
        """For each beton that has some of the images: which of `indices` those are, itself, and their places in it."""
        parts, places = self._images.data.locate(indices)
        order = np.argsort(parts, kind="stable")
        numbers, starts = np.unique(parts[order], return_index=True)
        for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            yield rows, self._images.data.parts[number].whole(), places[rows]

    def sizes(self, indices: Indices) -> NDArray[np.int64]:
        widths, heights = self._images.sizes(self._images.locate(indices))
        return np.column_stack([heights, widths])

    def source(self, index: int) -> str:
        """FFCV's files store no paths, so their images go by their numbers."""
        return self._images.data.source(index) or f"#{index}"

    def sources(self) -> Iterator[str]:
        data = self._images.data
        for part, start in zip(data.parts, data.starts.tolist(), strict=False):
            if not part.has_checksums:
                yield from (f"#{start + number}" for number in range(len(part)))
            elif len(part):
                yield from compress(part.whole().sources(), part.is_kept())

    def labels(self, indices: Indices) -> NDArray[np.generic]:
        return self._images.labels(indices)

    def fair_sample(self, count: int) -> Indices:
        return choose(self._images, count).indices

    def crops(
        self, model: nn.Module, view: CenterCrop, size: int, batches: Iterable[Indices]
    ) -> Generator[Crops, None, None]:
        with closing(batches_for(model, self._images, view, size, (Request(0, each) for each in batches))) as loaded:
            for batch in loaded:
                yield Crops(batch.images, {})

    def whole_image(self, index: int, view: CenterCrop) -> WholeImage:
        return WholeImage.stored(self._images, index, view)

    def without(self, skipped: Iterable[int]) -> Inputs:
        """Nothing is ever skipped, because a damaged beton is an error."""
        return self


def crops_without_model(inputs: Inputs, view: CenterCrop, indices: Indices) -> Generator[Crops, None, None]:
    """Reads the images in small batches, on the CPU."""
    on_the_cpu = nn.LayerNorm(1)  # Crops come on the device, and in the type, of a module's parameters.
    batches = (indices[start : start + _IMAGES_AT_ONCE] for start in range(0, len(indices), _IMAGES_AT_ONCE))
    if len(indices):
        yield from inputs.crops(on_the_cpu, view, _IMAGES_AT_ONCE, batches)


def require_none_skipped(inputs: Inputs, crops: Crops) -> None:
    """For images that are known to have been usable."""
    for index, reason in crops.skipped.items():
        raise FastloadError(
            f"{inputs.source(index)} in {inputs.name} could be read before, but not now: {reason}. Run the command "
            "again when the images no longer change."
        )


def is_converted(path: Path) -> bool:
    marks = ("*.beton", manifest.FILE_NAME, "part-*-of-*.json")
    return path.suffix in (".beton", ".ffcv") or any(next(path.glob(mark), None) for mark in marks)
