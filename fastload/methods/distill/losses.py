"""The student learns how similar the teacher finds things, not the teacher's features themselves.

Each term is KL(softmax(teacher's similarities / τ) ‖ softmax(student's similarities / τ)), as in SEED (Fang et al.,
2021, arXiv 2101.04731, eq. 4). Similarities are cosines, so one learning rate suits teachers of any scale.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_QUEUED_PER_STEP = 256  # They cross the link in fp32, and a frozen teacher's vectors never grow stale.


class Queue:
    """The teacher's vectors of earlier images, alike on all ranks however a batch is split.

    Rows of zeros are empty. Nodes that take local steps fill only their own images' rows, and a merge averages the
    queues. That changes a row's length but not its direction, so rows are normalised when they are used.
    """

    def __init__(self, length: int, width: int, global_batch: int, device: torch.device) -> None:
        self.vectors = torch.zeros(length, width, device=device)
        self._stride = math.ceil(global_batch / min(_MOST_QUEUED_PER_STEP, length))  # Every such slot is queued.
        self._per_step = math.ceil(global_batch / self._stride)

    def offer(self, vectors: Tensor, slots: range) -> Tensor:
        """A micro-batch's part of a step's new rows, flat. The parts of all micro-batches add up to them."""
        rows, first_row = vectors.new_zeros(self._per_step, vectors.shape[1]), math.ceil(slots.start / self._stride)
        own = vectors[first_row * self._stride - slots.start :: self._stride][: self._per_step - first_row]
        rows[first_row : first_row + len(own)] = own
        return rows.flatten()

    def take(self, offers: Tensor, step: int) -> None:
        start = step % (len(self.vectors) // self._per_step) * self._per_step
        self.vectors[start : start + self._per_step] = offers.view(self._per_step, -1).nan_to_num(0, 0, 0)


def between_images(students: Tensor, teachers: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """The loss on an image's similarities to the teacher's vector of it, and to the queue.

    Both arguments are (images, width).
    """
    others, is_empty = F.normalize(queue, dim=1), ~queue.any(1)

    def similarities(vectors: Tensor) -> Tensor:
        to_own = (vectors * teachers).sum(1, keepdim=True)
        return torch.cat([to_own, (vectors @ others.T).masked_fill(is_empty, -1e3)], 1)

    return _divergence(similarities(students), similarities(teachers), temperature)


def between_patches(students: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """The loss on each patch's similarities to all patches of its image.

    Both arguments are (images, rows, columns, width).
    """
    ours, theirs = (unit(features).flatten(1, 2) for features in (resized_like(students, teachers), teachers))
    return _divergence(ours @ ours.mT, theirs @ theirs.mT, temperature)


def unit(features: Tensor) -> Tensor:
    return F.normalize(features.float(), dim=-1)


def resized_like(features: Tensor, target: Tensor) -> Tensor:
    rows, columns = target.shape[1:3]
    if features.shape[1:3] == (rows, columns):
        return features
    as_images = features.float().permute(0, 3, 1, 2)
    return F.interpolate(as_images, (rows, columns), mode="bilinear").permute(0, 2, 3, 1)


def _divergence(students: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    ours, theirs = ((similarities / temperature).log_softmax(-1) for similarities in (students, teachers))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()
