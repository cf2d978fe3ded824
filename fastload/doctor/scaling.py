"""A model of the step's time: what each way of joining nodes sends, and how much of that the backward pass hides."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fastload.training.settings import RunSettings

CHOICES = ("hybrid", "full", "none", "sync-every 8")
_BACKWARD_SHARE = 0.5  # Gradient buckets can be sent during this share of a micro-batch's time.
_BUCKETS = 8


class LinkSpeed(NamedTuple):
    latency_s: float  # A tiny all-reduce takes this long.
    bytes_per_s: float  # This is the bus bandwidth, which is what a node sends in each direction.
    cpu_s_per_byte: float = 0.0  # It is above 0 where sending uses the cores that also compute.


class Step(NamedTuple):
    """Of one micro-batch on one rank, loading and the collectives inside the node included."""

    fixed_s: float
    per_image_s: float
    largest_micro_batch: int
    parameters: int  # This counts only the parameters that are trained.
    itemsize: int
    units: int = 1  # Full sharding gathers the weights in this many parts.
    gathered_parameters: int = 0  # This also counts frozen weights and those of a moving average.
    summed_bytes: tuple[int, ...] = ()  # These are the sizes of the tensors that the loss itself sums over the ranks.


class Prediction(NamedTuple):
    nodes: int
    choice: str
    images_per_s: float
    link_share: float  # This share of the step is spent waiting for the link.
    fixed_share: float  # This share is spent on work that does not shrink with a rank's part of the batch.


@dataclass(frozen=True)
class ScalingModel:
    settings: RunSettings
    ranks_per_node: int
    on_gpus: bool
    step: Step
    link: LinkSpeed | None  # It is None if the link was not measured, and the link then counts as free.

    def predict(self, nodes: int, choice: str) -> Prediction:
        step, batch = self.step, self.settings.batch_size
        images = math.ceil(batch / (nodes * self.ranks_per_node))
        micro_batches = math.ceil(images / step.largest_micro_batch)
        compute_s = micro_batches * step.fixed_s + images * step.per_image_s
        link_s = self._link_s(self.link, nodes, choice, compute_s, micro_batches) if self.link and nodes > 1 else 0.0
        total_s = compute_s + link_s
        return Prediction(nodes, choice, batch / total_s, link_s / total_s, micro_batches * step.fixed_s / total_s)

    def _link_s(self, link: LinkSpeed, nodes: int, choice: str, compute_s: float, micro_batches: int) -> float:
        settings, parameters = self.settings, self.step.parameters
        # This share of an array's bytes crosses a link in an all-gather, and twice as much in an all-reduce.
        gather = (nodes - 1) / nodes
        latency_s = link.latency_s * math.log2(nodes)
        summed = 2 * gather * parameters * (2 if settings.compute.wire == "bf16" else 4)
        if choice == "sync-every 8":
            return (summed / link.bytes_per_s + 2 * latency_s) / 8
        sums_s = sum(latency_s + 2 * gather * size / link.bytes_per_s for size in self.step.summed_bytes)
        small_s = latency_s + micro_batches * sums_s
        if choice == "full":  # Weights are gathered, and gradients are scattered in fp32. gloo sends those twice.
            scattered = parameters * (4 if self.on_gpus else 8)
            sent = micro_batches * gather * (self.step.gathered_parameters * self.step.itemsize + scattered)
            wire_s = sent / link.bytes_per_s + 3 * micro_batches * self.step.units * latency_s
            return small_s + (max(wire_s - 0.8 * compute_s, wire_s / _BUCKETS) if self.on_gpus else wire_s)
        if choice == "none":  # Without sharding, one ring runs through every rank.
            ranks = nodes * self.ranks_per_node
            summed *= (ranks - 1) / ranks / gather
        wire_s = summed / link.bytes_per_s + _BUCKETS * latency_s
        exposed_s = max(wire_s - _BACKWARD_SHARE * compute_s / micro_batches, wire_s / _BUCKETS)
        return small_s + max(exposed_s, summed * link.cpu_s_per_byte)
