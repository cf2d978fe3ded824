"""The frozen teacher, with the size and the normalisation that it expects."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError
from fastload.loader.augment.recipes import CenterCrop
from fastload.methods.distill.settings import DistillSettings
from fastload.models import bands, outputs
from fastload.models.architecture import VectorsAndGrid
from fastload.weights import reader
from fastload.weights.weights import Weights


def suitable_size(weights: Weights, wanted: int) -> int:
    """The size nearest to `wanted` that the model takes, but none above that at which it was trained."""
    if weights.architecture.has_fixed_size():
        return weights.image_size
    return weights.nearest_size(min(wanted, weights.as_trained().image_size))


class Teacher(nn.Module):
    """It takes images as the student sees them, and brings them to its own size and normalisation."""

    scale: Tensor
    shift: Tensor
    mix: Tensor | None  # For native images, this is (its bands, the student's bands).

    def __init__(self, settings: DistillSettings, pixels: PixelFormat) -> None:
        super().__init__()
        weights, crops = reader.read_once(settings.teacher), settings.crops
        self._crop_size, self._multiple = crops.largest_size, weights.architecture.size_multiple()
        self._has_fixed_size = weights.architecture.has_fixed_size()
        self.size = self._rounded(settings.teacher_size or suitable_size(weights, crops.largest_size))
        self.backbone = weights.at_size(self.size).build(torch.device("cpu"))
        if settings.teacher_size not in (None, self.size):
            raise UsageError(
                f"teacher_size ({settings.teacher_size}) must be a multiple of the teacher's patch size "
                f"({self._multiple}), such as {self.size}."
            )
        self._mean, self._std = weights.mean, weights.std
        ours, theirs, mix = torch.tensor([crops.mean, crops.std]), torch.tensor([weights.mean, weights.std]), None
        if weights.pixels.adapts_to(pixels):  # Normalised bands stand for normalised colours.
            ours, mix = theirs, bands.rgb_mix(pixels, settings.data.rgb_bands)
        else:
            pixels.require_fit_for(weights.pixels, settings.teacher, "the data")
        if weights.pixels.recipe_bands:
            mix = torch.eye(len(pixels.bands))[pixels.places_of(weights.pixels.bands)]
            ours = ours @ mix.T
        self.register_buffer("scale", (ours[1] / theirs[1]).view(-1, 1, 1))
        self.register_buffer("shift", ((ours[0] - theirs[0]) / theirs[1]).view(-1, 1, 1))
        self.register_buffer("mix", mix)

    def forward(self, images: Tensor) -> VectorsAndGrid:
        """Its vectors and its feature map. Its size follows that of the crops, if it can."""
        if self.mix is not None:
            images = torch.einsum("nbhw,cb->nchw", images.float(), self.mix.float())
        height, width = (
            self.size if self._has_fixed_size else self._rounded(self.size * side / self._crop_size)
            for side in images.shape[-2:]
        )
        if (height, width) != images.shape[-2:]:
            shrinks = height < images.shape[-2] or width < images.shape[-1]
            images = F.interpolate(images.float(), (height, width), mode="bicubic", antialias=shrinks)
        return outputs.features(self.backbone, (images * self.scale + self.shift).to(self.scale.dtype))

    def as_baseline(self, students: CenterCrop) -> tuple[nn.Module, CenterCrop]:
        """Gives the teacher for k-NN, with a view that shows the same part of each image as the student's does."""
        if self.mix is not None:
            return _Vectors(self), students
        return self.backbone, students.resized(self.size, 1).model_copy(update={"mean": self._mean, "std": self._std})

    def _rounded(self, size: float) -> int:
        return max(round(size / self._multiple), 1) * self._multiple


class _Vectors(nn.Module):
    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.teacher = teacher

    def forward(self, images: Tensor) -> Tensor:
        return self.teacher(images)[0]
