"""Distillation as a Method. The student is `model`, and the teacher is `frozen`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.loader.recipes import CenterCrop
from fastload.methods.distill import checking, student
from fastload.methods.distill.settings import DistillSettings, OneCrop
from fastload.methods.distill.student import Student
from fastload.methods.distill.teacher import Teacher
from fastload.models.vit import ViT
from fastload.training import config_files
from fastload.training.config_files import Wishes, layered
from fastload.training.method import Group, Method


class Distill(Method):
    Settings = DistillSettings
    settings: DistillSettings

    def build(self) -> Student:
        backbone = student.build_backbone(self.settings)
        return Student(backbone, *checking.widths(backbone, Teacher(self.settings), self.settings))

    def build_frozen(self) -> Teacher:
        return Teacher(self.settings)

    def recipe(self) -> OneCrop:
        return self.settings.crops

    def loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Mean squared errors of the vector and the feature map (Zhang et al., 2025, arXiv 2407.10366, section 2)."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # The teacher is already in 16 bits.
            target_vectors, target_map = self.frozen(batch.images)
        vectors, features = self.model(batch.images)
        terms = {"vector": self.settings.loss.vector_weight * _squared_error(vectors, target_vectors)}
        if features is not None:
            terms["map"] = self.settings.loss.map_weight * _squared_error(
                resized_like(features, target_map), target_map
            )
        return torch.stack(list(terms.values())).sum(), terms

    def group(self, name: str, shape: torch.Size) -> Group:
        return Group(decays=len(shape) > 1 and not name.endswith(("token", "tokens", "pos_embed")))

    def describe(self) -> str:
        return f"{self.settings.student}, learning from {self.settings.teacher}"

    def backbone(self) -> nn.Module:
        return self.model.backbone

    def baselines(self) -> dict[str, tuple[nn.Module, CenterCrop]]:
        return {"teacher": (self.frozen.backbone, self.frozen.view_like(self.evaluation_view()))}

    def regions(self) -> list[tuple[object, str]]:
        """The teacher is most of the work."""
        teacher = self.frozen.backbone
        return [(block, "forward") for block in teacher.blocks] if isinstance(teacher, ViT) else []

    def choose_settings(self, wishes: Wishes) -> DistillSettings:
        preset, own = wishes.preset, layered(wishes.file, wishes.changes)
        if "init" in own:
            raise UsageError(
                "--init is for DINOv2. To distil into a pretrained student, name its weights as --student."
            )
        if wishes.config is None:
            preset = _default_preset(wishes)
        settings = self.Settings(**layered(preset, own))
        if weights := student.pretrained_weights(settings.student):
            settings = self.Settings(**layered(preset, {"crops": {"mean": weights.mean, "std": weights.std}}, own))
        self.bound(settings, 1).build()  # This refuses a teacher or a student that cannot be used.
        return settings


def _default_preset(wishes: Wishes) -> dict[str, Any]:
    if wishes.has_small_images:
        wishes.tell("No --config was given, so using the preset distill-small, for these small images.")
        values = config_files.read_config("distill-small")
    else:
        wishes.tell("No --config was given, so using the defaults for distilling.")
        values = {"batch_size": DistillSettings().batch_size if wishes.use_gpus else 32}
    return values | {"batch_size": wishes.fitting_batch(values["batch_size"])}


def resized_like(features: Tensor, target: Tensor) -> Tensor:
    """Both are (images, rows, columns, width)."""
    rows, columns = target.shape[1:3]
    if features.shape[1:3] == (rows, columns):
        return features
    as_images = features.float().permute(0, 3, 1, 2)
    return F.interpolate(as_images, (rows, columns), mode="bilinear").permute(0, 2, 3, 1)


def _squared_error(features: Tensor, target: Tensor) -> Tensor:
    """Targets are standardised, so that one learning rate suits teachers whose features differ in size."""
    return F.mse_loss(features.float(), F.layer_norm(target.float(), target.shape[-1:]))
