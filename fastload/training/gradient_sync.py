"""Summing gradient shards across replicas: once per optimiser step, compressed, and during the backward pass.

FSDP's own replication cannot keep fp32 inside the node while it sends bf16 between nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastload.training.sharding import local

# About eight buckets: few enough for a link's latency, and only the last cannot overlap with the backward pass.
_BUCKETS, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 8, 1 << 16, 1 << 25


@dataclass
class _Bucket:
    parameters: list[nn.Parameter] = field(default_factory=list)
    waiting_for: int = 0
    buffer: Tensor | None = None
    work: Any = None


class GradientSync:
    def __init__(self, parameters: Sequence[nn.Parameter], group: Any, wire: torch.dtype) -> None:
        """`parameters` come in the order in which their gradients become ready."""
        self._group, self._wire = group, wire
        self._armed, self._sent = False, 0
        enough = min(max(sum(p.numel() for p in parameters) // _BUCKETS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
        self._buckets = [_Bucket()]
        for parameter in parameters:
            if sum(p.numel() for p in self._buckets[-1].parameters) >= enough:
                self._buckets.append(_Bucket())
            self._buckets[-1].parameters.append(parameter)
            # FSDP2 calls this hook when the parameter's shard has been reduced inside the node.
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, self._buckets[-1]))

    def arm(self) -> None:
        """The next backward pass is the step's last."""
        self._armed, self._sent = True, 0
        for bucket in self._buckets:
            bucket.waiting_for = len(bucket.parameters)

    @torch.no_grad()
    def finish(self) -> None:
        self._armed = False
        for bucket in self._buckets[self._sent :]:
            self._send(bucket)
        for bucket in self._buckets:
            assert bucket.buffer is not None
            bucket.work.wait()
            grads = _grads(bucket)
            for grad, total in zip(grads, bucket.buffer.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(total.view_as(grad))

    def _on_gradient(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.waiting_for -= 1
        # Always in the same order, since collectives are matched by their order.
        while self._armed and self._sent < len(self._buckets) and self._buckets[self._sent].waiting_for == 0:
            self._send(self._buckets[self._sent])
            self._sent += 1

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        grads = [grad.flatten() for grad in _grads(bucket)]
        if bucket.buffer is None:
            bucket.buffer = grads[0].new_empty(sum(map(len, grads)), dtype=self._wire)
        torch.cat(grads, out=bucket.buffer)
        bucket.work = dist.all_reduce(bucket.buffer, group=self._group, async_op=True)


def _grads(bucket: _Bucket) -> list[Tensor]:
    return [local(parameter.grad) for parameter in bucket.parameters if parameter.grad is not None]
