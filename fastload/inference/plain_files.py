"""Images that were never converted. They are read as `convert` reads them, and cropped at once."""

import hashlib
import heapq
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fastload.beton.catalog import DIGEST_BYTES
from fastload.beton.pixels import RGB, PixelFormat
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.parallel import hash_all, hash_item
from fastload.converters.encode.pictures import library_settings
from fastload.converters.encode.rasters import survey
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.labels.names import UnclearLayoutError
from fastload.converters.labels.options import ONLY_IMAGES, LayoutOptions
from fastload.converters.raster import Content
from fastload.converters.samples import Samples, name_hash
from fastload.converters.source import Item
from fastload.converters.sources.file_source import Reading
from fastload.converters.sources.opening import open_source
from fastload.data.classes import vector_of
from fastload.errors import require_choice
from fastload.evaluation.whole_images import WholeImage
from fastload.hardware.budget import usable_cores
from fastload.inference.file_crops import Crop, crop_of, normalised, whole_image_of
from fastload.inference.file_sizes import size_of
from fastload.inference.inputs import Crops, Digests, Indices, Inputs
from fastload.loader.augment.recipes import CenterCrop
from fastload.terminal import say, warn
from fastload.wording import option, options_in


class PlainFiles:
    def __init__(self, samples: Samples, items: list[Item], name: str, pixels: PixelFormat) -> None:
        self._samples, self._items, self.name, self.pixels = samples, items, name, pixels
        self.classes: Sequence[str] = samples.classes
        self._numbers = {name: number for number, name in enumerate(samples.classes)}
        self._remarks: set[str] = set()
        # An image is hashed when it is first read. Until then, its digest is zeros.
        self._digests = np.zeros((len(items), DIGEST_BYTES), np.uint8)
        digest = hashlib.sha256(repr((samples.stamp, pixels)).encode())
        for item in items:
            digest.update(repr((item.name, item.size)).encode())
        self.fingerprint = digest.hexdigest()

    @classmethod
    def open(cls, path: Path, split: str | None, wanted: PixelFormat, scratch: Path, cleanup: ExitStack) -> Inputs:
        """`wanted` is the model's format."""
        cleanup.enter_context(library_settings())
        samples = _open(path, scratch, cleanup)
        for note in samples.notes:
            say(note)
        if split is not None:
            require_choice(option("split"), split, samples.splits)
        items = samples.splits[split] if split else chain.from_iterable(samples.splits.values())
        return cls(samples, sorted(items, key=lambda item: item.name), str(path), _pixels_of(samples, wanted))

    def __len__(self) -> int:
        return len(self._items)

    @property
    def conversion(self) -> dict[str, Any]:
        return {"storage": "plain files"}

    def digests(self, indices: Indices) -> Digests:
        unread = indices[~self._digests[indices].any(1)].tolist()
        items, workers = [self._items[index] for index in unread], max(round(usable_cores()), 1)
        for index, hashed in zip(unread, hash_all(self._samples, items, Encoding(), workers, False, True), strict=True):
            self._digests[index] = list(hashed.digest) or 0
        return self._digests[indices]

    def groups(self) -> list[str | None]:
        return [item.group for item in self._items]

    def sizes(self, indices: Indices) -> NDArray[np.int64]:
        return np.array([size_of(self._samples, self._items[index]) for index in indices.tolist()], np.int64)

    def source(self, index: int) -> str:
        return self._items[index].name

    def sources(self) -> Iterator[str]:
        return (item.name for item in self._items)

    def labels(self, indices: Indices) -> NDArray[np.generic]:
        labels = (self._items[index].label for index in indices.tolist())
        if self._samples.multi_label:
            return np.stack(
                [vector_of(each, self.classes, len(self.classes), self._numbers.__getitem__) for each in labels]
            )
        return np.array([each if isinstance(each, int) else self._numbers.get(each or "", -1) for each in labels], int)

    def fair_sample(self, count: int) -> Indices:
        return np.sort(heapq.nsmallest(count, range(len(self)), key=lambda index: name_hash(self.source(index))))

    def crops(
        self, model: nn.Module, view: CenterCrop, size: int, batches: Iterable[Indices]
    ) -> Generator[Crops, None, None]:
        like = next(model.parameters())
        workers = max(round(usable_cores()) // (torch.cuda.device_count() if like.is_cuda else 1), 1)
        pool = ThreadPoolExecutor(workers, "fastload-crop")

        def started(indices: Indices) -> list[tuple[int, Future[Crop | str]]]:
            return [(index, pool.submit(self._crop, index, view)) for index in indices.tolist()]

        try:
            # The workers have the next batch in hand while the model works on this one.
            for batch, _ in pairwise(chain(map(started, batches), [[]])):
                crops, skipped = [], {}
                for index, future in batch:
                    if isinstance(result := future.result(), str):
                        skipped[index] = result
                    else:
                        crops.append(result.image)
                        self._pass_on(result.remarks, index)
                yield Crops(normalised(torch.stack(crops), view, like) if crops else like.new_empty(0), skipped)
        finally:
            pool.shutdown(cancel_futures=True)

    def _crop(self, index: int, view: CenterCrop) -> Crop | str:
        """One read serves both the image's digest and its crop."""
        samples, item = self._samples, self._items[index]
        if not self._digests[index].any():
            read_once = cache(partial(samples.read, item))
            sharing = replace(samples, read=lambda _: read_once())
            # A picture that has failed to load is read anew, since Pillow would not fail on it a second time.
            if digest := hash_item(sharing, item, Encoding(), skips_unreadable=False).digest:
                self._digests[index], samples = list(digest), sharing
        return crop_of(samples, item, view, self.pixels)

    def whole_image(self, index: int, view: CenterCrop) -> WholeImage | str:
        if isinstance(found := whole_image_of(self._samples, self._items[index], view, self.pixels), str):
            return found
        image, remarks = found
        self._pass_on(remarks, index)
        return image

    def content(self, index: int) -> Content:
        """The image as its source gives it, which for a file is its bytes."""
        return self._samples.record(self._items[index]).image

    def without(self, skipped: Iterable[int]) -> Inputs:
        if not (gone := set(skipped)):
            return self
        kept = [index for index in range(len(self)) if index not in gone]
        fewer = PlainFiles(self._samples, [self._items[index] for index in kept], self.name, self.pixels)
        fewer._digests = self._digests[kept]
        return fewer

    def apart_from(self, other: "PlainFiles") -> Inputs:
        """Leaves out the very files that `other` has too, as when its folder lies inside this one."""
        theirs = set(other._paths())
        return self.without(index for index, path in enumerate(self._paths()) if path in theirs)

    def _paths(self) -> Iterator[str]:
        root = os.path.realpath(self._samples.source.details.folder or self.name)
        return (f"{root}/{name}" for name in self.sources())

    def _pass_on(self, remarks: Sequence[str], index: int) -> None:
        for remark in set(remarks) - self._remarks:
            self._remarks.add(remark)
            advice = " To use such an option, convert the images first." if options_in(remark) else ""
            warn(f"Some images, such as {self.source(index)}, {remark}.{advice}")


def _open(path: Path, scratch: Path, cleanup: ExitStack) -> Samples:
    """Where `convert` would ask what something means, this does without the labels, and then without the splits."""
    reading = Reading(LayoutOptions(), scratch, skips_unreadable=False, quiet=False)
    for lacking, simpler in (("labels", LayoutOptions(labels=False)), ("splits or masks", ONLY_IMAGES)):
        try:
            return open_source(path, reading, cleanup)
        except UnclearLayoutError as error:
            warn(f"{path} is read as images with no {lacking}. `fastload convert` can settle this: {error}")
            reading = reading._replace(layout=simpler)
    return open_source(path, reading, cleanup)


def _pixels_of(samples: Samples, wanted: PixelFormat) -> PixelFormat:
    """Deep images are scaled to 8 bits as the model's training data was, where that is known."""
    if wanted.is_like(RGB):
        return wanted
    return survey.choose(samples, PixelOptions("native"), max(round(usable_cores()), 1), visible=True)
