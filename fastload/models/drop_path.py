"""Drop path (Huang et al., 2016, arXiv 1603.09382) that saves the work: a branch runs on a fixed number of crops."""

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
    rows = values.index_select(0, places)
    # Filling in place saves the eager step a tensor. A compiled block is checkpointed, which forbids it.
    return (rows.masked_fill if torch.compiler.is_compiling() else rows.masked_fill_)(is_dropped[:, None], 0)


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


class KeptCrops(NamedTuple):
    """A draw of the crops that each branch runs on. The host works with crops, and the device expands them to rows."""

    first_rows: Tensor  # The shape is (branches, kept crops). Each entry is that crop's first row among all rows.
    # The shape is (branches, all crops). Each entry is that crop's first row among the kept rows. For a dropped crop
    # it is so far below 0 that its last row is too.
    first_places: Tensor
    groups: Groups  # These describe only the kept crops.
    scales: tuple[float, ...]  # Each is all crops ÷ kept crops in that group.

    def subsets(self, all_groups: Groups) -> list[Subset]:
        """One for each branch. Nothing is uploaded or cached here, so that a CUDA graph can hold it."""
        rows, places = _expanded(self.first_rows, self.groups), _expanded(self.first_places, all_groups)
        is_dropped = places < 0
        places.clamp_(min=0)
        lengths = [crops * tokens for crops, tokens in self.groups]
        parts = zip(lengths, self.scales, strict=True)
        scale = torch.cat([rows.new_full((length, 1), value, dtype=torch.float32) for length, value in parts])
        kept, total = sum(lengths), sum(crops * tokens for crops, tokens in all_groups)
        tables = zip(rows[:, :kept], places[:, :total], is_dropped[:, :total], strict=True)
        return [Subset(*table, scale, self.groups) for table in tables]


def draw_kept_crops(
    groups: Groups, is_real: Sequence[NDArray[np.bool_]], rate: float, branches: int, seed: int, device: torch.device
) -> KeptCrops:
    """Draws separately within each group.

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

    kept_crops = np.hstack(chosen)
    first_places = np.full((branches, first_crop), -max(tokens for _, tokens in groups))
    np.put_along_axis(first_places, kept_crops, _first_rows(kept_groups), axis=1)
    rows, places = (torch.from_numpy(table) for table in (_first_rows(groups)[kept_crops], first_places))
    return KeptCrops(upload(rows, device), upload(places, device), kept_groups, tuple(scales))


def _kept_count(crops: int, rate: float) -> int:
    return max(int(crops * (1 - rate)), 1)


def _first_rows(groups: Groups) -> NDArray[np.int64]:
    lengths = np.repeat([tokens for _, tokens in groups], [crops for crops, _ in groups])
    return np.cumsum(lengths) - lengths


def _expanded(firsts: Tensor, groups: Groups) -> Tensor:
    """(branches, crops) → (branches, rows and a few more): each crop's number, counting up over its tokens."""
    by_group = zip(firsts.split([crops for crops, _ in groups], 1), groups, strict=True)
    parts = [(part[..., None] + torch.arange(tokens, device=part.device)).flatten(1) for part, (_, tokens) in by_group]
    # The extra columns start each branch's table at a multiple of 16 bytes. Compiled code copies inputs that do not.
    extra = -sum(part.shape[1] for part in parts) % 16
    return torch.cat([*parts, firsts.new_zeros(len(firsts), extra)], 1)
