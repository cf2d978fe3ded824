"""Engines turn samples and their plan into tensors, in the background. This one does it all in the native workers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.beton.layout import JPEG
from fastload.loader.buffers import BufferPool
from fastload.loader.image_set import ImageSet
from fastload.loader.native import render, worker
from fastload.loader.native.pool import Parcel, ScratchSizes, WorkerPool
from fastload.loader.plan import CROP
from fastload.loader.recipes import Recipe

# Decoding at 1/2, 1/4 or 1/8 scale is a rougher filter than bicubic. That is invisible if bicubic then still reduces by
# 2.5, except at a crop's border, where pixels from outside mix in. Small crops are mostly border, so they are decoded
# at full scale.
_REDUCTION_AFTER_SHRINKING = 2.5
_SMALLEST_SHRUNK_CROP = 64


class Work(NamedTuple):
    """Seconds that one batch cost, summed over threads."""

    read_s: float = 0.0
    decode_s: float = 0.0
    render_s: float = 0.0
    worker_s: float = 0.0  # The workers spent this part of the three times above.
    cpu_s: float = 0.0  # This is the part of `worker_s` in which they ran on a core.

    @classmethod
    def of(cls, parcel: Parcel) -> "Work":
        read_s, decode_s, render_s, cpu_s = (
            int(parcel.record[f"{n}_ns"]) / 1e9 for n in ("read", "decode", "render", "cpu")
        )
        return cls(read_s, decode_s, render_s, read_s + decode_s + render_s, cpu_s)

    def plus(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


Pending = Callable[[], tuple[list[torch.Tensor], Work]]


class Engine(Protocol):
    def set_workers(self, count: int) -> None:
        """Starts the engine if it is stopped."""

    def submit(self, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        """Returns at once. Calling the result waits for one (views, batch, 3, size, size) tensor per view group.

        Failures of single samples are left in `samples["status"]`.
        """

    def stop(self) -> None:
        """Drops unfinished work and ends every thread."""


def _may_shrink(images: ImageSet, recipe: Recipe) -> bool:
    sizes = recipe.views()["size"]
    large_enough = images.longest_side >= 2 * _REDUCTION_AFTER_SHRINKING * sizes.max()
    return bool(large_enough and sizes.min() >= _SMALLEST_SHRUNK_CROP)


def normalisation(recipe: Recipe) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Scale and bias per channel, from bytes to normalised floats."""
    mean, std = np.array(recipe.mean), np.array(recipe.std)
    return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)


class NativeEngine:
    def __init__(self, images: ImageSet, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe, self.dtype = recipe, dtype
        self._images, self._groups = images, recipe.view_groups()
        self._buffers = [BufferPool(spare=4) for _ in self._groups]
        self._pool: WorkerPool | None = None
        self._sizes = ScratchSizes(
            stored=int(images.lengths.max()),
            pixels=3 * (images.most_pixels + 2 * images.longest_side) + 256,
            scratch=render.scratch_bytes(images.longest_side, [size for _, size in self._groups]),
        )
        self._may_shrink = _may_shrink(images, recipe)
        self._output = np.zeros((), render.OUTPUT)
        self._output["itemsize"] = dtype.itemsize
        self._output["scale"], self._output["bias"] = scale, bias = normalisation(recipe)
        if dtype.itemsize == 2:
            levels = np.arange(256, dtype=np.float32) * scale[:, None] + bias[:, None]
            self._output["table"] = torch.from_numpy(levels).to(dtype).view(torch.uint16).numpy()

    def set_workers(self, count: int) -> None:
        self._pool = self._pool or WorkerPool(self._images.beton.file.descriptor, self._sizes)
        self._pool.resize(count)

    def submit(self, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        pool = self._pool
        assert pool is not None
        self.choose_shrink(samples, plan)
        crops = [
            buffers.tensor((views, len(samples), 3, size, size), self.dtype)
            for buffers, (views, size) in zip(self._buffers, self._groups, strict=True)
        ]
        targets = [t.data_ptr() + view * t.stride(0) * t.itemsize for t in crops for view in range(len(t))]
        parcel = Parcel(worker.RENDER, samples, plan, view_targets=np.array(targets, np.int64), output=self._output)
        parcel.memory = crops
        pool.submit(parcel)

        def result() -> tuple[list[torch.Tensor], Work]:
            pool.wait(parcel)
            return crops, Work.of(parcel)

        return result

    def run(self, last_stage: int, samples: NDArray[np.void], plan: NDArray[np.void] | None) -> Work:
        """Reads or decodes into each sample's `target`, and waits."""
        assert self._pool is not None
        parcel = Parcel(last_stage, samples, np.zeros((len(samples), 0), CROP) if plan is None else plan)
        self._pool.submit(parcel)
        self._pool.wait(parcel)
        return Work.of(parcel)

    def choose_shrink(self, samples: NDArray[np.void], plan: NDArray[np.void]) -> None:
        if self._may_shrink:
            reductions = np.minimum(plan["width"] / plan["resized_width"], plan["height"] / plan["resized_height"])
            room = reductions.min(axis=1) / _REDUCTION_AFTER_SHRINKING
            samples["shrink"] = np.where(samples["mode"] == JPEG, 1 << np.digitize(room, (2, 4, 8)), 1)

    def stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()
