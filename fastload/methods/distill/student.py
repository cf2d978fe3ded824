"""The student: a backbone of any kind, with the layers that map its features to the teacher's."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError, suggestion
from fastload.methods.distill.settings import DistillSettings
from fastload.models import registry
from fastload.models.architecture import Architecture, VectorsAndGrid
from fastload.models.timm_architecture import TimmArchitecture, import_timm
from fastload.models.vit import ViTSettings
from fastload.training.config import config_files
from fastload.weights import reader
from fastload.weights.weights import Weights


class Student(nn.Module):
    """The heads are those of Proteus (Zhang et al., 2025, arXiv 2407.10366). They are not exported."""

    def __init__(self, backbone: nn.Module, vector_widths: tuple[int, int], map_widths: tuple[int, int] | None) -> None:
        """Each pair of widths is the student's and the teacher's."""
        super().__init__()
        self.backbone, self.teacher_width = backbone, vector_widths[1]
        self._architecture = registry.architecture_of(backbone)
        self.vector_head = _head(*vector_widths)
        self.map_head = _head(*map_widths) if map_widths else None

    def forward(self, images: Tensor) -> VectorsAndGrid:
        if self._architecture.prefers_channels_last():
            images = images.contiguous(memory_format=torch.channels_last)
        vectors, grid = self._architecture.features(self.backbone, images)
        return self.vector_head(vectors), None if self.map_head is None else self.map_head(grid)


def _head(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, outputs))


def pretrained_weights(name: str) -> Weights | None:
    """Reads the student's weights. It returns None for the name of an architecture, which starts from scratch."""
    is_weights = name not in _own_names() and (Path(name).exists() or any(sign in name for sign in "/.@"))
    return reader.read_once(name) if is_weights else None


def architecture_for(settings: DistillSettings) -> Architecture:
    weights = pretrained_weights(settings.student)
    return (weights.architecture if weights else _named(settings.student)).at_size(settings.crops.largest_size)


def build_backbone(settings: DistillSettings, pixels: PixelFormat) -> nn.Module:
    architecture, bands = architecture_for(settings), len(pixels.bands)
    if weights := pretrained_weights(settings.student):
        tensors = weights.tensors_for(pixels, settings.data.rgb_bands)
        # The weights are read only once, so a module that learns must not share their memory.
        backbone = architecture.load(bands, {name: tensor.clone() for name, tensor in tensors.items()})
    else:
        backbone = architecture.build_seeded(bands, settings.seed)
    if not isinstance(getattr(backbone, "settings", None), type(architecture)):
        raise UsageError(f"The module that {architecture} builds must keep that object as its `settings`. Add that.")
    architecture.drop_unused(backbone)
    return backbone


def _named(name: str) -> Architecture:
    if name in registry.names():
        return registry.BACKBONES[name]()
    if name in _own_names():
        preset = config_files.read_config(name).get("model", {})
        return ViTSettings(**preset | {"position_grid": None, "drop_path": 0.0})
    timm = import_timm(f"The student {name}, which is none of fastload's presets,")
    if not timm.is_model(name):
        known = suggestion(name, [*_own_names(), *timm.list_models()])
        hint = known if known.startswith("Did") else f"The presets are {', '.join(_own_names())}."
        raise UsageError(f"The student {name} is neither a preset, a model of timm, nor a path. {hint}")
    return TimmArchitecture(name=name, arguments={"num_classes": 0})


def _own_names() -> list[str]:
    """DINOv2's presets stand for their ViTs."""
    vits = [name for name in config_files.preset_names() if "method" not in config_files.read_config(name)]
    return vits + registry.names()
