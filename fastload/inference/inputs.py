"""The images that a model is run on: a converted data set, or a plain folder that is read as it is."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.data import manifest
from fastload.data.data_set import DataSet
from fastload.evaluation.features import batches_for, choose
from fastload.evaluation.whole_images import WholeImage
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline.requests import Request

Indices = NDArray[np.int64]


class Crops(NamedTuple):
    images: Tensor  # These are on the model's device. The images that were skipped are not among them.
    skipped: dict[int, str]  # By index, this says why an image cannot be used.


class Inputs(Protocol):
    name: str  # This is how the user named the images.
    fingerprint: str
    classes: Sequence[str]
    pixels: PixelFormat

    def __len__(self) -> int: ...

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

    def sizes(self, indices: Indices) -> NDArray[np.int64]:
        widths, heights = self._images.sizes(self._images.locate(indices))
        return np.column_stack([heights, widths])

    def source(self, index: int) -> str:
        """FFCV's files store no paths, so their images go by their numbers."""
        return self._images.data.source(index) or f"#{index}"

    def sources(self) -> Iterator[str]:
        data = self._images.data
        for part, start in zip(data.parts, data.starts.tolist(), strict=False):
            yield from part.whole().sources() if part.has_checksums else (f"#{start + n}" for n in range(len(part)))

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


def is_converted(path: Path) -> bool:
    marks = ("*.beton", manifest.FILE_NAME, "part-*-of-*.json")
    return path.suffix in (".beton", ".ffcv") or any(next(path.glob(mark), None) for mark in marks)
