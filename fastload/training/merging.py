"""--sync-every: nodes take local AdamW steps, and now and then average what they have learnt."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastload.training.sharding import local


class Merger:
    """Only the student's change since the last merge crosses the link, so bf16 rounds the change and not the weights.

    The teacher is not sent: it stands still between merges and then follows the merged student, alike on all nodes.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], group: Any, wire: torch.dtype, momentum: float) -> None:
        self._parameters, self._group, self._wire, self._momentum = parameters, group, wire, momentum
        self._anchor: Tensor | None = None
        self.velocity: dict[str, Tensor] = {}  # DiLoCo's outer Nesterov momentum
        if momentum:
            self.velocity = {name: torch.zeros_like(local(p.detach())) for name, p in parameters.items()}

    @torch.no_grad()
    def before_step(self) -> None:
        if self._anchor is None:
            self._anchor = self._flat()

    @torch.no_grad()
    def merge(self, centres: list[Tensor]) -> None:
        assert self._anchor is not None
        change, flat_centres, nodes = (
            (self._flat() - self._anchor).to(self._wire),
            torch.cat(centres),
            self._group.size(),
        )
        summing = [dist.all_reduce(tensor, group=self._group, async_op=True) for tensor in (change, flat_centres)]
        for work in filter(None, summing):
            work.wait()
        for centre, total in zip(centres, flat_centres.split(list(map(len, centres))), strict=True):
            centre.copy_(total / nodes)
        shards = {name: local(parameter) for name, parameter in self._parameters.items()}
        sizes = [shard.numel() for shard in shards.values()]
        for (name, shard), anchor, total in zip(
            shards.items(), self._anchor.split(sizes), change.split(sizes), strict=True
        ):
            step = total.view_as(shard).float() / nodes
            if self._momentum:  # scaled so that a steady change is taken at its own size
                self.velocity[name].lerp_(step, 1 - self._momentum)
                step = step.lerp(self.velocity[name], self._momentum) / (1 - self._momentum) * 0.7
            shard.copy_(anchor.view_as(shard) + step)
        self._anchor = None

    def _flat(self) -> Tensor:
        return torch.cat([local(parameter).flatten() for parameter in self._parameters.values()])
