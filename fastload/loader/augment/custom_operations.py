"""Running a user's own operations on a batch, with random numbers that belong to each crop."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastload.errors import FastloadError
from fastload.loader.augment.views import STREAMS, name_of
from fastload.randomness import branches
from fastload.transfer import upload

_FIRST_STREAM = STREAMS - 1  # No built-in operation has this stream.


class Random:
    """Random numbers for each image of a batch. They depend on the seed, the epoch, the sample and the crop alone.

    `random[i]` is image i's `torch.Generator`, on the CPU. The methods draw from all of these, and give a tensor of
    (images, *shape) on the images' device.
    """

    def __init__(self, seeds: NDArray[np.int64], device: torch.device) -> None:
        self._seeds, self._device = seeds, device

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, row: int) -> torch.Generator:
        return self._generators[row]

    def rand(self, *shape: int) -> Tensor:
        """Uniform in [0, 1)."""
        return self._stacked(torch.rand, shape)

    def randn(self, *shape: int) -> Tensor:
        """Normal, with mean 0 and deviation 1."""
        return self._stacked(torch.randn, shape)

    def randint(self, low: int, high: int, *shape: int) -> Tensor:
        """Whole numbers from `low` up to, but without, `high`."""
        return self._stacked(torch.randint, low, high, shape)

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed) for seed in self._seeds.tolist()]

    def _stacked(self, draw: Callable[..., Tensor], *arguments: Any) -> Tensor:
        rows = [draw(*arguments, generator=generator, device="cpu") for generator in self._generators]
        return upload(torch.stack(rows), self._device)


def apply(operations: Sequence[Callable[..., Any]], crops: Tensor, keys: NDArray[np.int64]) -> Tensor:
    """`crops` is (count, samples, bands, height, width) and `keys` is (samples, count). Each call gets all crops."""
    images = crops.flatten(0, 1)
    for number, operation in enumerate(operations if len(images) else ()):
        seeds = branches(keys.T.flatten(), np.array([_FIRST_STREAM + STREAMS * number]))
        result = operation(images, Random(seeds, images.device))
        if not isinstance(result, Tensor) or _form(result) != _form(images):
            raise FastloadError(
                f"The operation {name_of(operation)} got {_describe(images)}, and returned {_describe(result)}. "
                "It must return images like those that it gets."
            )
        images = result.to(images.dtype)
    return images.reshape(crops.shape)


def _form(images: Tensor) -> tuple[Any, ...]:
    """Floats may come back in another precision."""
    return images.shape, images.device, images.is_floating_point() or images.dtype


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} of {value.dtype} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"
