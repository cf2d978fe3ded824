"""Telling whether two ranks, or two starts of a run, hold the same weights."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightsChecksum(NamedTuple):
    """Sums over all weights. A checksum would be too strict, since CPUs round their random numbers differently."""

    total: float = 0.0
    magnitude: float = 0.0

    def plus(self, tensor: Tensor) -> "WeightsChecksum":
        total, magnitude = (float(values.sum(dtype=torch.float64)) for values in (tensor, tensor.abs()))
        return WeightsChecksum(self.total + total, self.magnitude + magnitude)

    def matches(self, other: "WeightsChecksum") -> bool:
        return all(abs(ours - theirs) <= 1e-7 * self.magnitude for ours, theirs in zip(self, other, strict=True))
