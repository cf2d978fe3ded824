"""The student: a backbone of any kind, with the layers that map its features to the teacher's."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError, suggestion
from fastload.methods.distill.settings import DistillSettings
from fastload.models import bands, initial, outputs, timm_models
from fastload.models.timm_models import AnyWeights, TimmArchitecture, TimmWeights
from fastload.models.vit import ViT, ViTSettings
from fastload.models.weights import PATCH_FILTERS
from fastload.training.config import config_files
from fastload.weights import reader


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
    """Reads the student's weights. It returns None for the name of an architecture, which starts from scratch."""
    if name in vit_presets():
        return None
    if Path(name).exists() or any(sign in name for sign in "/.@"):
        return reader.read_weights(reader.locate(name))
    timm = timm_models.library(f"The student {name}, which is none of fastload's presets,")
    if not timm.is_model(name):
        known = suggestion(name, [*vit_presets(), *timm.list_models()])
        hint = known if known.startswith("Did") else f"The presets are {', '.join(vit_presets())}."
        raise UsageError(f"The student {name} is neither a ViT preset, a model of timm, nor a path. {hint}")
    return None


def vit_presets() -> list[str]:
    return [name for name in config_files.preset_names() if "method" not in config_files.read_config(name)]


def build_backbone(settings: DistillSettings, pixels: PixelFormat) -> nn.Module:
    weights, size = pretrained_weights(settings.student), settings.crops.largest_size
    weights = weights and _for_the_bands(weights, settings, pixels)
    if isinstance(weights, TimmWeights):
        model = weights.model.at_size(size).build(weights.tensors)
        timm_models.drop_classifier(model)
        return model
    if weights is None and settings.student not in vit_presets():
        return TimmArchitecture(settings.student, {"num_classes": 0}).at_size(size).for_bands(len(pixels.bands)).build()
    vit = _new_vit(settings) if weights is None else weights.build(torch.device("cpu")).requires_grad_(True)
    vit.mask_token.requires_grad_(False)  # Nothing is masked here.
    return vit


def _for_the_bands(weights: AnyWeights, settings: DistillSettings, pixels: PixelFormat) -> AnyWeights:
    """RGB weights are adapted to any bands. Others need their own."""
    if not weights.pixels.is_rgb8 and pixels.bands != weights.pixels.bands:
        raise UsageError(f"{settings.student} takes {weights.pixels}, and crops.bands names others. Leave it out.")
    if pixels.is_rgb8 or not weights.pixels.is_rgb8:
        return weights
    names = [PATCH_FILTERS]
    if isinstance(weights, TimmWeights):
        layers = weights.model.outer_layers["first_conv"] or ()
        names = [f"{layer}.weight" for layer in ([layers] if isinstance(layers, str) else layers)]
        weights = replace(weights, model=weights.model.for_bands(len(pixels.bands)))
    mix = bands.rgb_mix(pixels, settings.data.rgb_bands)
    filters = {name: bands.filters_for_bands(weights.tensors[name], mix) for name in names}
    return replace(weights, tensors=weights.tensors | filters)


def _new_vit(settings: DistillSettings) -> ViT:
    shape = ViTSettings(**config_files.read_config(settings.student).get("model", {}))
    shape = shape.model_copy(
        update={"position_grid": max(settings.crops.largest_size // shape.patch_size, 1), "drop_path": 0.0}
    )
    vit = ViT(shape, count := len(settings.crops.mean))
    shapes = {name: parameter.shape for name, parameter in vit.named_parameters()}
    vit.load_state_dict(
        {name: initial.initial_value(name, shapes[name], shape, settings.seed, count) for name in shapes}
    )
    return vit
