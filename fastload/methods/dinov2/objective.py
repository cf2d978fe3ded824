"""DINO + iBOT + KoLeo for one micro-batch, and the centres, which move once per optimiser step.

The sum is that of DINOv2 (Oquab et al., 2023, arXiv 2304.07193, section 4).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastload.methods.dinov2 import losses, targets
from fastload.methods.dinov2.head import Projection
from fastload.methods.dinov2.masking import Masks
from fastload.methods.dinov2.network import Network
from fastload.models.drop_path import KeptCrops
from fastload.settings import Settings, Share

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
    """All that changes from step to step is a tensor here, since compiled code and CUDA graphs freeze numbers."""

    global_crops: Tensor  # (2, batch, bands, size, size)
    local_crops: Tensor  # (views, batch, bands, size, size)
    masks: Masks
    teacher_temperature: Tensor
    kept: KeptCrops | None = None  # This is the student's drop path.
    padding: int = 0  # This many last images of each view are blank. They count for nothing, and keep shapes fixed.
    position_scales: Tensor | None = None  # These multiply the student's rotary coordinates.


class Objective:
    REGIONS = ("plan_rows", "cross_entropy_of_chunk", "koleo", "follow_teacher")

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
        self.plan_rows, self.cross_entropy_of_chunk = _plan_rows, losses.cross_entropy_of_chunk
        self.koleo, self.follow_teacher = losses.koleo, _follow_teacher

    def loss(self, student: Network, teacher: Network, batch: Crops, share: float) -> tuple[Tensor, Tensor]:
        """The part of the global loss that falls to a micro-batch with that share of the images, and its statistics."""
        settings, masks, temperature = self.settings, batch.masks, batch.teacher_temperature
        size, crops = batch.global_crops.shape[1], flat_views(batch.global_crops, batch.local_crops)
        real = size - batch.padding
        shares = (torch.arange(size, device=temperature.device) < real) * (share / real)

        with torch.no_grad():
            teachers, centres = self._teach(teacher, crops[0], masks, shares, temperature)
        cls, heads = student(
            crops, masks.patches, masks=masks.cells, kept=batch.kept, position_scales=batch.position_scales
        )
        with torch.no_grad():
            terms, grads, others = self._cross_entropies(heads, teachers, centres, shares, masks.weights, temperature)
        total = losses.with_gradients(terms.sum(), [tensor for head in heads for tensor in head], grads)
        koleo = self.koleo(cls, shares) * settings.koleo_weight
        return total + koleo, torch.cat([terms, koleo.detach()[None], others])

    @torch.no_grad()
    def move_centres(self, statistics: Tensor) -> None:
        """Moves the centres, given the statistics summed over the global batch."""
        # The prototypes stay here after the step, since a CUDA graph refills them without calling `loss` again.
        if self._teacher_prototypes:  # Sinkhorn-Knopp keeps no state.
            self.follow_teacher(self.centres, self._teacher_prototypes, statistics, self.settings.center_momentum)

    def _teach(
        self, teacher: Network, crops: Tensor, masks: Masks, shares: Tensor, temperature: Tensor
    ) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
        """The projections of the teacher's heads, and the centres of its CLS and of its patch logits."""
        self._teacher_prototypes = []
        _, heads = teacher([crops], masks.patches)
        projections = _cls_and_patches(heads, len(crops))
        if self.settings.centering == "sinkhorn_knopp":
            kinds = 2 if len(masks.patches) else 1
            balanced, counted = projections[:kinds], _counted_rows(shares, masks.weights)[:kinds]
            return heads, targets.sinkhorn_knopp_centres(balanced, counted, temperature, self._sum_over_ranks)
        self._teacher_prototypes = [projection.prototypes for projection in projections]
        return heads, self.centres

    def _cross_entropies(
        self,
        students: Sequence[tuple[Tensor, Tensor]],
        teachers: Sequence[tuple[Tensor, Tensor]],
        centres: Sequence[Tensor],
        shares: Tensor,
        mask_weights: Tensor,
        temperature: Tensor,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The three terms of DINO and iBOT, their sum's gradient for each tensor of `students`, and further statistics.

        `shares` holds each image's share of the global batch. The terms are DINO's cross-entropy between views (Caron
        et al., 2021, arXiv 2104.14294, eq. 3), and iBOT's at masked patches (Zhou et al., 2022, arXiv 2111.07832,
        eq. 3).
        """
        global_rows = 2 * len(shares)
        cls_rows = sum(len(features) for features, _ in students) - len(mask_weights)
        student_cls, student_patches = _cls_and_patches(students, cls_rows)
        teacher_cls, teacher_patches = _cls_and_patches(teachers, global_rows)
        prototype_grads = [torch.zeros_like(prototypes, dtype=torch.float32) for _, prototypes in students]
        plan = self.plan_rows(
            teacher_cls, teacher_patches, centres[0], temperature, shares, mask_weights, cls_rows, self.settings
        )
        cls_targets = losses.Targets(partial(torch.index_select, plan.table, 0), plan.table_rows)
        of_patches = partial(targets.distributions, teacher_patches.prototypes, centres[-1], temperature)
        patch_targets = losses.Targets(of_patches, teacher_patches.features)

        cross_entropy = partial(
            losses.cross_entropy, temperature=self.settings.student_temperature, of_chunk=self.cross_entropy_of_chunk
        )
        dino, cls_grads = cross_entropy(student_cls, plan.cls_weights, cls_targets, prototype_grads=prototype_grads[0])
        ibot, patch_grads = cross_entropy(
            student_patches, plan.patch_weights, patch_targets, prototype_grads=prototype_grads[-1]
        )
        if len(students) == 2:
            grads = [cls_grads, prototype_grads[0], patch_grads, prototype_grads[1]]
        else:
            grads = [torch.cat([cls_grads, patch_grads]), prototype_grads[0]]
        return torch.stack([dino[:global_rows].sum(), dino[global_rows:].sum(), ibot.sum()]), grads, plan.statistics


def flat_views(global_crops: Tensor, local_crops: Tensor) -> list[Tensor]:
    """Each size of crops that there is, as (views × batch, bands, size, size)."""
    return [views.flatten(0, 1) for views in (global_crops, local_crops) if len(views)]


def _cls_and_patches(heads: Sequence[tuple[Tensor, Tensor]], cls_rows: int) -> tuple[Projection, Projection]:
    if len(heads) == 2:
        return Projection(*heads[0]), Projection(*heads[1])
    features, prototypes = heads[0]
    return Projection(features[:cls_rows], prototypes), Projection(features[cls_rows:], prototypes)


def _counted_rows(shares: Tensor, mask_weights: Tensor) -> tuple[Tensor, Tensor]:
    """1 for each of the teacher's CLS rows and patch rows that is real, and 0 for padding."""
    return (shares.repeat(2) > 0).float(), (mask_weights > 0).float()


class _RowPlan(NamedTuple):
    """What each of the student's rows is compared with, and how much it counts."""

    table: Tensor  # These are all distinct targets of the CLS rows.
    table_rows: Tensor  # Each CLS row's target is this row of the table.
    cls_weights: Tensor
    patch_weights: Tensor
    statistics: Tensor  # These are the teacher's entropies, and then what the centres need.


def _plan_rows(
    teacher_cls: Projection,
    teacher_patches: Projection,
    centre: Tensor,
    temperature: Tensor,
    shares: Tensor,
    mask_weights: Tensor,
    cls_rows: int,
    settings: LossSettings,
) -> _RowPlan:
    size = len(shares)
    # Cross-entropy is linear in the target, so a local crop meets the mean of both teachers, at twice the weight.
    cls_targets = targets.distributions(teacher_cls.prototypes, centre, temperature, teacher_cls.features)
    first, second = cls_targets.chunk(2)
    table = torch.cat([second, first, (first + second) / 2])
    rows = torch.arange(cls_rows, device=shares.device)
    is_local, local_views = rows >= 2 * size, cls_rows // size - 2
    table_rows = torch.where(is_local, 2 * size + rows % size, rows)
    pairs = 2 + max(2 * local_views, 1)
    cls_weights = torch.where(is_local, 2.0, 1.0) * shares.repeat(2 + local_views) * (settings.dino_weight / pairs)
    patch_weights = mask_weights * (shares[0] * settings.ibot_weight / 2)

    row_shares = shares.repeat(2) / 2
    teacher_entropy = (torch.special.entr(cls_targets).sum(1) * row_shares).sum()
    batch_entropy = torch.special.entr(row_shares @ cls_targets / shares.sum()).sum() * shares.sum()
    statistics = [torch.stack([teacher_entropy, batch_entropy])]
    if settings.centering == "centering":  # The centres need the count and the sum of the teacher's features.
        for teacher, counted in zip((teacher_cls, teacher_patches), _counted_rows(shares, mask_weights), strict=True):
            statistics += [counted.sum(0, keepdim=True), counted @ teacher.features]
    return _RowPlan(table, table_rows, cls_weights, patch_weights, torch.cat(statistics))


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
