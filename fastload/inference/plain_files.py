"""Images that were never converted. They are read as `convert` reads them, and cropped at once."""

import hashlib
import heapq
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, tee
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.beton import layout, packing
from fastload.beton.pixels import PixelFormat
from fastload.converters.images import Encoding, Prepared
from fastload.converters.parallel import prepare_all
from fastload.converters.pictures import library_settings
from fastload.converters.rasters import survey
from fastload.converters.rasters.survey import PixelWishes
from fastload.converters.recognition import Reading, open_source
from fastload.converters.source import Item, Source
from fastload.converters.splits import name_hash
from fastload.converters.tree import UnclearLabelsError
from fastload.errors import require_choice
from fastload.hardware.budget import usable_cores
from fastload.inference import large_jpegs
from fastload.inference.inputs import Crops, Indices, Inputs
from fastload.loader.recipes import CenterCrop
from fastload.terminal import say, warn

_LARGE_SIDE = 1024  # From this short side on, decoding a JPEG in full would take longer than the model.


@dataclass(frozen=True)
class _ToShortSide(Encoding):
    """The first half of the evaluation view."""

    short_side: int = 0
    always_reduces_jpegs: ClassVar = True

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        shorter = min(width, height)
        return self.short_side * width // shorter, self.short_side * height // shorter

    def may_reduce(self, width: int, height: int) -> bool:
        return min(width, height) >= _LARGE_SIDE

    def decode_jpeg(self, content: bytes, size: tuple[int, int], shrink: int) -> NDArray[np.uint8]:
        # Small files gain too little to wait for the decoder to be compiled.
        pixels = large_jpegs.decode(content, size, shrink) if self.may_reduce(*size) else None
        return super().decode_jpeg(content, size, shrink) if pixels is None else pixels


class PlainFiles:
    def __init__(self, source: Source, items: list[Item], name: str, pixels: PixelFormat) -> None:
        self._source, self._items, self.name, self.pixels = source, items, name, pixels
        self.classes: Sequence[str] = source.classes
        self._numbers = {name: number for number, name in enumerate(source.classes)}
        self._remarks: set[str] = set()
        digest = hashlib.sha256(repr((source.stamp, pixels)).encode())
        for item in items:
            digest.update(repr((item.name, item.size)).encode())
        self.fingerprint = digest.hexdigest()

    @classmethod
    def open(cls, path: Path, split: str | None, wanted: PixelFormat, scratch: Path, cleanup: ExitStack) -> Inputs:
        """`wanted` is the model's format."""
        cleanup.enter_context(library_settings())
        reading = Reading(True, None, scratch, skips_unreadable=False, quiet=False)
        try:
            source = open_source(path, reading, cleanup)
        except UnclearLabelsError:
            warn(f"The folders in {path} are not clearly classes, so its images get no labels.")
            source = open_source(path, reading._replace(labels=False), cleanup)
        for note in source.notes:
            say(note)
        if split is not None:
            require_choice("--split", split, source.splits)
        items = source.splits[split] if split else chain.from_iterable(source.splits.values())
        return cls(source, sorted(items, key=lambda item: item.name), str(path), _pixels_of(source, wanted))

    def __len__(self) -> int:
        return len(self._items)

    def source(self, index: int) -> str:
        return self._items[index].name

    def sources(self) -> Iterator[str]:
        return (item.name for item in self._items)

    def labels(self, indices: Indices) -> NDArray[np.generic]:
        labels = (self._items[index].label for index in indices.tolist())
        return np.array([each if isinstance(each, int) else self._numbers.get(each or "", -1) for each in labels], int)

    def fair_sample(self, count: int) -> Indices:
        return np.sort(heapq.nsmallest(count, range(len(self)), key=lambda index: name_hash(self.source(index))))

    def crops(
        self, model: nn.Module, view: CenterCrop, size: int, batches: Iterable[Indices]
    ) -> Generator[Crops, None, None]:
        like, (batches, ahead) = next(model.parameters()), tee(batches)
        workers = max(round(usable_cores()) // (torch.cuda.device_count() if like.is_cuda else 1), 1)
        for_rgb = _ToShortSide(format="raw", pixels=PixelFormat(scaled=self.pixels.scaled), short_side=view.short_side)
        encoding = for_rgb if self.pixels.is_rgb8 else Encoding(format="raw", pixels=self.pixels)
        items = (self._items[index] for indices in ahead for index in indices.tolist())
        with closing(prepare_all(self._source, items, encoding, workers, skips_unreadable=False)) as results:
            for indices in batches:
                crops, skipped = [], {}
                for index, result in zip(indices.tolist(), results, strict=False):
                    if isinstance(result, str):
                        skipped[index] = result
                    else:
                        crops.append(self._crop(result, view))
                        self._pass_on(result.remarks, index)
                yield Crops(_normalised(torch.stack(crops), view, like) if crops else like.new_empty(0), skipped)

    def without(self, skipped: Iterable[int]) -> Inputs:
        gone = set(skipped)
        kept = [item for index, item in enumerate(self._items) if index not in gone]
        return PlainFiles(self._source, kept, self.name, self.pixels) if gone else self

    def apart_from(self, other: "PlainFiles") -> Inputs:
        """Leaves out the very files that `other` has too, as when its folder lies inside this one."""
        theirs = set(other._paths())
        return self.without(index for index, path in enumerate(self._paths()) if path in theirs)

    def _paths(self) -> Iterator[str]:
        root = os.path.realpath(self._source.folder or self.name)
        return (f"{root}/{name}" for name in self.sources())

    def _crop(self, prepared: Prepared, view: CenterCrop) -> Tensor:
        """(bands, size, size). RGB comes as bytes, and native bands as normalised floats."""
        width, height, size = prepared.info.width, prepared.info.height, view.largest_size
        if prepared.info.mode == layout.RAW:
            image = torch.frombuffer(bytearray(prepared.stored), dtype=torch.uint8).view(height, width, 3).movedim(2, 0)
        else:
            values, no_data = packing.unpack(prepared.stored)
            values = values[..., self.pixels.places_of(view.bands)]
            is_present = (values != no_data) & (np.abs(values, dtype=float) < packing.LARGEST_VALUE)
            image = torch.from_numpy(np.where(is_present, (values - view.mean) / view.std, 0)).float().movedim(2, 0)
            width, height = _ToShortSide(short_side=view.short_side).fitted(width, height)
            image = F.interpolate(image[None], (height, width), mode="bicubic", antialias=True)[0]
        top, left = round((height - size) / 2), round((width - size) / 2)
        return image[:, top : top + size, left : left + size]

    def _pass_on(self, remarks: Sequence[str], index: int) -> None:
        for remark in set(remarks) - self._remarks:
            self._remarks.add(remark)
            advice = " To use such an option, convert the images first." if "--" in remark else ""
            warn(f"Some images, such as {self.source(index)}, {remark}.{advice}")


def _normalised(crops: Tensor, view: CenterCrop, like: Tensor) -> Tensor:
    crops = crops.to(like.device)
    if crops.dtype == torch.uint8:
        mean, std = (torch.tensor(values, device=like.device)[:, None, None] for values in (view.mean, view.std))
        crops = (crops / 255 - mean) / std
    return crops.to(like.dtype)


def _pixels_of(source: Source, wanted: PixelFormat) -> PixelFormat:
    """Deep images are scaled to 8 bits as the model's training data was, where that is known."""
    if wanted.is_rgb8 and wanted.scaled:
        return PixelFormat(scaled=wanted.scaled)
    workers = max(round(usable_cores()), 1)
    found = survey.choose(source, PixelWishes("rgb8" if wanted.is_rgb8 else "native"), workers, visible=True)
    for kind, (low, high) in found.scaled.items():
        say(f"Of {kind} images, {low:g} to {high:g} becomes 0 to 255. For another range, convert them with --range.")
    return found
