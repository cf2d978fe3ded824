"""Collecting a step's gradients in one fp32 vector, and summing it across replicas during the backward pass.

FSDP's own replication cannot keep fp32 inside the node while it sends bf16 between nodes.
"""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastload.training.sharding import ShardedNetwork, local

# About eight buckets: few enough for a link's latency, and only the last cannot overlap with the backward pass.
_BUCKETS, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 8, 1 << 16, 1 << 25


@dataclass
class _Bucket:
    start: int  # in the vector
    stop: int
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    waiting_for: int = 0  # gradients of the present backward pass
    has_values: bool = False  # from an earlier micro-batch of this step


class Gradients:
    def __init__(self, student: ShardedNetwork, replicas: Any, wire: torch.dtype) -> None:
        """`replicas` is the group to sum over, or None. The values cross to them in the precision `wire`."""
        self._student, self._replicas, self._wire = student, replicas, wire
        self._flat: Tensor | None = None
        self._is_last_pass = False
        self._transfers: list[tuple[Tensor, Any]] = []  # of the first buckets: the values sent, and the all-reduce
        enough = min(max(student.layout.size // _BUCKETS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
        self._buckets: list[_Bucket] = []
        for name, span in student.layout.spans.items():
            if not self._buckets or (span.stop > span.start and self._starts_bucket(span.start, enough)):
                self._buckets.append(_Bucket(span.start, span.stop))
            bucket, parameter = self._buckets[-1], student.parameters[name]
            bucket.stop, bucket.parameters[name] = span.stop, parameter
            # FSDP2 calls this hook when the parameter's shard has been reduced inside the node. It refers back weakly,
            # since a cycle through a tensor's hooks is never collected, and would keep the whole model in memory.
            hook = partial(Gradients._on_gradient, weakref.proxy(self), len(self._buckets) - 1)
            parameter.register_post_accumulate_grad_hook(hook)

    def expect_backward(self, is_last: bool) -> None:
        if self._flat is None:
            self._flat = torch.empty_like(self._student.master)
        self._is_last_pass = is_last
        for bucket in self._buckets:
            bucket.waiting_for = len(bucket.parameters)

    @torch.no_grad()
    def finish(self) -> Tensor:
        """The step's gradient, in the layout of the student's master weights."""
        for bucket in self._buckets:
            if bucket.waiting_for:  # one of its parameters took no part in the loss
                self._collect(bucket)
        if self._student.first_whole:  # FSDP has averaged the shards' gradients, but not those of the whole tensors
            of_whole = self._part(self._buckets[-1])
            dist.all_reduce(of_whole, group=self._student.topology.shard_group)
            of_whole /= self._student.topology.shards
            self._send_complete(self._buckets)
        for bucket, (values, transfer) in zip(self._buckets, self._transfers, strict=False):
            transfer.wait()
            self._part(bucket).copy_(values)
        for bucket in self._buckets:
            bucket.has_values = False
        flat, self._flat, self._transfers = self._flat, None, []
        assert flat is not None
        return flat

    def _starts_bucket(self, start: int, enough: int) -> bool:
        """Beside shards, the tensors that are whole on every rank form the last bucket."""
        if 0 < self._student.first_whole <= start:
            return start == self._student.first_whole
        return start - self._buckets[-1].start >= enough

    def _on_gradient(self, bucket_number: int, _: Tensor) -> None:
        bucket = self._buckets[bucket_number]
        bucket.waiting_for -= 1
        if bucket.waiting_for == 0:
            self._collect(bucket)

    @torch.no_grad()
    def _collect(self, bucket: _Bucket) -> None:
        grads = {}
        for name, parameter in bucket.parameters.items():
            grads[name] = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
            parameter.grad = None
        pieces, part = self._student.layout.pieces(grads), self._part(bucket)
        if bucket.has_values:
            part += torch.cat(pieces)
        elif pieces[0].dtype == part.dtype:
            torch.cat(pieces, out=part)
        else:  # a cat that converts would launch a kernel for each piece
            part.copy_(torch.cat(pieces))
        bucket.has_values, bucket.waiting_for = True, 0
        if self._is_last_pass:
            self._send_complete(self._buckets[:-1] if self._student.first_whole else self._buckets)

    def _send_complete(self, buckets: list[_Bucket]) -> None:
        """Always in the same order, since collectives are matched by their order."""
        for bucket in buckets[len(self._transfers) :]:
            if bucket.waiting_for or self._replicas is None:
                return
            values = self._part(bucket).to(self._wire)
            self._transfers.append((values, dist.all_reduce(values, group=self._replicas, async_op=True)))

    def _part(self, bucket: _Bucket) -> Tensor:
        assert self._flat is not None
        return self._flat[bucket.start : bucket.stop]
