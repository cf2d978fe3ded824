"""The student: a backbone of any kind, with the layers that map its features to the teacher's."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.errors import UsageError, suggestion
from fastload.methods.distill.settings import DistillSettings
from fastload.models import initial, outputs, timm_models
from fastload.models.timm_models import TimmArchitecture, TimmWeights
from fastload.models.vit import ViT, ViTSettings
from fastload.runs import models
from fastload.runs.backbones import AnyWeights
from fastload.training import config_files


class Student(nn.Module):
    """The heads are those of Proteus (Zhang et al., 2025, arXiv 2407.10366). They are not exported."""

    def __init__(self, backbone: nn.Module, vector_widths: tuple[int, int], map_widths: tuple[int, int] | None) -> None:
        """Each pair of widths is the student's and the teacher's."""
        super().__init__()
        self.backbone, self.teacher_width = backbone, vector_widths[1]
        self.vector_head = _head(*vector_widths)
        self.map_head = _head(*map_widths) if map_widths else None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        if not isinstance(self.backbone, ViT):  # Convolutions are fastest in this layout.
            images = images.contiguous(memory_format=torch.channels_last)
        vectors, features = outputs.vectors_and_map(self.backbone, images)
        return self.vector_head(vectors), None if self.map_head is None else self.map_head(features)


def _head(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, outputs))


def pretrained_weights(name: str) -> AnyWeights | None:
    """None for the name of an architecture, which starts from scratch."""
    if name in vit_presets():
        return None
    if Path(name).exists() or "/" in name or "." in name:
        return models.read_weights(models.locate(name))
    timm = timm_models.library(f"The student {name}, which is none of fastload's presets,")
    if not timm.is_model(name):
        known = suggestion(name, [*vit_presets(), *timm.list_models()])
        hint = known if known.startswith("Did") else f"The presets are {', '.join(vit_presets())}."
        raise UsageError(f"The student {name} is neither a ViT preset, a model of timm, nor a path. {hint}")
    return None


def vit_presets() -> list[str]:
    return [name for name in config_files.preset_names() if "method" not in config_files.read_config(name)]


def build_backbone(settings: DistillSettings) -> nn.Module:
    weights, size = pretrained_weights(settings.student), settings.crops.largest_size
    if isinstance(weights, TimmWeights):
        model = weights.model.at_size(size).build(weights.tensors)
        timm_models.drop_classifier(model)
        return model
    if weights is None and settings.student not in vit_presets():
        return TimmArchitecture(settings.student, {"num_classes": 0}).at_size(size).build()
    vit = _new_vit(settings) if weights is None else weights.build(torch.device("cpu")).requires_grad_(True)
    vit.mask_token.requires_grad_(False)  # Nothing is masked here.
    return vit


def _new_vit(settings: DistillSettings) -> ViT:
    shape = ViTSettings(**config_files.read_config(settings.student).get("model", {}))
    shape = shape.model_copy(
        update={"position_grid": max(settings.crops.largest_size // shape.patch_size, 1), "drop_path": 0.0}
    )
    vit = ViT(shape)
    vit.load_state_dict({n: initial.initial_value(n, p.shape, shape, settings.seed) for n, p in vit.named_parameters()})
    return vit
