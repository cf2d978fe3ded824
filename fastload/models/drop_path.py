"""Drop path (Huang et al., 2016, arXiv 1603.09382) that saves the work: a branch runs on a fixed number of crops."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastload.transfer import upload

# Each pair is the (crops, tokens per crop) of one run of rows in a packed (rows, width) tensor.
Groups = tuple[tuple[int, int], ...]


class Subset(NamedTuple):
    """The crops that one residual branch runs on."""

    rows: Tensor  # The shape is (kept rows,). Each entry is that row's index among all rows.
    # The shape is (all rows,). Each entry is that row's index among the kept rows, or 0 if it is dropped.
    places: Tensor
    is_dropped: Tensor  # (all rows,)
    scale: Tensor  # The shape is (kept rows, 1). Each entry is all crops ÷ kept crops in that row's group.
    groups: Groups  # These describe only the kept rows.

    def take(self, x: Tensor) -> Tensor:
        return _Take.apply(x, self.rows, self.places, self.is_dropped)

    def spread(self, branch: Tensor) -> Tensor:
        """The branch's rows, rescaled and back in their places, with zeros for the dropped crops."""
        return _Spread.apply((branch * self.scale).to(branch.dtype), self.rows, self.places, self.is_dropped)

    def scale_of(self, rows: Tensor) -> Tensor:
        """What the branch is multiplied by in these of all rows: 0 where it is dropped."""
        return _spread(self.scale, self.places[rows], self.is_dropped[rows])


def _spread(values: Tensor, places: Tensor, is_dropped: Tensor) -> Tensor:
    return values.index_select(0, places).masked_fill_(is_dropped[:, None], 0)


# Taking and spreading are each other's gradient, and both only gather. Autograd's own gradient of a gather is a
# scatter with atomic additions, which is slower on a GPU and cannot be fused with the operations around it.
class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor, is_dropped: Tensor) -> Tensor:
        ctx.save_for_backward(places, is_dropped)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _spread(grad, *ctx.saved_tensors), None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, branch: Tensor, rows: Tensor, places: Tensor, is_dropped: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _spread(branch, places, is_dropped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None, None


def draw_subsets(
    groups: Groups, is_real: Sequence[NDArray[np.bool_]], rate: float, branches: int, seed: int, device: torch.device
) -> list[Subset]:
    """A subset for each branch, drawn separately within each group.

    `is_real` tells each group's crops from padding. The draw is among the real crops alone, so padding changes
    nothing, and crops of the padding fill the subset up to its fixed size.
    """
    generator = torch.Generator().manual_seed(seed)
    kept_groups = tuple((_kept_count(crops, rate), tokens) for crops, tokens in groups)
    chosen, scales, first_crop = [], [], 0
    for flags, (size, _) in zip(is_real, kept_groups, strict=True):
        real, padding = np.flatnonzero(flags), np.flatnonzero(~flags)
        count = _kept_count(len(real), rate)
        picks = torch.rand(branches, len(real), generator=generator, device="cpu").argsort()[:, :count].numpy()
        chosen.append(first_crop + np.hstack([real[picks], np.tile(padding[: size - count], (branches, 1))]))
        scales.append(len(real) / count)
        first_crop += len(flags)

    # The host works with the first row of each crop, and the device expands that to all rows.
    kept_crops, everything = np.hstack(chosen), _layout(groups, device)
    kept = _layout(kept_groups, device)
    first_places = np.full((branches, first_crop), -max(tokens for _, tokens in groups))
    np.put_along_axis(first_places, kept_crops, kept.first_rows, axis=1)
    rows, places = kept.expand(everything.first_rows[kept_crops]), everything.expand(first_places)
    is_dropped = places < 0
    tables = rows[:, : kept.rows], places.clamp_(min=0)[:, : everything.rows], is_dropped[:, : everything.rows]
    scale = _row_scales(kept_groups, tuple(scales), device)
    return [
        Subset(rows, places, is_dropped, scale, kept_groups) for rows, places, is_dropped in zip(*tables, strict=True)
    ]


def _kept_count(crops: int, rate: float) -> int:
    return max(int(crops * (1 - rate)), 1)


class _Layout(NamedTuple):
    """Which crop and token each row of a packed tensor holds."""

    rows: int
    first_rows: NDArray[np.int64]  # Each crop starts at this row.
    crop_of_row: Tensor
    token_of_row: Tensor

    def expand(self, firsts: NDArray[np.int64]) -> Tensor:
        """(branches, crops) → (branches, rows and a few more): each crop's number, counting up over its tokens."""
        table = upload(torch.from_numpy(firsts), self.crop_of_row.device)
        return table.index_select(1, self.crop_of_row).add_(self.token_of_row)


@functools.lru_cache(maxsize=8)
def _layout(groups: Groups, device: torch.device) -> _Layout:
    lengths = np.repeat([tokens for _, tokens in groups], [crops for crops, _ in groups])
    first_rows, crop_of_row = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths)), lengths)
    token_of_row = np.arange(len(crop_of_row)) - first_rows[crop_of_row]
    # The extra columns start each branch's table at a multiple of 16 bytes. Compiled code copies inputs that do not.
    columns = (np.pad(column, (0, -len(column) % 16)) for column in (crop_of_row, token_of_row))
    return _Layout(len(crop_of_row), first_rows, *(upload(torch.from_numpy(column), device) for column in columns))


@functools.lru_cache(maxsize=8)
def _row_scales(groups: Groups, scales: tuple[float, ...], device: torch.device) -> Tensor:
    column = np.repeat(np.array(scales, np.float32), [crops * tokens for crops, tokens in groups])
    return upload(torch.from_numpy(column[:, None]), device)
