"""--sync-every: nodes take local AdamW steps, and now and then average what they have learnt."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.training.running_statistics import copy_back, joined


class Merger:
    """Only the weights' change since the last merge crosses the link, so bf16 rounds the change and not the weights.

    An average is not sent: it stands still between merges and then follows the merged weights, alike on all nodes.
    This is local SGD (Stich, 2019, arXiv 1805.09767) with AdamW in place of SGD.
    """

    def __init__(self, weights: Tensor, group: Any, wire: torch.dtype) -> None:
        self._weights, self._group, self._wire = weights, group, wire
        self._anchor: Tensor | None = None

    @torch.no_grad()
    def before_step(self) -> None:
        if self._anchor is None:
            self._anchor = self._weights.clone()

    @torch.no_grad()
    def merge(self, state: list[Tensor]) -> None:
        """Also averages those tensors of `state` that hold real numbers."""
        assert self._anchor is not None
        change, nodes = (self._weights - self._anchor).to(self._wire), self._group.size()
        summing = dist.all_reduce(change, group=self._group, async_op=True)
        if state := [tensor for tensor in state if tensor.is_floating_point()]:
            totals = joined(state)
            dist.all_reduce(totals, group=self._group)
            copy_back(totals / nodes, state)
        assert summing is not None
        summing.wait()
        torch.add(self._anchor, change, alpha=1 / nodes, out=self._weights)
        self._anchor = None
