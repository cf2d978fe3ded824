"""One batch on its way through the Triton kernels. Everything is queued on the current stream; nothing waits."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.augment.plan import ERASE, KINDS
from fastload.loader.band_layer import BandLayer
from fastload.loader.gpu import bands, kernels, steps
from fastload.loader.layers import PictureLayer
from fastload.transfer import upload


class _View(NamedTuple):
    staged: torch.Tensor  # These are its crops in the making: (crops, batch, bands, height, width).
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
            staged = torch.empty(layer.shape(group, batch), dtype=layer.staged_dtype, device=device)
            self._views.append(_View(staged, (batch, first_crop, crops_per_sample, layer.steps, *group[1:])))
            first_crop += group.crops

    def add(self, addresses: NDArray[Any], widths: NDArray[Any], samples: NDArray[np.void], rows: NDArray[Any]) -> None:
        """Resizes decoded pictures on the device into their crops.

        Each comes with its width as decoded and its row in the batch.
        """
        has_bands = isinstance(self._layer, BandLayer)
        shapes = (widths, samples["height"]) if has_bands else (3 * widths, samples["shrink"])
        table = upload(torch.from_numpy(np.stack([addresses, *shapes, rows], 1)), self._device)
        for staged, layout in (view for view in self._views if len(view.staged)):
            tiles, count = (
                math.prod(math.ceil(side / kernels.TILE.value) for side in staged.shape[-2:]),
                staged.shape[2],
            )
            if has_bands:
                bands.resize[len(rows) * count, len(staged), tiles](staged, self._plan, table, count, *layout)
            else:
                kernels.resize[len(rows), len(staged), tiles](staged, self._plan, table, *layout)

    def finish(self) -> list[torch.Tensor]:
        layer, outputs = self._layer, []
        for staged, layout in self._views:
            outputs.append(torch.empty_like(staged, dtype=layer.delivered_dtype))
            crops, pixels = math.prod(staged.shape[:2]), math.prod(staged.shape[-2:])
            if crops and layer.kinds - {ERASE}:
                self._apply_steps(staged, crops, pixels, layout)
            if crops:
                grid, erases = (crops, layer.bands, math.ceil(pixels / kernels.BLOCK.value)), ERASE in layer.kinds
                kernels.finish[grid](outputs[-1], staged, self._normalisation, self._noise, self._plan, erases, *layout)
        return outputs

    def _apply_steps(self, staged: torch.Tensor, crops: int, pixels: int, layout: tuple[Any, ...]) -> None:
        layer, kinds = self._layer, tuple(kind in self._layer.kinds - {ERASE} for kind in range(KINDS))
        if isinstance(layer, BandLayer):
            means = upload(torch.from_numpy(layer.table["mean"].copy()), self._device)
            arguments = staged, staged.new_empty(crops, pixels), self._plan, means, kinds, layer.bands, *layout
            bands.apply_steps[(crops,)](*arguments, num_warps=steps.WARPS)
        else:
            spare = staged.new_empty(crops, 3 * max(pixels, 256))
            steps.apply_steps[(crops,)](staged, spare, self._plan, kinds, *layout, num_warps=steps.WARPS)
