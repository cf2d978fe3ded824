"""The running means and variances of BatchNorm, which each rank gathers from its own micro-batches."""

import torch
from torch import Tensor, nn

from fastload.training.parallel.flat_layout import copy_back, joined


class RunningStatistics:
    """They are averaged over the ranks after every step. So all hold the same ones, and any rank can save them."""

    def __init__(self, *models: nn.Module) -> None:
        buffers = (named for model in models for named in model.named_buffers())
        self.tensors = [buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]
        self._before: Tensor | None = None

    def before_step(self) -> None:
        if self.tensors:
            self._before = joined(self.tensors)

    def weighted(self, share: float) -> list[Tensor]:
        """What to sum over the ranks, if anything. This rank counts by its `share` of the samples."""
        return [joined(self.tensors) * share] if self.tensors else []

    def adopt(self, sums: Tensor) -> None:
        """A value that is not finite would spoil all later ones, so it gives way to the one before."""
        if self._before is not None:
            copy_back(torch.where(sums.isfinite(), sums.float(), self._before), self.tensors)

    def restore(self) -> None:
        if self._before is not None:
            copy_back(self._before, self.tensors)
