"""Mixup (Zhang et al., 2018, arXiv 1710.09412) and CutMix (Yun et al., 2019, arXiv 1905.04899).

Rows 0 and 1 of a batch are partners, as are 2 and 3, and so on. Each sample has its own random choices, as in timm's
"elem" mode. The arithmetic is plain products and sums, which round alike wherever a row lies in its batch.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastload.loader.augment.recipes import Mixing
from fastload.loader.augment.views import Group
from fastload.randomness import below_from, branches, derive_key, normal_from, uniform_from
from fastload.transfer import upload

_GAMMA_ATTEMPTS = 8  # Each fails less than one time in twenty.
_GAMMA_DRAWS = 1 + 3 * _GAMMA_ATTEMPTS


class Mix(NamedTuple):
    """What each sample takes from its partner."""

    taken: NDArray[np.float64]  # This is the partner's share of the whole crop under mixup, and 0 otherwise.
    boxes: NDArray[np.float64]  # These are CutMix's left, top, right and bottom, as shares of the crop's sides.

    @property
    def partners_share(self) -> NDArray[np.float64]:
        left, top, right, bottom = self.boxes.T
        return self.taken + (right - left) * (bottom - top)


def draw(mixing: Mixing, seed: int, epoch: int, indices: NDArray[np.int64], group: Group) -> Mix:
    """CutMix's boxes lie on the pixels of `group`."""
    keys = branches(np.array([derive_key(seed, "mixing", epoch)]), indices)
    bits = branches(keys, np.arange(4 + 2 * _GAMMA_DRAWS)[:, None])
    is_mixed = uniform_from(bits[0], 0.0, 1.0) < mixing.probability
    is_cut = below_from(bits[1], 2) == 1 if mixing.mixup and mixing.cutmix else np.full(len(keys), not mixing.mixup)
    alpha = np.where(is_cut, mixing.cutmix, mixing.mixup)
    # The first of two gamma variables, as a share of their sum, has the beta distribution.
    first, second = (_log_gamma(own, alpha) for own in np.split(bits[4:], 2))
    share = np.where(is_mixed, np.exp(first - np.logaddexp(first, second)), 0.0)
    sides = np.array([[group.width], [group.height]])
    centres, lengths = below_from(bits[2:4], sides), (sides * np.sqrt(share * is_cut)).astype(np.int64)
    edges = [np.clip(edge, 0, sides) / sides for edge in (centres - lengths // 2, centres + (lengths + 1) // 2)]
    return Mix(np.where(is_cut, 0.0, share), np.concatenate(edges).T)


def _log_gamma(bits: NDArray[np.int64], alpha: NDArray[np.float64]) -> NDArray[np.float64]:
    """Marsaglia and Tsang (2000), for alpha + 1 and then scaled down, which holds for any alpha."""
    d, x = alpha + 2 / 3, normal_from(bits[1::3], bits[2::3])
    log_v = 3 * np.log(np.maximum(1 + x / np.sqrt(9 * d), 1e-30))
    is_accepted = np.log(uniform_from(bits[3::3], 1.0, 0.0)) < x * x / 2 + d * (1 - np.exp(log_v) + log_v)
    accepted = np.take_along_axis(log_v, is_accepted.argmax(0)[None], 0)[0]
    return np.log(d) + accepted + np.log(uniform_from(bits[0], 1.0, 0.0)) / alpha


def mix_crops(crops: Tensor, mix: Mix) -> None:
    """Mixes crops of the shape (count, samples, ..., height, width), in place."""
    height, width = crops.shape[-2:]
    boxes = np.rint(mix.boxes * (width, height, width, height)).astype(np.int64)
    if crops.device.type == "cpu":
        _mix_pair_by_pair(crops, mix.taken.tolist(), boxes.tolist())
    else:
        mix_all_at_once(crops, mix.taken, boxes)


def _mix_pair_by_pair(crops: Tensor, taken: list[float], boxes: list[list[int]]) -> None:
    """A CPU touches only what changes, while it is in the cache."""
    for first in range(0, crops.shape[1], 2):
        changes = []
        for row in (first, first + 1):
            left, top, right, bottom = boxes[row]
            own, other = crops[:, row], crops[:, row ^ 1]
            if taken[row]:
                changes.append((own, _blend(own, other, np.float32(taken[row]).item())))
            else:
                changes.append((own[..., top:bottom, left:right], other[..., top:bottom, left:right].clone()))
        for target, values in changes:
            target.copy_(values)


def mix_all_at_once(crops: Tensor, taken: NDArray[Any], boxes: NDArray[Any]) -> None:
    """A GPU is better served by a few large operations."""
    by_row = (-1, *[1] * (crops.ndim - 2))
    others = _partners(crops, 1)
    left, top, right, bottom = (edge.view(by_row) for edge in upload(torch.from_numpy(boxes.T.copy()), crops.device))
    ys, xs = (torch.arange(side, device=crops.device) for side in crops.shape[-2:])
    in_box = (xs >= left) & (xs < right) & (ys[:, None] >= top) & (ys[:, None] < bottom)
    if taken.any():
        crops.copy_(_blend(crops, others, upload(torch.from_numpy(taken).float(), crops.device).view(by_row)))
    crops.copy_(torch.where(in_box, others, crops))


def _blend(own: Tensor, other: Tensor, taken: Any) -> Tensor:
    blended = (other.float() - own).mul_(taken).add_(own)
    return blended if own.is_floating_point() else blended.round_()


def _partners(rows: Tensor, axis: int) -> Tensor:
    return rows.unflatten(axis, (rows.shape[axis] // 2, 2)).flip(axis + 1).flatten(axis, axis + 1)


def mix_labels(labels: Tensor, classes: int, mix: Mix) -> Tensor:
    """Class numbers become (samples, classes) of shares, to which an image without a label adds nothing."""
    if classes:
        labels = labels[:, None] == torch.arange(classes, device=labels.device)
    labels = labels.float()
    share = upload(torch.from_numpy(mix.partners_share).float(), labels.device).view(-1, *[1] * (labels.ndim - 1))
    return labels * (1 - share) + _partners(labels, 0) * share
