"""DINO + iBOT + KoLeo for one micro-batch, and the centres, which move once per optimiser step."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastload.dinov2 import losses, targets
from fastload.dinov2.head import Projection
from fastload.dinov2.masking import Masks
from fastload.dinov2.network import Network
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


class MicroBatch(NamedTuple):
    global_crops: Tensor  # (2, batch, 3, size, size)
    local_crops: Tensor  # (views, batch, 3, size, size)
    masks: Masks
    share: float  # of the global batch
    drop_path_seed: int


class Objective:
    def __init__(
        self,
        settings: LossSettings,
        prototypes: tuple[int, int],
        device: torch.device,
        sum_over_ranks: Callable[[Tensor], object],
    ) -> None:
        self.settings, self._sum_over_ranks = settings, sum_over_ranks
        self.centres = [torch.zeros(count, device=device) for count in prototypes]  # of CLS, of patches
        self._teacher_prototypes: list[Tensor] = []

    def loss(self, student: Network, teacher: Network, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
        """The micro-batch's part of the global loss, and its statistics."""
        settings, masks = self.settings, batch.masks
        local_views, size = batch.local_crops.shape[:2]
        crops = [views.flatten(0, 1) for views in (batch.global_crops, batch.local_crops) if len(views)]
        with torch.no_grad():
            cls_targets, patch_targets, feature_sums = self._teach(teacher, crops[0], masks, temperature)
        cls, dino, ibot = student(crops, masks.patches, masks.cells, batch.drop_path_seed)

        # Cross-entropy is linear in the target, so a local crop meets the mean of both teachers, at twice the weight.
        first, second = cls_targets.chunk(2)
        table = torch.cat([second, first, (first + second) / 2])
        rows = torch.arange(len(cls), device=cls.device)
        chunks = torch.where(rows < 2 * size, rows, 2 * size + rows % size).split(losses.chunk_rows(dino[1]))
        dino_targets = (table.index_select(0, chunk) for chunk in chunks)
        pair_weight = settings.dino_weight * batch.share / size / (2 + max(2 * local_views, 1))
        dino_weights = (1.0 + (rows >= 2 * size)) * pair_weight
        ibot_weights = masks.weights * (settings.ibot_weight * batch.share / (2 * size))
        if ibot is None:
            heads = [(dino, torch.cat([dino_weights, ibot_weights]), chain(dino_targets, patch_targets))]
        else:
            heads = [(dino, dino_weights, chain(dino_targets)), (ibot, ibot_weights, chain(patch_targets))]
        totals, parts = zip(
            *(losses.cross_entropy(Projection(*head), w, t, settings.student_temperature) for head, w, t in heads),
            strict=True,
        )
        koleo = losses.koleo(cls[: 2 * size].view(2, size, -1)) * (settings.koleo_weight * batch.share)

        with torch.no_grad():
            terms = [part.sum() for part in torch.cat(parts).tensor_split([2 * size, len(cls)])]
            entropies = [torch.special.entr(p).sum(-1).mean() * batch.share for p in (cls_targets, cls_targets.mean(0))]
            statistics = torch.cat([torch.stack([*terms, koleo, *entropies]), *feature_sums])
        return sum(totals, koleo), statistics

    @torch.no_grad()
    def move_centres(self, statistics: Tensor) -> None:
        """From the statistics summed over the global batch. Logits are linear, so mean features give mean logits."""
        prototypes, self._teacher_prototypes = self._teacher_prototypes, []
        if not prototypes:  # Sinkhorn-Knopp keeps no state
            return
        sums = statistics[len(MEASURES) :].split([1 + weights.shape[1] for weights in prototypes])
        for centre, weights, total in zip(self.centres, prototypes, sums, strict=True):
            mean = weights.float() @ (total[1:] / total[0])
            centre.lerp_(torch.where(mean.isfinite(), mean, centre), 1 - self.settings.center_momentum)

    def _teach(
        self, teacher: Network, crops: Tensor, masks: Masks, temperature: float
    ) -> tuple[Tensor, Iterator[Tensor], list[Tensor]]:
        _, (features, prototypes), ibot = teacher([crops], masks.patches)
        patches = Projection(*ibot) if ibot else Projection(features[len(crops) :], prototypes)
        projections = Projection(features[: len(crops)], prototypes), patches
        counted = features.new_ones(len(crops)), (masks.weights > 0).float()
        sums = []
        if self.settings.centering == "sinkhorn_knopp":
            cls_chunks, patch_chunks = targets.sinkhorn_knopp(projections, counted, temperature, self._sum_over_ranks)
        else:
            cls_chunks, patch_chunks = map(targets.centred, projections, self.centres, [temperature] * 2)
            self._teacher_prototypes = [projection.prototypes for projection in projections]
            for projection, flags in zip(projections, counted, strict=True):
                sums += [flags.sum(0, keepdim=True), flags @ projection.features]
        return torch.cat(list(cls_chunks)), patch_chunks, sums
