"""One batch on its way through the Triton kernels. Everything is queued on the current stream; nothing waits."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.augment.plan import ERASE, KINDS
from fastload.loader.gpu import kernels, steps
from fastload.loader.outputs.images import ImageOutput
from fastload.transfer import upload


class _View(NamedTuple):
    levels: torch.Tensor  # These are its crops in the making: (crops, batch, bands, height, width).
    layout: tuple[Any, ...]  # These are the last arguments of every kernel.


class Canvas:
    def __init__(self, output: ImageOutput, plan: NDArray[np.void], device: torch.device) -> None:
        self._output, self._device = output, device
        batch, crops_per_sample = plan.shape
        self._plan = upload(torch.from_numpy(plan.view(np.int32)), device)
        # Its rows are what `finish` takes as its normalisation, and then what `apply_steps` fills with.
        self._by_band = upload(torch.from_numpy(np.stack([output.scale, output.bias, output.mean_level])), device)
        self._noise = upload(output.noise, device) if ERASE in output.kinds else self._by_band
        self._format = output.bands, output.interleaved_bands
        self._views, first_crop = [], 0
        for group in output.groups:
            levels = torch.empty(output.shape(group, batch), dtype=output.canvas_dtype, device=device)
            self._views.append(_View(levels, (batch, first_crop, crops_per_sample, output.steps, *group[1:])))
            first_crop += group.crops

    def add(self, addresses: NDArray[Any], sides: NDArray[Any], shrinks: NDArray[Any], rows: NDArray[Any]) -> None:
        """Resizes decoded pictures on the device into their crops.

        `sides` has the widths and the heights as decoded, and `rows` each picture's row in the batch.
        """
        table = upload(torch.from_numpy(np.stack([addresses, *sides, shrinks, rows], 1)), self._device)
        programs = len(rows) * self._output.bands // self._output.interleaved_bands
        for levels, layout in (view for view in self._views if len(view.levels)):
            tiles = math.prod(math.ceil(side / kernels.TILE.value) for side in levels.shape[-2:])
            kernels.resize[programs, len(levels), tiles](levels, self._plan, table, *self._format, *layout)

    def finish(self) -> list[torch.Tensor]:
        output, results = self._output, []
        kinds, erases = tuple(kind in output.kinds - {ERASE} for kind in range(KINDS)), ERASE in output.kinds
        for levels, layout in self._views:
            results.append(torch.empty_like(levels, dtype=output.delivered_dtype))
            crops, pixels = math.prod(levels.shape[:2]), math.prod(levels.shape[-2:])
            if crops and any(kinds):
                spares = levels.new_empty(crops, output.interleaved_bands * max(pixels, 256))
                arguments = levels, spares, self._plan, self._by_band[2], kinds, *self._format, *layout
                steps.apply_steps[(crops,)](*arguments, num_warps=steps.WARPS)
            if crops:
                grid = crops, output.bands, math.ceil(pixels / kernels.FINISH_BLOCK.value)
                kernels.finish[grid](results[-1], levels, self._by_band, self._noise, self._plan, erases, *layout)
        return results
