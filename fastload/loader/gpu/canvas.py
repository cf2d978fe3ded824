"""One batch on its way through the Triton kernels. Everything is queued on the current stream; nothing waits."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.gpu import kernels, steps
from fastload.loader.layers import PictureLayer
from fastload.loader.plan import ERASE
from fastload.transfer import upload


class _View(NamedTuple):
    staged: torch.Tensor  # These are its crops as bytes: (crops, batch, 3, height, width).
    layout: tuple[Any, ...]  # These are the last arguments of every kernel.


class Canvas:
    def __init__(self, layer: PictureLayer, plan: NDArray[np.void], device: torch.device) -> None:
        self._layer, self._device = layer, device
        batch, crops_per_sample = plan.shape
        self._plan = upload(torch.from_numpy(plan.view(np.int32)), device)
        self._normalisation = upload(torch.from_numpy(np.concatenate([layer.scale, layer.bias])), device)
        self._noise = upload(layer.noise, device) if ERASE in layer.kinds else self._normalisation
        self._views, first_crop = [], 0
        for group in layer.groups:
            staged = torch.empty(layer.shape(group, batch), dtype=torch.uint8, device=device)
            self._views.append(_View(staged, (batch, first_crop, crops_per_sample, layer.steps, *group[1:])))
            first_crop += group.crops

    def add(self, pictures: NDArray[np.int64]) -> None:
        """(pictures, 4): the address of RGB pixels on the device, their row pitch, their shrink, and the batch row."""
        table = upload(torch.from_numpy(pictures), self._device)
        for staged, layout in self._views:
            if len(staged):
                tiles = math.prod(math.ceil(side / kernels.TILE.value) for side in staged.shape[-2:])
                kernels.resize[len(pictures), len(staged), tiles](staged, self._plan, table, *layout)

    def finish(self) -> list[torch.Tensor]:
        outputs, kinds = [], tuple(kind in self._layer.kinds for kind in range(ERASE))
        for staged, layout in self._views:
            outputs.append(torch.empty_like(staged, dtype=self._layer.dtype))
            crops, pixels = math.prod(staged.shape[:2]), math.prod(staged.shape[-2:])
            if crops and any(kinds):
                spare = torch.empty(crops, 3 * max(pixels, 256), dtype=torch.uint8, device=self._device)
                steps.apply_steps[(crops,)](staged, spare, self._plan, kinds, *layout, num_warps=steps.WARPS)
            if crops:
                grid, erases = (crops, 3, math.ceil(pixels / kernels.BLOCK.value)), ERASE in self._layer.kinds
                kernels.finish[grid](outputs[-1], staged, self._normalisation, self._noise, self._plan, erases, *layout)
        return outputs
