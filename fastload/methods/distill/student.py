"""The student: a backbone of any kind, with the layers that map its features to the teacher's."""

import torch
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.methods import backbones
from fastload.methods.distill.settings import DistillSettings
from fastload.models import registry
from fastload.models.architecture import Architecture, VectorsAndGrid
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
    return reader.read_once(name) if backbones.names_weights(name) else None


def architecture_for(settings: DistillSettings) -> Architecture:
    weights = pretrained_weights(settings.student)
    architecture = weights.architecture if weights else backbones.architecture_named(settings.student, "student")
    return architecture.at_size(settings.crops.largest_size)


def build_backbone(settings: DistillSettings, pixels: PixelFormat) -> nn.Module:
    return backbones.build(architecture_for(settings), pretrained_weights(settings.student), pixels, settings)
