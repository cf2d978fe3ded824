"""iBOT's block masks (Bao et al., 2022, arXiv 2106.08254, algorithm 1).

They are drawn for the global batch, so that they do not depend on how it is split.
Images come in random order, so it does not matter which slot gets which pair of masks. They are dealt so that any
run of slots has close to the average number of masked patches, which bounds the padding that keeps shapes fixed.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from fastload.jit import entry_point, kernel
from fastload.loader.augment.views import sides_of
from fastload.randomness import below, branch, derive_key, permuted, uniform
from fastload.settings import Settings, Share, ShareRange
from fastload.transfer import upload

Grid = int | tuple[int, int]  # These are the patches along each side of a crop, or its rows and columns.


class MaskSettings(Settings):
    probability: Share = 0.5  # This share of the global crops is masked.
    ratio: ShareRange = (0.1, 0.5)  # The masked share of a crop's patches lies in this range.


class Masks(NamedTuple):
    cells: Tensor  # These booleans have the shape (2 × batch, patches), with all first views before all second views.
    patches: Tensor  # These are the flat indices of the masked cells, padded with 0.
    weights: Tensor  # Each is 1 ÷ the number of masked cells in its crop, or 0 for padding.

    @classmethod
    def empty(cls, device: torch.device) -> "Masks":
        """For a backbone without tokens. The patch loss is then a sum over no rows."""
        return cls(*(torch.empty(0, dtype=kind, device=device) for kind in (torch.bool, torch.int64, torch.float32)))

    @classmethod
    def pack(cls, cells: Tensor, capacity: int, device: torch.device) -> "Masks":
        """Packs masks of the shape (2, batch, patches), which are on the CPU."""
        cells = cells.flatten(0, 1)
        [masked] = cells.numpy().ravel().nonzero()
        patches, weights = np.zeros(capacity, np.int64), np.zeros(capacity, np.float32)
        patches[: len(masked)] = masked
        weights[: len(masked)] = 1 / cells.numpy().sum(1)[masked // cells.shape[1]]
        return cls(*(upload(torch.as_tensor(part), device) for part in (cells, patches, weights)))


def capacity(settings: MaskSettings, grid: Grid, global_batch: int, slots: int) -> int:
    """No run of `slots` images has more masked patches than this."""
    masks, (low, high) = int(2 * global_batch * settings.probability), settings.ratio
    cells = math.prod(sides_of(grid))
    most_in_all = cells * (masks * (low + high) + (high - low)) / 2
    most = min(most_in_all * slots / global_batch + 2 * cells * high, most_in_all, 2 * slots * cells * high)
    return 8 * (math.ceil(most) // 8 + 1)


def draw_masks(settings: MaskSettings, grid: Grid, seed: int, step: int, global_batch: int, slots: range) -> Tensor:
    """(2, slots, rows × columns) bool."""
    cells = np.zeros((2, len(slots), *sides_of(grid)), np.bool_)
    targets, dealt = np.zeros((global_batch, 2), np.int64), np.zeros(slots.stop, np.int64)
    count = int(2 * global_batch * settings.probability)
    _draw_masks(cells, targets, dealt, derive_key(seed, "masks", step), count, *settings.ratio)
    return torch.from_numpy(cells).flatten(2)


@entry_point(
    (numba.boolean[:, :, :, ::1], numba.int64[:, ::1], numba.int64[::1], *[numba.int64] * 2, *[numba.float64] * 2)
)
def _draw_masks(cells: Any, targets: Any, dealt: Any, key: int, count: int, low: float, high: float) -> None:
    pairs, patches, total = len(targets), cells.shape[2] * cells.shape[3], 0
    for mask in range(count):
        ratio = low + (high - low) * (mask + uniform(branch(key, 0), mask, 0.0, 1.0)) / count
        crop = permuted(branch(key, 1), mask, 2 * pairs)
        targets[crop // 2, crop % 2] = int(patches * ratio)
        total += int(patches * ratio)
    # A slot gets a heavily masked pair while the running sum is behind the average, and a light one otherwise. A pair
    # of the needed kind is always left.
    heavy = light = running = 0
    for slot in range(len(dealt)):
        if running * pairs <= total * slot:
            while heavy < pairs and (targets[heavy, 0] + targets[heavy, 1]) * pairs < total:
                heavy += 1
            dealt[slot], heavy = heavy, heavy + 1
        else:
            while light < pairs and (targets[light, 0] + targets[light, 1]) * pairs >= total:
                light += 1
            dealt[slot], light = light, light + 1
        running += targets[dealt[slot], 0] + targets[dealt[slot], 1]
    for row in range(cells.shape[1]):
        pair = dealt[len(dealt) - cells.shape[1] + row]
        for view in range(2):
            _fill(cells[view, row], targets[pair, view], branch(key, 2 + 2 * pair + view))


@kernel
def _fill(mask: Any, wanted: int, key: int) -> None:
    (rows, columns), draw, rejections = mask.shape, 0, 0
    while wanted > 0 and rejections < 10:
        room = wanted if wanted < rows // 2 * columns else rows // 2 * columns
        area = uniform(key, draw, 4.0, float(room))
        ratio = math.exp(uniform(key, draw + 1, math.log(0.3), -math.log(0.3)))
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        draw, rejections = draw + 4, rejections + 1
        if height >= rows or width >= columns:
            continue
        top, left = below(key, draw - 2, rows - height + 1), below(key, draw - 1, columns - width + 1)
        new = 0
        for cell in range(height * width):
            new += not mask[top + cell // width, left + cell % width]
        if 0 < new <= room:
            for cell in range(height * width):
                mask[top + cell // width, left + cell % width] = True
            wanted, rejections = wanted - new, 0
