"""A model of the step's time: what each way of joining nodes sends, and how much of that the backward pass hides."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fastload.training.settings import RunSettings

CHOICES = ("hybrid", "full", "none", "sync-every 8")
_BACKWARD_SHARE = 0.5  # of a micro-batch's time, while gradient buckets can be on their way
_BUCKETS = 8


class LinkSpeed(NamedTuple):
    latency_s: float  # of a tiny all-reduce
    bytes_per_s: float  # bus bandwidth: what a node sends each way
    cpu_s_per_byte: float = 0.0  # where sending takes the cores that also compute


class Step(NamedTuple):
    """Of one micro-batch on one rank, loading and the collectives inside the node included."""

    fixed_s: float
    per_image_s: float
    largest_micro_batch: int
    parameters: int  # These learn.
    itemsize: int
    units: int = 1  # Full sharding gathers the weights in this many parts.
    gathered_parameters: int = 0  # This counts fixed weights and an average's too.
    summed_bytes: tuple[int, ...] = ()  # These are the loss's own sums over the ranks.


class Prediction(NamedTuple):
    nodes: int
    choice: str
    images_per_s: float
    link_share: float  # of the step, spent waiting for the link
    fixed_share: float  # spent on work that does not shrink with a rank's part of the batch


@dataclass(frozen=True)
class ScalingModel:
    settings: RunSettings
    ranks_per_node: int
    on_gpus: bool
    step: Step
    link: LinkSpeed | None  # None if it was not measured: then it costs nothing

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
        gather = (nodes - 1) / nodes  # of the array's bytes cross a link in an all-gather; twice that in an all-reduce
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
        if choice == "none":  # one ring through every rank
            ranks = nodes * self.ranks_per_node
            summed *= (ranks - 1) / ranks / gather
        wire_s = summed / link.bytes_per_s + _BUCKETS * latency_s
        exposed_s = max(wire_s - _BACKWARD_SHARE * compute_s / micro_batches, wire_s / _BUCKETS)
        return small_s + max(exposed_s, summed * link.cpu_s_per_byte)
