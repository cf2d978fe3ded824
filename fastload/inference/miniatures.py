"""Small whole images, kept in a file, from which pairs are judged."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.evaluation.devices import spread
from fastload.inference.candidates import whole_view
from fastload.inference.inputs import Indices, Inputs, crops_without_model, require_none_skipped
from fastload.inference.pixel_agreement import SIDE, agreement
from fastload.loader.augment.recipes import IMAGENET, CenterCrop
from fastload.terminal import progress

_PAIRS_AT_ONCE = {"cpu": 64, "cuda": 1024}


class Miniatures:
    def __init__(self, inputs: Inputs, indices: Indices, model_view: CenterCrop, path: Path) -> None:
        """Reads the images with those `indices`, of which there must be some."""
        self._indices = np.unique(indices)
        count = len(self._indices)
        self._sizes = np.zeros((count, 2), np.int64)
        # RGB is normalised alike for every model, so that a pair's similarity does not depend on the model.
        mean, std = (model_view.mean, model_view.std) if model_view.bands else (IMAGENET["mean"], IMAGENET["std"])
        view = whole_view(SIDE, mean, std, model_view.bands)
        loaded, span = crops_without_model(inputs, view, self._indices), slice(0, 0)
        with path.open("wb") as file, closing(loaded), progress(count, passing=True) as show:
            for crops in loaded:
                require_none_skipped(inputs, crops)
                span = slice(span.stop, span.stop + len(crops.images))
                self._sizes[span] = inputs.sizes(self._indices[span])
                show(span.start, f"reading the images that have a candidate: {span.start:,}/{count:,}")
                file.write(crops.images.half().contiguous().numpy().data)
        self._pixels = np.memmap(path, np.float16, "r").reshape(count, -1, SIDE, SIDE)

    def sizes(self, indices: Indices) -> NDArray[np.int64]:
        """The heights and widths of the images themselves, as (images, 2)."""
        return self._sizes[np.searchsorted(self._indices, indices)]

    def pixels(self, indices: Indices) -> NDArray[np.float16]:
        return self._pixels[np.searchsorted(self._indices, indices)]


def similarities(
    firsts: Miniatures, first: Indices, seconds: Miniatures, second: Indices, devices: Sequence[torch.device]
) -> NDArray[np.float32]:
    """Compares the images of each pair. `first` has indices into `firsts`, and `second` into `seconds`."""
    size, results = _PAIRS_AT_ONCE[devices[0].type], np.zeros(len(first), np.float32)

    def work(place: int, starts: range) -> Generator[NDArray[np.float32], None, None]:
        for start in starts:
            ones, others = first[start : start + size], second[start : start + size]
            arrays = firsts.pixels(ones), seconds.pixels(others), firsts.sizes(ones), seconds.sizes(others)
            yield agreement(*(torch.from_numpy(each).to(devices[place]).float() for each in arrays)).cpu().numpy()

    starts = range(0, len(first), size)
    with closing(spread(work, starts, devices)) as batches, progress(len(first), passing=True) as show:
        for start, batch in zip(starts, batches, strict=True):
            results[start : start + size] = batch
            show(start, f"comparing pixels: {start:,}/{len(first):,} candidates")
    return results
