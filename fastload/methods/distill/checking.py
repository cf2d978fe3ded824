"""Trying a teacher and a student on a blank image, which gives their widths and refuses what cannot work."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fastload.errors import UsageError, summary_of
from fastload.loader.augment.views import sides_of
from fastload.methods import patches
from fastload.methods.distill.settings import DistillSettings
from fastload.methods.distill.teacher import Teacher
from fastload.models import outputs, registry
from fastload.models.architecture import VectorsAndGrid
from fastload.wording import option

Widths = tuple[int, int]  # The student's comes first, and then the teacher's.
_Features = Callable[[Tensor], VectorsAndGrid]


@torch.no_grad()
def widths(backbone: nn.Module, teacher: Teacher, settings: DistillSettings) -> tuple[Widths, Widths | None]:
    """Gives the widths of the vectors, and those of the feature maps if the loss compares them."""
    sides: dict[str, _Features] = {
        f"student {settings.student}": partial(outputs.features, backbone.eval()),
        f"teacher {settings.teacher}": teacher.eval(),
    }
    crops, patch = settings.crops, registry.architecture_of(backbone).size_multiple()
    patches.require_whole_patches(f"The student {settings.student}", patch, crops.size, settings)
    for size in {crops.size, *(crops.resized(size, patch).size for _, size in settings.size_schedule)}:
        students, teachers = (_widths_of(name, run, size, settings) for name, run in sides.items())
    return (students[0], teachers[0]), (students[1], teachers[1]) if settings.loss.map_weight else None


def _widths_of(name: str, run: _Features, size: int | tuple[int, int], settings: DistillSettings) -> tuple[int, int]:
    try:
        vectors, features = run(torch.zeros(1, len(settings.crops.mean), *sides_of(size)))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UsageError(
            f"The {name} cannot take crops of {size} px ({summary_of(error)}). Choose another {option('size')} or "
            "teacher_size. A model of one fixed size cannot follow a size_schedule."
        ) from None
    if not (isinstance(vectors, Tensor) and vectors.ndim == 2):
        raise UsageError(
            f"The {name} does not give one vector for each image. Choose another, or write its `features`."
        )
    if not vectors.isfinite().all():
        raise UsageError(f"The {name} gives features that are not finite. Its weights are damaged, or have diverged.")
    if features is None and settings.loss.map_weight:
        raise UsageError(
            f"The {name} has no map of features. Pass {option('set', {'loss.map_weight': 0})} to do without one."
        )
    return vectors.shape[1], 0 if features is None else features.shape[-1]
