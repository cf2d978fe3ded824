"""Unscaling, clipping and AdamW in one fused pass over this rank's shards, with no host synchronisation."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from fastload.dinov2.network import Treatment, treatment
from fastload.dinov2.schedule import OptimSettings, StepValues
from fastload.training.sharding import local
from fastload.training.topology import Topology

_FIRST_LOSS_SCALE, _LOSS_SCALE_PATIENCE = 65_536.0, 2000


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: OptimSettings,
        depth: int,
        topology: Topology,
        scales_loss: bool,
    ) -> None:
        self._parameters, self._settings, self._topology, self._scales_loss = (
            parameters,
            settings,
            topology,
            scales_loss,
        )
        self.parts = list(dict.fromkeys(name.split(".")[0] for name in parameters))
        self._groups: dict[Treatment, list[str]] = defaultdict(list)
        with torch.no_grad():
            self.moments = {n: (torch.zeros_like(local(p)), torch.zeros_like(local(p))) for n, p in parameters.items()}
        for name in parameters:
            if self.moments[name][0].numel():
                self._groups[
                    treatment(name, depth, settings.layerwise_decay, settings.patch_embed_lr_multiplier)
                ].append(name)
        # Every rank sees the same gradient norms, so these stay equal on all of them.
        self.updates = torch.zeros((), device=topology.device)  # steps that were not skipped
        self.loss_scale = torch.full_like(self.updates, _FIRST_LOSS_SCALE if scales_loss else 1.0)
        self.good_streak = torch.zeros_like(self.updates)

    @torch.no_grad()
    def step(self, values: StepValues) -> tuple[Tensor, Tensor]:
        """Returns each part's gradient norm, and 1 if the step was skipped because one was not finite."""
        grads = {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        squares = (
            torch.stack([self._norm([g for n, g in grads.items() if n.startswith(part)]) for part in self.parts]) ** 2
        )
        if self._topology.shards > 1:
            dist.all_reduce(squares, group=self._topology.shard_group)
        norms = squares.sqrt() / self.loss_scale
        skipped = 1 - norms.isfinite().all().float()
        clip = self._settings.clip_grad or torch.inf
        divisors = dict(zip(self.parts, self.loss_scale * ((norms + 1e-6) / clip).clamp(min=1), strict=True))
        for group, names in self._groups.items():
            lr = (
                values.last_layer_lr
                if group.is_last_layer
                else values.backbone_lr
                if group.part == "backbone"
                else values.lr
            )
            adamw(
                [local(self._parameters[name]) for name in names],
                [grads[name] for name in names],
                [self.moments[name][0] for name in names],
                [self.moments[name][1] for name in names],
                [],
                list(self.updates.repeat(len(names))),  # copies, since each is incremented in place
                fused=True,
                grad_scale=divisors[group.part],
                found_inf=skipped,
                amsgrad=False,
                beta1=self._settings.betas[0],
                beta2=self._settings.betas[1],
                lr=lr * group.lr_multiplier,
                weight_decay=values.weight_decay * group.decays,
                eps=1e-8,
                maximize=False,
            )
        for parameter in self._parameters.values():
            parameter.grad = None
        self.updates += 1 - skipped
        if self._scales_loss:
            self.good_streak.add_(1).mul_(1 - skipped)
            grow = self.good_streak % _LOSS_SCALE_PATIENCE == 0
            self.loss_scale.mul_(torch.where(skipped > 0, 0.5, 1.0 + grow)).clamp_(min=1)
        return norms, skipped

    def _norm(self, grads: list[Tensor]) -> Tensor:
        filled = [grad for grad in grads if grad.numel()]
        return nn.utils.get_total_norm(filled) if filled else torch.zeros_like(self.updates)
