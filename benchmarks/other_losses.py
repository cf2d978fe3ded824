"""The distillation losses that fastload's own is compared with, each as a method.

They follow the descriptions of Proteus and of LightlyTrain's first two versions; fastload's is close to its third.
benchmarks/distilling.py runs them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.methods.distill.losses import resized_like
from fastload.methods.distill.method import Distill
from fastload.methods.distill.student import Student
from fastload.training.advanced_method import AdvancedMethod

_TEMPERATURE, _QUEUE = 0.07, 8192


def _divergence(students: Tensor, teachers: Tensor) -> Tensor:
    """KL(teacher ‖ student) of the distributions that these similarities give, averaged over the rows."""
    ours, theirs = ((similarities.float() / _TEMPERATURE).log_softmax(-1) for similarities in (students, teachers))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


class _Plain(Distill):
    """Distillation's models, with a `loss` as any method has."""

    allows_cuda_graph = False  # Some of these keep Python state between steps.
    weighted_loss, measure_names = AdvancedMethod.weighted_loss, AdvancedMethod.measure_names
    summarise, state, after_step = AdvancedMethod.summarise, AdvancedMethod.state, AdvancedMethod.after_step


class Global(_Plain):
    """Version 1: each image's similarities to a queue of the teacher's vectors."""

    def setup(self) -> None:
        self._queue = torch.zeros(0, self.frozen.backbone.settings.width, device=self.device)

    def loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            targets = [F.normalize(part.float(), dim=-1) for part in self.frozen(batch.images)]
        vectors, _ = self.model(batch.images)
        self._queue = torch.cat([targets[0], self._queue])[:_QUEUE]
        with torch.autocast(self.device.type, enabled=False):
            loss = _divergence(F.normalize(vectors.float(), dim=-1) @ self._queue.T, targets[0] @ self._queue.T)
        return loss, {}


class SquaredErrors(_Plain):
    """Proteus without masking: the squared errors of the vector and of the patches, against standardised targets."""

    def loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            targets = [F.layer_norm(part.float(), part.shape[-1:]) for part in self.frozen(batch.images)]
        vectors, features = self.model(batch.images)
        features = resized_like(features, targets[1])
        return F.mse_loss(vectors.float(), targets[0]) + F.mse_loss(features.float(), targets[1]), {}


class LastTwoBlocks(_Plain):
    """Version 2: the squared error against the patches of the teacher's last two blocks."""

    def build(self) -> Student:
        model: Any = super().build()
        model.map_head = nn.Linear(model.map_head[1].in_features, 2 * model.map_head[1].out_features)
        return model

    def setup(self) -> None:
        self._outputs: list[Tensor] = []
        self.frozen.backbone.blocks[-2].register_forward_hook(lambda _, __, output: self._outputs.append(output))

    def loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._outputs.clear()
            _, last = self.frozen(batch.images)
            tokens = self.frozen.backbone.norm(self._outputs[0]).view(len(last), -1, last.shape[-1])
            target = torch.cat([tokens[:, 1:].reshape_as(last), last], -1)
        return F.mse_loss(resized_like(self.model(batch.images)[1], target).float(), target.float()), {}
