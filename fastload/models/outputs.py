"""Running any backbone's module, as its architecture says."""

from torch import Tensor, nn

from fastload.models.architecture import VectorsAndGrid
from fastload.models.registry import architecture_of


def vectors(backbone: nn.Module, images: Tensor) -> Tensor:
    return architecture_of(backbone).vectors(backbone, images)


def features(backbone: nn.Module, images: Tensor) -> VectorsAndGrid:
    return architecture_of(backbone).features(backbone, images)
