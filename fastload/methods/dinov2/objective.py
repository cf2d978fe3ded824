"""DINO + iBOT + KoLeo for one micro-batch, and the centres, which move once per optimiser step.

The sum is that of DINOv2 (Oquab et al., 2023, arXiv 2304.07193, section 4).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastload.methods.dinov2 import losses, targets
from fastload.methods.dinov2.head import Projection
from fastload.methods.dinov2.masking import Masks
from fastload.methods.dinov2.network import Network
from fastload.settings import Settings, Share
from fastload.transfer import upload

# A micro-batch's statistics start with these, weighted so that they add up over micro-batches and ranks.
MEASURES = ("dino_global", "dino_local", "ibot", "koleo", "teacher_entropy", "batch_entropy")
TERMS = MEASURES[:4]


class LossSettings(Settings):
    centering: Literal["centering", "sinkhorn_knopp"] = "centering"
    center_momentum: Share = 0.9
    student_temperature: PositiveFloat = 0.1
    dino_weight: NonNegativeFloat = 1.0
    ibot_weight: NonNegativeFloat = 1.0
    koleo_weight: NonNegativeFloat = 0.1


class Crops(NamedTuple):
    global_crops: Tensor  # (2, batch, bands, size, size)
    local_crops: Tensor  # (views, batch, bands, size, size)
    masks: Masks
    drop_path_seed: int
    padding: int = 0  # This many last images of each view are blank. They count for nothing, and keep shapes fixed.


class Objective:
    REGIONS = ("cross_entropies", "koleo", "follow_teacher")

    def __init__(
        self,
        settings: LossSettings,
        prototypes: tuple[int, int],
        device: torch.device,
        sum_over_ranks: Callable[[Tensor], object],
    ) -> None:
        self.settings, self._sum_over_ranks = settings, sum_over_ranks
        # The first is for CLS tokens, and the second for patches.
        self.centres = [torch.zeros(count, device=device) for count in prototypes]
        self._teacher_prototypes: list[Tensor] = []
        # The REGIONS are attributes so that they can be compiled from outside.
        self.cross_entropies, self.koleo, self.follow_teacher = _cross_entropies, losses.koleo, _follow_teacher

    def loss(
        self, student: Network, teacher: Network, batch: Crops, share: float, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The part of the global loss that falls to a micro-batch with that share of the images, and its statistics."""
        settings, masks, device = self.settings, batch.masks, batch.global_crops.device
        size = batch.global_crops.shape[1]
        crops = [views.flatten(0, 1) for views in (batch.global_crops, batch.local_crops) if len(views)]
        is_real = np.arange(size) < size - batch.padding
        # Values that change during a run are passed as tensors, since compiled code would treat numbers as constants.
        shares = upload(torch.from_numpy(np.float32(np.where(is_real, share / is_real.sum(), 0))), device)
        teacher_temperature = torch.full((), temperature, device=device)

        with torch.no_grad():
            teachers, centres = self._teach(teacher, crops[0], masks, shares, teacher_temperature)
        cls, heads = student(
            crops, masks.patches, masks=masks.cells, drop_path_seed=batch.drop_path_seed, is_real=is_real
        )
        with torch.no_grad():
            total, grads, terms, others = self.cross_entropies(
                heads, teachers, centres, shares, masks.weights, teacher_temperature, settings
            )
        total = losses.with_gradients(total, [tensor for head in heads for tensor in head], grads)
        koleo = self.koleo(cls, shares) * settings.koleo_weight
        return total + koleo, torch.cat([terms, koleo.detach()[None], others])

    @torch.no_grad()
    def move_centres(self, statistics: Tensor) -> None:
        """Moves the centres, given the statistics summed over the global batch."""
        prototypes, self._teacher_prototypes = self._teacher_prototypes, []
        if prototypes:  # Sinkhorn-Knopp keeps no state.
            self.follow_teacher(self.centres, prototypes, statistics, self.settings.center_momentum)

    def _teach(
        self, teacher: Network, crops: Tensor, masks: Masks, shares: Tensor, temperature: Tensor
    ) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        """The projections of the teacher's heads, and the centres of its CLS and of its patch logits."""
        _, heads = teacher([crops], masks.patches)
        projections = _cls_and_patches(heads, len(crops))
        if self.settings.centering == "sinkhorn_knopp":
            counted = _counted_rows(shares, masks.weights)
            return heads, targets.sinkhorn_knopp_centres(projections, counted, temperature, self._sum_over_ranks)
        self._teacher_prototypes = [projection.prototypes for projection in projections]
        return heads, self.centres


def _cls_and_patches(heads: Sequence[tuple[Tensor, Tensor]], cls_rows: int) -> tuple[Projection, Projection]:
    if len(heads) == 2:
        return Projection(*heads[0]), Projection(*heads[1])
    features, prototypes = heads[0]
    return Projection(features[:cls_rows], prototypes), Projection(features[cls_rows:], prototypes)


def _counted_rows(shares: Tensor, mask_weights: Tensor) -> tuple[Tensor, Tensor]:
    """1 for each of the teacher's CLS rows and patch rows that is real, and 0 for padding."""
    return (shares.repeat(2) > 0).float(), (mask_weights > 0).float()


def _cross_entropies(
    students: Sequence[tuple[Tensor, Tensor]],
    teachers: Sequence[tuple[Tensor, Tensor]],
    centres: Sequence[Tensor],
    shares: Tensor,
    mask_weights: Tensor,
    temperature: Tensor,
    settings: LossSettings,
) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
    """DINO + iBOT, its gradient for each tensor of `students`, its three terms, and the statistics after the terms.

    `shares` holds each image's share of the global batch. The terms are DINO's cross-entropy between views (Caron et
    al., 2021, arXiv 2104.14294, eq. 3), and iBOT's at masked patches (Zhou et al., 2022, arXiv 2111.07832, eq. 3).
    """
    size = len(shares)
    cls_rows = sum(len(features) for features, _ in students) - len(mask_weights)
    student_cls, student_patches = _cls_and_patches(students, cls_rows)
    teacher_cls, teacher_patches = _cls_and_patches(teachers, 2 * size)
    prototype_grads = [torch.zeros_like(prototypes, dtype=torch.float32) for _, prototypes in students]

    # Cross-entropy is linear in the target, so a local crop meets the mean of both teachers, at twice the weight.
    cls_targets = targets.distributions(teacher_cls, centres[0], temperature, slice(None))
    first, second = cls_targets.chunk(2)
    table = torch.cat([second, first, (first + second) / 2])
    rows = torch.arange(cls_rows, device=shares.device)
    is_local, local_views = rows >= 2 * size, cls_rows // size - 2
    table_rows = torch.where(is_local, 2 * size + rows % size, rows)
    pairs = 2 + max(2 * local_views, 1)
    dino, cls_grads = losses.cross_entropy(
        student_cls,
        torch.where(is_local, 2.0, 1.0) * shares.repeat(2 + local_views) * (settings.dino_weight / pairs),
        lambda chunk: table.index_select(0, table_rows[chunk]),
        settings.student_temperature,
        prototype_grads[0],
    )
    ibot, patch_grads = losses.cross_entropy(
        student_patches,
        mask_weights * (shares[0] * settings.ibot_weight / 2),
        partial(targets.distributions, teacher_patches, centres[1], temperature),
        settings.student_temperature,
        prototype_grads[-1],
    )
    if len(students) == 2:
        grads = [cls_grads, prototype_grads[0], patch_grads, prototype_grads[1]]
    else:
        grads = [torch.cat([cls_grads, patch_grads]), prototype_grads[0]]
    terms = torch.stack([dino[: 2 * size].sum(), dino[2 * size :].sum(), ibot.sum()])

    row_shares = shares.repeat(2) / 2
    teacher_entropy = (torch.special.entr(cls_targets).sum(1) * row_shares).sum()
    batch_entropy = torch.special.entr(row_shares @ cls_targets / shares.sum()).sum() * shares.sum()
    others = [torch.stack([teacher_entropy, batch_entropy])]
    if settings.centering == "centering":  # The centres need the count and the sum of the teacher's features.
        for teacher, counted in zip((teacher_cls, teacher_patches), _counted_rows(shares, mask_weights), strict=True):
            others += [counted.sum(0, keepdim=True), counted @ teacher.features]
    return terms.sum(), grads, terms, torch.cat(others)


def _follow_teacher(
    centres: Sequence[Tensor], prototypes: Sequence[Tensor], statistics: Tensor, momentum: float
) -> None:
    """Moves each centre towards the teacher's mean logits (Caron et al., 2021, arXiv 2104.14294, eq. 4).

    Logits are linear, so the mean features give them.
    """
    sums = statistics[len(MEASURES) :].split([1 + weights.shape[1] for weights in prototypes])
    for centre, weights, total in zip(centres, prototypes, sums, strict=True):
        mean = weights.float() @ (total[1:] / total[0])
        centre.lerp_(torch.where(mean.isfinite(), mean, centre), 1 - momentum)
