"""`--init`: the settings and the tensors that a run takes from earlier weights."""

from typing import Any

from torch import Tensor

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError
from fastload.loader.augment.recipes import MultiCrop
from fastload.loader.augment.views import scaled, sides_of
from fastload.methods.dinov2.network import Network
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.training.config.config_files import combined, given_crop_size, merged
from fastload.weights import reader
from fastload.weights.weights import Weights
from fastload.wording import option

# The heads learn on a frozen backbone first. The backbone then warms up to a rate far below that of training anew.
_SCHEDULE = {
    "model": {"drop_path": 0.0},  # Even 0.1 scatters the released ViT-S's features, and the heads turn uniform.
    "loss": {"centering": "sinkhorn_knopp"},
    "optim": {
        "name": "adamw",
        "peak_lr": None,
        "base_lr": 4e-3,
        "backbone_lr_multiplier": 0.025,
        "freeze_backbone": 0.2,
        "layerwise_decay": 0.8,
        "patch_embed_lr_multiplier": 0.2,
        "weight_decay": [0.04, 0.04],
    },
    "teacher": {"temperature": [0.04, 0.04]},  # It stays sharp, since new heads start close to uniform.
}
# Low-rank terms start at zero, and need a higher rate than whole weights do.
_FOR_LORA = {"optim": {"backbone_lr_multiplier": 0.1, "layerwise_decay": 1.0}}
KEPT_FROM_A_RUN = ("head", "separate_ibot_head", "ibot_head", "crops")


def defaults(preset: dict[str, Any], weights: Weights, own: dict[str, Any], is_named: bool) -> dict[str, Any]:
    """The preset, changed to suit the weights. One that `is_named` by the user keeps its own heads and crops."""
    values = combined(Dinov2Settings, preset, _SCHEDULE, {"model": shape_of(weights)})
    run = weights.run_settings or {}
    is_from_dinov2 = "separate_ibot_head" in run  # Other methods' runs have a `head` too.
    if own.get("adapt") == "lora":
        values = merged(values, _FOR_LORA)
    if is_named:
        crops = Dinov2Settings(**preset).crops
    elif is_from_dinov2:
        values = merged(values, {key: run[key] for key in KEPT_FROM_A_RUN})
        if not run["separate_ibot_head"]:
            del values["ibot_head"]  # It follows `head` again.
        crops = MultiCrop(**run["crops"])
    else:
        crops = MultiCrop()
    size = crops.largest_size if is_named or is_from_dinov2 else weights.image_size
    if not is_named and (wanted := given_crop_size(own)):
        size = wanted

    patch = weights.architecture.size_multiple()
    global_size, local_size = (
        scaled(shape, size / crops.largest_size, patch) for shape in (crops.global_size, crops.local_size)
    )
    resize = None if weights.has_usual_resize else weights.eval_resize_at(max(sides_of(global_size)))
    crop_values = {"global_size": global_size, "local_size": local_size, **weights.normalisation}
    return merged(values, {"crops": crop_values, "eval": {"resize": resize}})


def shape_of(weights: Weights) -> dict[str, Any]:
    """The settings of the model that its weights decide."""
    return weights.architecture.model_dump(exclude=ViTSettings.only_for_training)


def read_backbone(name: str, heads: int | None) -> Weights:
    weights = reader.read_once(name, heads)
    if not isinstance(weights.architecture, ViTSettings | TimmArchitecture):
        raise UsageError(
            f"{name} is {weights.architecture}, and {option('init')} needs a DINOv2 ViT or a model of timm. Other "
            f"models can be the teacher or the student of {option('method', 'distill')}."
        )
    return weights.as_trained()


def weights_of(settings: Dinov2Settings) -> Weights:
    assert settings.init is not None
    return read_backbone(settings.init, getattr(settings.model, "heads", None))


def initial_tensors(settings: Dinov2Settings, network: Network, pixels: PixelFormat) -> dict[str, Tensor]:
    """Gives what to fill the network's empty parameters with, by name. A run's head is kept if all of it still fits."""
    weights, tensors = weights_of(settings), {}
    if next(network.backbone.parameters()).is_meta:
        given = weights.tensors_for(pixels, settings.data.rgb_bands)
        tensors = {f"backbone.{name}": each for name, each in given.items()}
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    for head in ("dino_head.", "ibot_head.", "mask_token"):
        saved = {name: tensor for name, tensor in weights.head_tensors.items() if name.startswith(head)}
        wanted = {name: shape for name, shape in shapes.items() if name.startswith(head)}
        if wanted == {name: tensor.shape for name, tensor in saved.items()}:
            tensors |= saved
    return tensors
