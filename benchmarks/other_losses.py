"""The distillation losses that fastload's own is compared with, each as a method.

They follow the descriptions of LightlyTrain's three versions. benchmarks/distilling.py runs them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.methods.distill.method import Distill, resized_like
from fastload.methods.distill.student import Student

_TEMPERATURE, _QUEUE = 0.07, 8192


def _divergence(students: Tensor, teachers: Tensor) -> Tensor:
    """KL(teacher ‖ student) of the distributions that these similarities give, averaged over the rows."""
    ours, theirs = ((similarities.float() / _TEMPERATURE).log_softmax(-1) for similarities in (students, teachers))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


class Global(Distill):
    """Version 1: each image's similarities to a queue of the teacher's vectors."""

    compares_patches = False

    def setup(self) -> None:
        self._queue = torch.zeros(0, self.frozen.backbone.settings.width, device=self.device)

    def loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            targets = [F.normalize(part.float(), dim=-1) for part in self.frozen(batch.images)]
        vectors, features = self.model(batch.images)
        self._queue = torch.cat([targets[0], self._queue])[:_QUEUE]
        with torch.autocast(self.device.type, enabled=False):
            loss = _divergence(F.normalize(vectors.float(), dim=-1) @ self._queue.T, targets[0] @ self._queue.T)
            if self.compares_patches:
                ours = F.normalize(resized_like(features.float(), targets[1]), dim=-1).flatten(1, 2)
                theirs = targets[1].flatten(1, 2)
                loss = loss + _divergence(ours @ ours.mT, theirs @ theirs.mT)
        return loss, {}


class GlobalAndLocal(Global):
    """Version 3: also each patch's similarities to the other patches of its image."""

    compares_patches = True


class LastTwoBlocks(Distill):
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
