"""One batch on its way through the Triton kernels. Everything is queued on the current stream; nothing waits."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.engine import normalisation
from fastload.loader.gpu import kernels
from fastload.loader.recipes import Recipe
from fastload.transfer import upload


class Canvas:
    def __init__(self, plan: NDArray[np.void], recipe: Recipe, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._batch, self._views = plan.shape
        self._plan = upload(torch.from_numpy(plan.view(np.int32)), device)
        factors = (np.ones(3), np.zeros(3)) if dtype == torch.uint8 else normalisation(recipe)
        self._normalisation = upload(torch.from_numpy(np.concatenate(factors, dtype=np.float32)), device)
        self._groups, first_view = [], 0
        for views, size in recipe.view_groups():
            staged = torch.empty(views, self._batch, 3, size, size, dtype=torch.uint8, device=device)
            grey_sums = torch.zeros(views * self._batch, dtype=torch.int64, device=device)
            self._groups.append((staged, grey_sums, (self._batch, first_view, self._views, size)))
            first_view += views

    def add(self, pictures: NDArray[np.int64]) -> None:
        """(pictures, 4): the address of RGB pixels on the device, their row pitch, their shrink, and the batch row."""
        table = upload(torch.from_numpy(pictures), self._device)
        for staged, grey_sums, shape in self._groups:
            if len(staged):
                grid = len(pictures), len(staged), _tiles(staged)
                kernels.resize[grid](staged, grey_sums, self._plan, table, *shape)

    def finish(self) -> list[torch.Tensor]:
        outputs = []
        for staged, grey_sums, shape in self._groups:
            outputs.append(torch.empty_like(staged, dtype=self._dtype))
            if crops := len(grey_sums):
                blocks = math.ceil(staged.shape[-1] ** 2 / kernels.COLOUR_BLOCK.value)
                kernels.recolour[crops, blocks](staged, grey_sums, self._plan, *shape)
                kernels.finish[crops, 3, _tiles(staged)](outputs[-1], staged, self._normalisation, self._plan, *shape)
        return outputs


def _tiles(staged: torch.Tensor) -> int:
    return math.ceil(staged.shape[-1] / kernels.TILE.value) ** 2
