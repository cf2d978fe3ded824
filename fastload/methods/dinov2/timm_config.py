"""What changes in DINOv2's settings when the backbone is one of timm's."""

from typing import Any

from fastload.errors import UsageError
from fastload.loader.augment.recipes import MultiCrop
from fastload.loader.augment.views import scaled
from fastload.methods.dinov2.encoders.choosing import DROPOUT, encoder_for, require_timm_model
from fastload.methods.dinov2.encoders.timm_encoder import SET_BY_THE_RUN
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.training.config.config_files import ConfigOptions, combined, has_key, merged
from fastload.weights.weights import Weights
from fastload.wording import option

_NO_PATCH_LOSS: dict[str, Any] = {
    "masks": {"probability": 0.0},
    "loss": {"ibot_weight": 0.0},
    "separate_ibot_head": False,
}
_PATCH_LOSS_KEYS = ("masks.probability", "masks.ratio", "loss.ibot_weight", "separate_ibot_head")
# The slower first layers and the rising decay steady a ViT. A preset's own values win over these.
_FOR_A_NEW_CONVNET = {"optim": {"layerwise_decay": 1.0, "patch_embed_lr_multiplier": 1.0, "weight_decay": [0.05, 0.05]}}
_CONVNET_SCALES = {"global_scale": [0.14, 1.0], "local_scale": [0.05, 0.14]}  # DINO advises these for its ResNet-50.
# A ConvNet's weights bear larger steps than a ViT's, as they do under a classifier's head.
_FOR_A_TRAINED_CONVNET = {"optim": {"backbone_lr_multiplier": 0.1, "layerwise_decay": 0.9}}


def named_model(own: dict[str, Any], weights: Weights | None, file: dict[str, Any]) -> TimmArchitecture | None:
    """The model of timm that the weights or the user's `own` settings name. None stands for our ViT."""
    given, of_weights = own.get("model"), weights.architecture if weights else None
    if isinstance(given, str) and of_weights and given != getattr(of_weights, "name", None):
        raise UsageError(f"{own['init']} is {of_weights}, so {option('model', given)} cannot apply. Leave it out.")
    if isinstance(of_weights, TimmArchitecture):
        # How the weights were once regularised is no part of their shape.
        arguments = {
            key: value
            for key, value in of_weights.arguments.items()
            if key not in (*SET_BY_THE_RUN, "drop_path_rate") and not DROPOUT.fullmatch(key)
        }
        model = TimmArchitecture(name=of_weights.name.partition(".")[0], arguments=arguments)
    elif isinstance(given, str):
        model = TimmArchitecture(name=given, arguments={})
    else:
        return None
    if isinstance(given, dict) or isinstance(file.get("model"), dict):
        raise UsageError(
            f"The settings under `model` shape fastload's own ViT, and this run trains {model}. Leave them out. "
            "Arguments for timm go under `timm`, as in timm.drop_path_rate=0.1."
        )
    return model


def suited(preset: dict[str, Any], model: TimmArchitecture, own: dict[str, Any]) -> dict[str, Any]:
    """The preset, with that model in place of its ViT."""
    own_arguments = own["timm"] if isinstance(own.get("timm"), dict) else {}
    require_timm_model(model.name, arguments := model.arguments | own_arguments)
    encoder, is_new = encoder_for(model.name, arguments, MultiCrop().largest_size, 3), not own.get("init")
    values = preset | {"model": model.name, "timm": model.arguments}
    if encoder.has_tokens:
        if is_new and isinstance(vit := preset.get("model", {}), dict) and (rate := ViTSettings(**vit).drop_path):
            values = merged(values, {"timm": {"drop_path_rate": rate}})
        crops = MultiCrop(**preset.get("crops", {}))
        sizes = {key: scaled(getattr(crops, key), 1, encoder.patch_size) for key in ("global_size", "local_size")}
        return combined(Dinov2Settings, values, {"crops": sizes})
    if not preset.get("crops", {}).keys() & _CONVNET_SCALES.keys():
        values = merged(values, {"crops": _CONVNET_SCALES})
    values = merged(_FOR_A_NEW_CONVNET, values) if is_new else merged(values, _FOR_A_TRAINED_CONVNET)
    return merged({key: value for key, value in values.items() if key != "ibot_head"}, _NO_PATCH_LOSS)


def refuse_unused_patch_loss(settings: Dinov2Settings, options: ConfigOptions) -> None:
    """A run's config.yaml spells these settings out, so the values that it has are no error."""
    if settings.encoder.has_tokens:
        return
    found, unused = settings.flat(), Dinov2Settings(**_NO_PATCH_LOSS).flat()
    given = [key for key in _PATCH_LOSS_KEYS if found[key] != unused[key]]
    in_file = options.file.get("ibot_head")
    if has_key(options.changes, "ibot_head") or (in_file and in_file != options.file.get("head")):
        given.append("ibot_head")
    if given:
        raise UsageError(
            f"{settings.encoder} has no tokens to mask, so it trains without the patch loss. Leave out "
            f"{' and '.join(given)}."
        )
