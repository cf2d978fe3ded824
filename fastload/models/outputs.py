"""Running any backbone's module, as its architecture says."""

from torch import Tensor, nn

from fastload.errors import FastloadError
from fastload.models.architecture import VectorsAndGrid
from fastload.models.registry import architecture_of


def vectors(backbone: nn.Module, images: Tensor) -> Tensor:
    return architecture_of(backbone).vectors(backbone, images)


def features(backbone: nn.Module, images: Tensor) -> VectorsAndGrid:
    architecture = architecture_of(backbone)
    found = architecture.features(backbone, images)
    if not (isinstance(found, tuple) and len(found) == 2 and (found[1] is None or _is_grid_of(found[1], images))):
        raise FastloadError(
            f"{architecture}.features must give a pair: vectors of (images, width), and None or a grid of (images, "
            "rows, columns, width)."
        )
    return found


def _is_grid_of(grid: Tensor, images: Tensor) -> bool:
    """A square image has a square grid, which shows up one that has its width first."""
    return grid.ndim == 4 and (images.shape[2] != images.shape[3] or grid.shape[1] == grid.shape[2])
