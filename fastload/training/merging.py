"""--sync-every: nodes take local AdamW steps, and now and then average what they have learnt."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Merger:
    """Only the student's change since the last merge crosses the link, so bf16 rounds the change and not the weights.

    The teacher is not sent: it stands still between merges and then follows the merged student, alike on all nodes.
    """

    def __init__(self, weights: Tensor, group: Any, wire: torch.dtype) -> None:
        self._weights, self._group, self._wire = weights, group, wire
        self._anchor: Tensor | None = None

    @torch.no_grad()
    def before_step(self) -> None:
        if self._anchor is None:
            self._anchor = self._weights.clone()

    @torch.no_grad()
    def merge(self, centres: list[Tensor]) -> None:
        assert self._anchor is not None
        change = (self._weights - self._anchor).to(self._wire)
        flat_centres, nodes = torch.cat(centres), self._group.size()
        summing = [dist.all_reduce(tensor, group=self._group, async_op=True) for tensor in (change, flat_centres)]
        for work in filter(None, summing):
            work.wait()
        for centre, total in zip(centres, flat_centres.split(list(map(len, centres))), strict=True):
            centre.copy_(total / nodes)
        torch.add(self._anchor, change, alpha=1 / nodes, out=self._weights)
        self._anchor = None
