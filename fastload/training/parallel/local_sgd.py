"""--sync-every: nodes take local steps, and now and then average what they have learnt."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastload.training.parallel.compression import Wait
from fastload.training.parallel.flat_layout import copy_back, joined
from fastload.training.parallel.replica_sum import SumAcrossNodes


class MergePlan(NamedTuple):
    """When the nodes merge. `done` counts the steps taken so far. By default, every step ends with equal weights."""

    period: int = 1
    overlap: int = 0  # A merge is sent this many steps before it is due.
    warmup_steps: int = 0  # During these, the period doubles from 1 in stages of equal length.
    total_steps: int | None = None
    further: tuple[int, ...] = ()  # A run with a time budget also merges after these steps.

    def is_merge(self, done: int) -> bool:
        return done % self._period_at(done) == 0 or done in (self.warmup_steps, self.total_steps, *self.further)

    def is_early_sending(self, done: int) -> bool:
        """The last merge is never sent early, so that the run ends with all that the nodes have learnt."""
        due = self.first_from(done)
        return done < due != self.total_steps and done == max(due - self.overlap, self.last_before(due) + 1)

    def is_time_to_send_flags(self, done: int) -> bool:
        """Stop flags are received at a merge, and are given as long as the merge itself to cross the link."""
        due = self.first_from(done + 1)
        return done == max(due - max(self.overlap, 1), self.last_before(due))

    def first_from(self, done: int) -> int:
        return next(filter(self.is_merge, range(done, done + 2 * self.period)))

    def last_before(self, done: int) -> int:
        return next(filter(self.is_merge, range(done - 1, done - 1 - 2 * self.period, -1)))

    def _period_at(self, done: int) -> int:
        if not 0 <= done < self.warmup_steps:
            return self.period
        stages = (self.period - 1).bit_length()
        return 2 ** (done * stages // self.warmup_steps)


class LocalSgd:
    """Only the weights' change since the last merge crosses the link, so that is what is compressed.

    An average is not sent: it stands still between merges and then follows the merged weights, alike on all nodes.
    This is local SGD (Stich, 2019, arXiv 1805.09767), with the run's optimiser in place of SGD.

    A merge that is sent early crosses the link during the steps that follow, as in Streaming DiLoCo (Douillard et al.,
    2025, arXiv 2501.18512). What a node learns in those steps stays its own until the next merge. It is kept apart,
    in `ahead`, until the next step begins, so that saving and evaluating see the same weights on all nodes.
    """

    def __init__(self, weights: Tensor, summing: SumAcrossNodes, overlaps: bool) -> None:
        self._weights, self._summing = weights, summing
        self.ahead = torch.zeros_like(weights) if overlaps else None
        self._anchor: Tensor | None = None  # These are the weights of the last merge.
        self._in_flight: tuple[Tensor, Wait] | None = None

    @torch.no_grad()
    def before_step(self) -> bool:
        """Returns whether it changed the weights."""
        if self._anchor is not None:
            return False
        self._anchor = self._weights.clone()
        if self.ahead is not None:
            self._weights += self.ahead
        return self.ahead is not None

    @torch.no_grad()
    def send(self, node_share: float) -> tuple[Tensor, Wait]:
        """A node's change counts by its share of the samples."""
        assert self._anchor is not None
        change = (self._weights - self._anchor).mul_(node_share * self._summing.nodes)
        if self.ahead is not None:
            torch.neg(self._weights, out=self.ahead)
        self._in_flight = change, self._summing.start_summing(change)
        return self._in_flight

    @torch.no_grad()
    def merge(self, state: list[Tensor], node_share: float) -> None:
        """Also averages those tensors of `state` that hold real numbers."""
        assert self._anchor is not None
        change, wait = self._in_flight or self.send(node_share)
        wait()
        if state := [tensor for tensor in state if tensor.is_floating_point()]:
            totals = joined(state) * node_share
            self._summing.sum_exactly(totals)
            copy_back(totals, state)
        if self.ahead is not None:
            self.ahead += self._weights
        torch.add(self._anchor, change, alpha=1 / self._summing.nodes, out=self._weights)
        self._anchor = self._in_flight = None
