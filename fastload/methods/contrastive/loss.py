"""InfoNCE (Chen et al., 2020, arXiv 2002.05709, eq. 1), for any number of crops, among the images of all ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Terms(NamedTuple):
    """Each is a sum over this rank's images, of the mean over an image's crops."""

    loss: Tensor
    matched: Tensor  # This counts the crops whose nearest crop is of the same image.


def info_nce(
    vectors: Tensor, slots: range, global_batch: int, temperature: float, sum_over_ranks: Callable[[Tensor], object]
) -> Terms:
    """`vectors` is (images, crops, width), for the images at these `slots` of the global batch.

    The loss's gradient is that of all ranks' losses together, since a crop is also a negative for the others' crops.
    """
    own = F.normalize(vectors.float(), dim=-1)
    with torch.no_grad():
        crops, rows = own.shape[1], own.flatten(0, 1)
        # Slots that belong to other micro-batches stay at zero.
        everyones = _gathered(own, slots, global_batch, sum_over_ranks).flatten(0, 1)
        columns = torch.arange(len(everyones), device=own.device)
        own_columns = columns[slots.start * crops : slots.stop * crops, None]
        is_candidate = everyones.any(1) & (columns != own_columns)
        is_positive = is_candidate & (columns // crops == own_columns // crops)
        similarities = rows @ everyones.T / temperature
        logits = similarities.masked_fill(~is_candidate, -torch.inf)
        normalisers, targets = logits.logsumexp(1, keepdim=True), is_positive / (crops - 1)
        loss = (normalisers.sum() - (similarities * targets).sum()) / crops
        matched = is_positive.gather(1, logits.argmax(1, keepdim=True)).sum() / crops

        # A similarity counts in the softmax of its row and in that of its column. Knowing every softmax's
        # normaliser is enough for both, so no gradient has to travel.
        of_columns = _gathered(normalisers.view(-1, crops), slots, global_batch, sum_over_ranks).flatten()
        weights = (logits - normalisers).exp() + (logits - of_columns).exp() - 2 * targets
        gradient = weights @ everyones / (temperature * crops)
    carrier = (own.flatten(0, 1) * gradient).sum()
    return Terms(loss + (carrier - carrier.detach()), matched)


def _gathered(own: Tensor, slots: range, global_batch: int, sum_over_ranks: Callable[[Tensor], object]) -> Tensor:
    table = own.new_zeros(max(global_batch, slots.stop), *own.shape[1:])  # A trial may exceed a tiny batch.
    table[slots.start : slots.stop] = own
    sum_over_ranks(table)
    return table
